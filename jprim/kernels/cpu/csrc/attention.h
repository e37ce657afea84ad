// What the forward and backward attention kernels share: the operands, and a block of weights.
//
// Queries are [batch, queries, heads, dim], and keys and values [batch, keys, key_heads, dim]. Only
// one block of queries has its weights in memory at a time, so memory grows linearly with length.
#pragma once

#include <optional>

#include "gemm.h"
#include "threefry.h"

namespace jprim {

constexpr int64_t kQueryBlock = 96;

// A bias or a mask of shape [batch or 1, heads or 1, queries or 1, keys]. An empty one is absent.
template <typename T>
class PerLogit {
 public:
  template <typename Buffer>
  PerLogit(const Buffer& buffer, std::array<int64_t, 4> shape)
      : data_(Size(buffer) > 0 ? static_cast<const T*>(buffer.untyped_data()) : nullptr) {
    int64_t stride = shape[3];
    fits = AxisFromEnd(buffer, 0) == shape[3];
    for (int axis = 2; axis >= 0; --axis) {
      const int64_t size = AxisFromEnd(buffer, 3 - axis);
      fits &= size == 1 || size == shape[axis];
      strides_[axis] = size == 1 ? 0 : stride;
      stride *= size;
    }
    fits |= !data_;
  }

  bool IsPresent() const { return data_; }
  const T* Row(int64_t example, int64_t head, int64_t query) const {
    if (!data_) return nullptr;
    return data_ + example * strides_[0] + head * strides_[1] + query * strides_[2];
  }

  bool fits;

 private:
  const T* data_;
  int64_t strides_[3];
};

// The keys that one query may attend to.
struct Reach {
  const float* bias;
  const uint8_t* mask;
  // No key from here on is allowed.
  int64_t end;

  JPRIM_INLINE bool Allows(int64_t key) const {
    return (!mask || mask[key]) && (!bias || bias[key] != -kInfinity);
  }
  // `value`, or `fill` at the keys before `end` that are not allowed.
  template <typename Position>
  JPRIM_INLINE Vec Or(Position at, Vec value, float fill) const {
    if (mask) value = IsNonzero(at.Load(mask)) ? value : Splat(fill);
    if (bias) value = at.Load(bias) != -kInfinity ? value : Splat(fill);
    return value;
  }
};

struct Attention {
  int64_t batch, queries, keys, heads, key_heads, dim, value_dim;
  const float *query, *key, *value;
  PerLogit<float> bias;
  PerLogit<uint8_t> mask;
  float scale;
  bool is_causal;
  std::optional<Bernoulli> dropout;
  float dropout_factor;
  // The distance between two heads' dropout masks, which is 0 if they share one.
  int64_t dropout_stride;
  // The heads of the shards of the batch that come before this one.
  int64_t earlier_heads;

  bool IsMasked() const { return is_causal || bias.IsPresent() || mask.IsPresent(); }
  // A logit costs its products, and its softmax about as much as 64 multiplications more. Streaming
  // a float costs about as much as 16.
  int64_t Cost() const { return batch * heads * queries * keys * (dim + value_dim + 64) / 16; }
  // Rows of weights do not start a power of two apart, where they would evict each other.
  int64_t WeightStride() const { return (CeilDiv(keys, 16) | 1) * 16; }
};

// One query head of one example.
class Head {
 public:
  Head(const Attention& all, int64_t index)
      : all_(all), example_(index / all.heads), head_(index % all.heads) {}

  template <typename T>
  RowsOf<T> OfQueries(T* array, int64_t dim) const {
    return Slice(array, all_.queries, all_.heads, head_, dim);
  }
  RowsOf<const float> OfKeys(const float* array, int64_t dim) const {
    return Slice(array, all_.keys, all_.key_heads, head_ / (all_.heads / all_.key_heads), dim);
  }
  // Of an array that has rows for the keys of each query head.
  RowsOf<float> OfOwnKeys(float* array, int64_t dim) const {
    return Slice(array, all_.keys, all_.heads, head_, dim);
  }

  // A contiguous copy. Under a mask it has 0 for inf and NaN, which a weight of 0 would not keep
  // out of a product; `flaws`, if given, then gets NaN for each row that had one, and else 0.
  RowsOf<const float> Cleaned(RowsOf<const float> rows, int64_t count, int64_t dim, float* copy,
                              float* flaws = nullptr) const;

  // Fills `weights` for a block of queries, before dropout, and `reaches`. Returns how many keys
  // have weights: no query of the block attends to the rest.
  int64_t Weigh(Range queries, const float* flaws, RowsOf<float> weights, Reach* reaches) const;

  // Runs `body(at, kept)` along one query's first `count` keys.
  template <typename Body>
  JPRIM_INLINE void Drop(int64_t query, int64_t count, Body body) const {
    const int64_t head = all_.earlier_heads + example_ * all_.heads + head_;
    all_.dropout->ForEach(head * all_.dropout_stride + query * all_.keys, 0, count, body);
  }

 private:
  template <typename T>
  RowsOf<T> Slice(T* array, int64_t length, int64_t heads, int64_t head, int64_t dim) const {
    return {array + (example_ * length * heads + head) * dim, heads * dim};
  }

  const Attention& all_;
  int64_t example_, head_;
};

}  // namespace jprim
