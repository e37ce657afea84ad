// What the forward and backward attention kernels share: the operands, and a block of weights.
//
// Queries are [batch, queries, heads, dim], and keys and values [batch, keys, key_heads, dim]. Only
// one block of queries has its weights in memory at a time, so memory grows linearly with length.
#pragma once

#include <optional>

#include "product.h"
#include "threefry.h"

namespace jprim {

constexpr int64_t kQueryBlock = 96;

// An array of shape [batch or 1, heads or 1, queries or 1, length]. An empty one is absent.
template <typename T>
class PerQuery {
 public:
  template <typename Buffer>
  PerQuery(const Buffer& buffer, std::array<int64_t, 4> shape)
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
  // Whether all queries have the same row, or none.
  bool IsShared() const { return !data_ || strides_[2] == 0; }
  const T* Row(int64_t example, int64_t head, int64_t query) const {
    if (!data_) return nullptr;
    return data_ + example * strides_[0] + head * strides_[1] + query * strides_[2];
  }

  bool fits;

 private:
  const T* data_;
  int64_t strides_[3];
};

// The type that logits are rounded to, once they have their bias.
enum Rounding : int32_t { kExact, kToBFloat16, kToFloat16 };

struct AttentionOptions {
  bool shares_dropout;
  int32_t uniform_bits;
  // 0 if there is none.
  float soft_cap;
  // NaN if there is none.
  float mask_value;
  int32_t rounding;
};

// The run of keys that one query may attend to. Positions count from the start of that run.
struct Reach {
  Range keys;
  const float* bias;
  const uint8_t* mask;
  // The logit of a masked key, and then the weight of each key outside the run.
  float fill, outside;

  bool Allows(int64_t i) const { return (!mask || mask[i]) && (!bias || bias[i] != -kInfinity); }

  // `value`, or `other` at the keys that are not allowed.
  template <typename Position>
  JPRIM_INLINE Vec Or(Position at, Vec value, Vec other) const {
    if (mask) value = IsNonzero(at.Load(mask)) ? value : other;
    if (bias) value = at.Load(bias) != -kInfinity ? value : other;
    return value;
  }
};

struct Attention {
  int64_t batch, queries, keys, heads, key_heads, dim, value_dim;
  const float *query, *key, *value;
  PerQuery<float> bias;
  PerQuery<uint8_t> mask;
  // For each query, the first key that its position lets it see, and the one after the last.
  PerQuery<int32_t> bounds;
  float scale;
  AttentionOptions options;
  std::optional<Bernoulli> dropout;
  float dropout_factor;
  // The heads of the shards of the batch that come before this one.
  int64_t earlier_heads;

  bool IsMasked() const { return bounds.IsPresent() || bias.IsPresent() || mask.IsPresent(); }
  // A logit costs its products, and its softmax about as much as 64 multiplications more. Streaming
  // a float costs about as much as 16.
  int64_t Cost() const {
    return batch * heads * (queries + kFewRows) * keys * (dim + value_dim + 64) / 16;
  }
  // A product with the keys or the values. Packing those does not pay for a few queries.
  void MultiplyByKeys(Product p) const {
    p.streams = queries <= kFewRows;
    Multiply(p);
  }
  // Rows of weights do not start a power of two apart, where they would evict each other.
  int64_t WeightStride() const { return (CeilDiv(keys, 16) | 1) * 16; }
};

// For each query of each head, what gives its weights again: exp(logit - peak - log_total).
template <typename T>
struct Normalizers {
  T *peaks, *log_totals;
};

// Some consecutive queries of one head of one example. Row i of an array belongs to the i-th.
class Block {
 public:
  Block(const Attention& all, int64_t head, Range queries)
      : all_(all), example_(head / all.heads), head_(head % all.heads), queries_(queries) {}

  int64_t Count() const { return queries_.size; }
  // The first query's number among those of all heads.
  int64_t First() const { return (example_ * all_.heads + head_) * all_.queries + queries_.begin; }
  const Reach& ReachOf(int64_t i) const { return reaches_[i]; }
  // The keys that have weights. No query of the block attends to the rest.
  Range Span() const { return span_; }

  template <typename T>
  RowsOf<T> OfQueries(T* array, int64_t dim) const {
    return Slice(array, all_.queries, all_.heads, head_, dim).From(queries_.begin, 0);
  }
  RowsOf<const float> OfKeys(const float* array, int64_t dim) const {
    return Slice(array, all_.keys, all_.key_heads, head_ / (all_.heads / all_.key_heads), dim);
  }

  // Fills `weights`, before dropout, and says how it normalized them.
  void Weigh(RowsOf<float> weights, Normalizers<float> found);
  // The same weights again. `cap_slopes` gets the derivative of the soft cap, if there is one.
  void Reweigh(RowsOf<float> weights, Normalizers<const float> known, RowsOf<float> cap_slopes);

  // Runs `body(at, kept)` along the span of one query.
  template <typename Body>
  JPRIM_INLINE void Drop(int64_t i, Body body) const {
    const int64_t head = all_.earlier_heads + example_ * all_.heads + head_;
    const int64_t row =
        (all_.options.shares_dropout ? 0 : head * all_.queries) + queries_.begin + i;
    all_.dropout->ForEach(row * all_.keys, span_.begin, span_.begin + span_.size, body);
  }

 private:
  template <typename T>
  RowsOf<T> Slice(T* array, int64_t length, int64_t heads, int64_t head, int64_t dim) const {
    return {array + (example_ * length * heads + head) * dim, heads * dim};
  }

  Reach FindReach(int64_t query) const;
  void MultiplyQueriesAndKeys(RowsOf<float> products);
  float ToLogits(const Reach& reach, float* row, float* cap_slopes) const;
  void FillOutside(RowsOf<float> weights);

  const Attention& all_;
  int64_t example_, head_;
  Range queries_, span_{};
  Reach reaches_[kQueryBlock];
};

}  // namespace jprim
