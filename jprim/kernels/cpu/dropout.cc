// Dropout, with the mask that jax.random.bernoulli draws from a partitionable threefry key.

#include <cmath>

#include "loops.h"
#include "parallel.h"

namespace jprim {
namespace {

using Keys = ffi::Buffer<ffi::U32>;
using Mask = ffi::Buffer<ffi::U8>;
using MaskOut = ffi::ResultBuffer<ffi::U8>;

// Each round of threefry waits for the one before, so several vectors are drawn side by side.
constexpr int kVectorsPerDraw = 4;
// Drawing a number takes about as long as streaming this many elements.
constexpr int64_t kDrawCost = 4;

template <int kBits>
JPRIM_INLINE Bits RotateLeft(Bits x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 cannot rotate, but it can move whole bytes in one instruction.
  if constexpr (kBits % 8 == 0) {
    constexpr uint32_t kOrder = 0x03020100u << kBits | 0x03020100u >> (32 - kBits);
    const Bits order = kOrder + 0x04040404u * (Bits)(LaneNumbers() % 4);
    return (Bits)_mm256_shuffle_epi8((__m256i)x, (__m256i)order);
  }
#endif
  return x << kBits | x >> (32 - kBits);
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011), on consecutive 64-bit counters.
class Threefry {
 public:
  JPRIM_INLINE Threefry(const uint32_t* key, uint64_t first_counter)
      : schedule_{key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDAu} {
    const uint32_t low = first_counter, high = first_counter >> 32;
    for (int v = 0; v < kVectorsPerDraw; ++v) {
      b_[v] = low + (Bits)(LaneNumbers() + v * kLanes);
      a_[v] = high - (Bits)(b_[v] < low);
    }
    AddKey(0);
    Rounds<13, 15, 26, 6>(1);
    Rounds<17, 29, 16, 24>(2);
    Rounds<13, 15, 26, 6>(3);
    Rounds<17, 29, 16, 24>(4);
    Rounds<13, 15, 26, 6>(5);
  }

  JPRIM_INLINE Bits operator[](int v) const { return a_[v] ^ b_[v]; }

 private:
  JPRIM_INLINE void AddKey(uint32_t step) {
    for (int v = 0; v < kVectorsPerDraw; ++v) {
      a_[v] += schedule_[step % 3];
      b_[v] += schedule_[(step + 1) % 3] + step;
    }
  }
  template <int kRotation>
  JPRIM_INLINE void Round() {
    for (int v = 0; v < kVectorsPerDraw; ++v) {
      a_[v] += b_[v];
      b_[v] = RotateLeft<kRotation>(b_[v]) ^ a_[v];
    }
  }
  template <int... kRotations>
  JPRIM_INLINE void Rounds(uint32_t step) {
    (Round<kRotations>(), ...);
    AddKey(step);
  }

  const uint32_t schedule_[3];
  Bits a_[kVectorsPerDraw], b_[kVectorsPerDraw];
};

// A uniform number is the top `uniform_bits` of a draw as a fraction. It keeps its element if it is
// below `keep`, which is to say that those bits are below the whole number returned here.
int32_t KeepThreshold(float keep, int32_t uniform_bits) {
  return keep > 0 ? std::ceil(std::ldexp(std::min(keep, 1.0f), uniform_bits)) : 0;
}

// x is [n], and the key is [2]; keep and factor are scalars.
ffi::Future Dropout(ffi::ThreadPool pool, Floats x_buffer, Keys key_buffer, Floats keep_buffer,
                    Floats factor_buffer, int32_t uniform_bits, FloatsOut y_buffer,
                    MaskOut mask_buffer) {
  const int64_t groups = OuterSize(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(groups * n, *y_buffer, *mask_buffer));
  JPRIM_REQUIRE(HaveSize(groups, keep_buffer, factor_buffer) && HaveSize(2 * groups, key_buffer));
  JPRIM_REQUIRE(uniform_bits == 23 || uniform_bits == 24);
  const float *xs = x_buffer.typed_data(), *keeps = keep_buffer.typed_data();
  const float* factors = factor_buffer.typed_data();
  const uint32_t* keys = key_buffer.typed_data();
  float* ys = y_buffer->typed_data();
  uint8_t* masks = mask_buffer->typed_data();

  return ParallelPieces(pool, groups, n, kDrawCost, [=](int64_t group, int64_t begin, int64_t end) {
    const float *x = xs + group * n, factor = factors[group];
    float* y = ys + group * n;
    uint8_t* mask = masks + group * n;
    const uint32_t key[] = {keys[2 * group], keys[2 * group + 1]};
    const int32_t threshold = KeepThreshold(keeps[group], uniform_bits);
    const int unused_bits = 32 - uniform_bits;
    const auto drop = [=](auto at, Bits draw) JPRIM_BODY {
      const Ints kept = (Ints)(draw >> unused_bits) < threshold;
      at.Store(y, (kept ? at.Load(x) : Vec{}) * factor);
      at.Store(mask, OnesWhere(kept));
    };

    int64_t i = begin;
    for (; i + kVectorsPerDraw * kLanes <= end; i += kVectorsPerDraw * kLanes) {
      const Threefry draws(key, i);
      for (int v = 0; v < kVectorsPerDraw; ++v) drop(Full{i + v * kLanes}, draws[v]);
    }
    if (i == end) return;
    const Threefry draws(key, i);
    ForEachVector(i, end, [&](auto at) JPRIM_BODY { drop(at, draws[(at.offset - i) / kLanes]); });
  });
}

ffi::Future DropoutGrad(ffi::ThreadPool pool, Floats dy_buffer, Mask mask_buffer,
                        Floats factor_buffer, FloatsOut dx_buffer) {
  const int64_t groups = OuterSize(dy_buffer, 1), n = AxisFromEnd(dy_buffer, 0);
  JPRIM_REQUIRE(HaveSize(groups * n, mask_buffer, *dx_buffer) && HaveSize(groups, factor_buffer));
  const float *dy = dy_buffer.typed_data(), *factors = factor_buffer.typed_data();
  const uint8_t* mask = mask_buffer.typed_data();
  float* dx = dx_buffer->typed_data();

  return ParallelPieces(pool, groups, n, 1, [=](int64_t group, int64_t begin, int64_t end) {
    const float factor = factors[group];
    ForEachVector(group * n + begin, group * n + end, [=](auto at) JPRIM_BODY {
      at.Store(dx, (IsNonzero(at.Load(mask)) ? at.Load(dy) : Vec{}) * factor);
    });
  });
}

JPRIM_KERNEL(dropout, Dropout,
             WithPool()
                 .Arg<Floats>()
                 .Arg<Keys>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Attr<int32_t>("uniform_bits")
                 .Ret<Floats>()
                 .Ret<Mask>());
JPRIM_KERNEL(dropout_grad, DropoutGrad,
             WithPool().Arg<Floats>().Arg<Mask>().Arg<Floats>().Ret<Floats>());

}  // namespace
}  // namespace jprim
