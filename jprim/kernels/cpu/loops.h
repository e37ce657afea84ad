// Loops over a run of elements, a vector at a time.
//
// The body of a loop is a generic lambda. It is handed a `Full` position for each whole vector and
// a `Tail` for what is left, so one formula serves both and nothing is touched past the end.
#pragma once

#include <algorithm>
#include <array>

#include "vector.h"

// Lambdas in hot loops must be inlined, however large, to keep their vectors in registers.
#define JPRIM_BODY __attribute__((always_inline))

namespace jprim {

struct Full {
  int64_t offset;

  // memcpy, because the data need not be aligned.
  JPRIM_INLINE Vec Load(const float* run) const {
    Vec value;
    std::memcpy(&value, run + offset, sizeof value);
    return value;
  }
  JPRIM_INLINE Bytes Load(const uint8_t* run) const {
    Bytes value;
    std::memcpy(&value, run + offset, sizeof value);
    return value;
  }
  // For an array that has one row, which all rows share.
  JPRIM_INLINE Vec LoadShared(const float* row) const { return Load(row); }
  JPRIM_INLINE void Store(float* run, Vec value) const {
    std::memcpy(run + offset, &value, sizeof value);
  }
  JPRIM_INLINE void Store(uint8_t* run, Bytes value) const {
    std::memcpy(run + offset, &value, sizeof value);
  }
  JPRIM_INLINE Vec PaddedWith(float, Vec value) const { return value; }

  // Starts fetching this position of another run. Any address will do: a prefetch cannot fault.
  JPRIM_INLINE void Prefetch(const float* run) const { __builtin_prefetch(run + offset); }
};

// The first `count` lanes. The others load as zero and are not stored.
struct Tail {
  int64_t offset;
  int count;

  JPRIM_INLINE Ints Active() const { return LaneNumbers() < count; }

  JPRIM_INLINE Vec Load(const float* run) const {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((1u << count) - 1, run + offset);
#elif defined(__AVX2__)
    return _mm256_maskload_ps(run + offset, (__m256i)Active());
#else
    return LoadLanes<Vec>(run);
#endif
  }
  JPRIM_INLINE Bytes Load(const uint8_t* run) const { return LoadLanes<Bytes>(run); }
  JPRIM_INLINE Vec LoadShared(const float* row) const { return Load(row); }

  JPRIM_INLINE void Store(float* run, Vec value) const {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(run + offset, (1u << count) - 1, value);
#elif defined(__AVX2__)
    _mm256_maskstore_ps(run + offset, (__m256i)Active(), value);
#else
    StoreLanes(run, value);
#endif
  }
  JPRIM_INLINE void Store(uint8_t* run, Bytes value) const { StoreLanes(run, value); }

  JPRIM_INLINE Vec PaddedWith(float fill, Vec value) const {
    return Active() ? value : Splat(fill);
  }
  JPRIM_INLINE void Prefetch(const float*) const {}

  template <typename V, typename T>
  JPRIM_INLINE V LoadLanes(const T* run) const {
    V value{};
    for (int lane = 0; lane < kLanes; ++lane) value[lane] = lane < count ? run[offset + lane] : 0;
    return value;
  }
  template <typename V, typename T>
  JPRIM_INLINE void StoreLanes(T* run, V value) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < count) run[offset + lane] = value[lane];
    }
  }
};

template <typename Body>
JPRIM_INLINE void ForEachVector(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
#pragma GCC unroll 2
  for (; i + kLanes <= end; i += kLanes) body(Full{i});
  if (i < end) body(Tail{i, static_cast<int>(end - i)});
}

// Folds each of the N vectors that `terms` gives, over all positions and lanes.
template <size_t N, typename Combine, typename Terms>
JPRIM_INLINE std::array<float, N> Reduce(int64_t begin, int64_t end, float identity,
                                         Combine combine, Terms terms) {
  // Independent accumulators hide the latency of `combine`.
  constexpr int kChains = N == 1 ? 4 : 2;
  std::array<Vec, N> chains[kChains];
  for (auto& chain : chains) chain.fill(Splat(identity));
  auto take = [&](std::array<Vec, N>& chain, auto at) JPRIM_BODY {
    const std::array<Vec, N> values{terms(at)};
    for (size_t k = 0; k < N; ++k) chain[k] = combine(chain[k], at.PaddedWith(identity, values[k]));
  };

  int64_t i = begin;
  for (; i + kChains * kLanes <= end; i += kChains * kLanes) {
#pragma GCC unroll 4
    for (int c = 0; c < kChains; ++c) take(chains[c], Full{i + c * kLanes});
  }
  for (; i + kLanes <= end; i += kLanes) take(chains[0], Full{i});
  if (i < end) take(chains[1], Tail{i, static_cast<int>(end - i)});

  std::array<float, N> results;
  for (size_t k = 0; k < N; ++k) {
    Vec merged = chains[0][k];
    for (int c = 1; c < kChains; ++c) merged = combine(merged, chains[c][k]);
    results[k] = Across(merged, combine);
  }
  return results;
}

// N sums in one pass. Blocks are added up in double, so the error does not grow with the length.
template <size_t N, typename Terms>
JPRIM_INLINE std::array<double, N> Sums(int64_t length, Terms terms) {
  constexpr int64_t kBlock = 256 * kLanes;
  std::array<double, N> totals{};
  for (int64_t begin = 0; begin < length; begin += kBlock) {
    const auto add = [](auto a, auto b) JPRIM_BODY { return a + b; };
    const auto block = Reduce<N>(begin, std::min(length, begin + kBlock), 0, add, terms);
    for (size_t k = 0; k < N; ++k) totals[k] += block[k];
  }
  return totals;
}

template <typename Term>
JPRIM_INLINE double Sum(int64_t length, Term term) {
  return Sums<1>(length, term)[0];
}

// NaN is passed over.
template <typename Term>
JPRIM_INLINE float Maximum(int64_t length, Term term) {
  const auto larger = [](auto a, auto b) JPRIM_BODY { return b > a ? b : a; };
  return Reduce<1>(0, length, -kInfinity, larger, term)[0];
}

}  // namespace jprim
