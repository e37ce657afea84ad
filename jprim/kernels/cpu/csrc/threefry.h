// The bits of a partitionable threefry key, and the mask that jax.random.bernoulli makes of them.
#pragma once

#include <cmath>

#include "loops.h"

namespace jprim {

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

  // As unsigned integers of any width. Those of 64 bits have both words, and others their xor.
  template <typename V>
  JPRIM_INLINE void Write(int v, V& out) const {
    if constexpr (sizeof(V) > sizeof(Bits)) {
      out = __builtin_convertvector(a_[v], V) << 32 | __builtin_convertvector(b_[v], V);
    } else {
      out = __builtin_convertvector((*this)[v], V);
    }
  }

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

class Bernoulli {
 public:
  // A uniform number is the top `uniform_bits` of a draw as a fraction. It keeps its element if it
  // is below `keep`, which is to say that those bits are below a whole number.
  Bernoulli(const uint32_t* key, float keep, int32_t uniform_bits)
      : key_{key[0], key[1]},
        unused_bits_(32 - uniform_bits),
        threshold_(keep > 0 ? std::ceil(std::ldexp(std::min(keep, 1.0f), uniform_bits)) : 0) {}

  // Runs `body(at, kept)` from `begin` to `end` of a run that starts at element `first` of the
  // mask.
  template <typename Body>
  JPRIM_INLINE void ForEach(uint64_t first, int64_t begin, int64_t end, Body body) const {
    const Bernoulli self = *this;  // A copy, which no store in `body` can change.
    int64_t i = begin;
    for (; i + kVectorsPerDraw * kLanes <= end; i += kVectorsPerDraw * kLanes) {
      const Threefry draws(self.key_, first + i);
      for (int v = 0; v < kVectorsPerDraw; ++v) body(Full{i + v * kLanes}, self.Keeps(draws[v]));
    }
    if (i == end) return;
    const Threefry draws(self.key_, first + i);
    ForEachVector(
        i, end, [&](auto at) JPRIM_BODY { body(at, self.Keeps(draws[(at.offset - i) / kLanes])); });
  }

 private:
  JPRIM_INLINE Ints Keeps(Bits draw) const { return (Ints)(draw >> unused_bits_) < threshold_; }

  uint32_t key_[2];
  int32_t unused_bits_, threshold_;
};

}  // namespace jprim
