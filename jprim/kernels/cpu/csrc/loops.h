// Loops over a run of elements, a vector at a time.
//
// The body of a loop is a generic lambda. It is handed a `Full` position for each whole vector and
// a `Tail` for what is left, so one formula serves both and nothing is touched past the end.
#pragma once

#include <algorithm>
#include <array>

#include "elements.h"

// Lambdas in hot loops must be inlined, however large, to keep their vectors in registers.
#define JPRIM_BODY __attribute__((always_inline))

namespace jprim {

// Any float type loads as a `Vec` and stores from one. Integers keep their width.
struct Full {
  int64_t offset;

  JPRIM_INLINE Full Moved(int64_t by) const { return {offset + by}; }

  // memcpy, because the data need not be aligned.
  template <typename T>
  JPRIM_INLINE Packed<T> LoadAsItIs(const T* run) const {
    Packed<T> packed;
    std::memcpy(&packed, run + offset, sizeof packed);
    return packed;
  }
  template <typename T>
  JPRIM_INLINE auto Load(const T* run) const {
    return Widen<T>(LoadAsItIs(run));
  }
  // For an array that has one row, which all rows share.
  JPRIM_INLINE Vec LoadShared(const float* row) const { return Load(row); }
  JPRIM_INLINE void AddShared(float* row, Vec terms) const { Store(row, Load(row) + terms); }
  template <typename T, typename V>
  JPRIM_INLINE void Store(T* run, V value) const {
    const Packed<T> packed = Narrow<T>(value);
    std::memcpy(run + offset, &packed, sizeof packed);
  }
  JPRIM_INLINE Vec PaddedWith(float, Vec value) const { return value; }

  // Starts fetching this position of another run. Any address will do: a prefetch cannot fault.
  template <typename T>
  JPRIM_INLINE void Prefetch(const T* run) const {
    __builtin_prefetch(run + offset);
  }
};

// The first `count` lanes, at least one. The others load as zero and are not stored.
struct Tail {
  int64_t offset;
  int count;

  JPRIM_INLINE Tail Moved(int64_t by) const { return {offset + by, count}; }
  JPRIM_INLINE Ints Active() const { return LaneNumbers() < count; }

  template <typename T>
  JPRIM_INLINE auto Load(const T* run) const {
    return Widen<T>(LoadLanes(run + offset));
  }
  JPRIM_INLINE Vec LoadShared(const float* row) const { return Load(row); }
  JPRIM_INLINE void AddShared(float* row, Vec terms) const { Store(row, Load(row) + terms); }
  template <typename T, typename V>
  JPRIM_INLINE void Store(T* run, V value) const {
    StoreLanes(run + offset, Narrow<T>(value));
  }
  JPRIM_INLINE Vec PaddedWith(float fill, Vec value) const {
    return Active() ? value : Splat(fill);
  }
  JPRIM_INLINE void Prefetch(const void*) const {}

  template <typename T>
  JPRIM_INLINE Packed<T> LoadLanes(const T* first) const {
    using P = Packed<T>;
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return (P)_mm512_maskz_loadu_ps((1u << count) - 1, first);
    if constexpr (sizeof(T) == 2) return (P)_mm256_maskz_loadu_epi16((1u << count) - 1, first);
    if constexpr (sizeof(T) == 1) return (P)_mm_maskz_loadu_epi8((1u << count) - 1, first);
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) return (P)_mm256_maskload_ps((float*)first, (__m256i)Active());
    // AVX2 masks 32 bits at a time, so the last element goes on its own.
    if constexpr (sizeof(T) == 2) {
      const P pairs = (P)_mm_maskload_epi32((const int*)first, WholePairs());
      return P{0, 1, 2, 3, 4, 5, 6, 7} == Raw<T>(count - 1) ? P{} + Raw<T>(first[count - 1])
                                                            : pairs;
    }
#endif
    P packed{};
    for (int lane = 0; lane < kLanes; ++lane) {
      packed[lane] = lane < count ? Raw<T>(first[lane]) : Raw<T>(0);
    }
    return packed;
  }

  template <typename T>
  JPRIM_INLINE void StoreLanes(T* first, Packed<T> packed) const {
#if defined(__AVX512F__)
    const unsigned mask = (1u << count) - 1;
    if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(first, mask, (__m512)packed);
    if constexpr (sizeof(T) == 2) return _mm256_mask_storeu_epi16(first, mask, (__m256i)packed);
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) {
      return _mm256_maskstore_ps((float*)first, (__m256i)Active(), (__m256)packed);
    }
    if constexpr (sizeof(T) == 2) {
      first[count - 1] = T(packed[count - 1]);
      return _mm_maskstore_epi32((int*)first, WholePairs(), (__m128i)packed);
    }
#endif
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < count) first[lane] = T(packed[lane]);
    }
  }

#if defined(__AVX2__) && !defined(__AVX512F__)
  JPRIM_INLINE __m128i WholePairs() const {
    return _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(1, 3, 5, 7));
  }
#endif
};

template <typename Body>
JPRIM_INLINE void ForEachVector(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
#pragma GCC unroll 2
  for (; i + kLanes <= end; i += kLanes) body(Full{i});
  if (i < end) body(Tail{i, static_cast<int>(end - i)});
}

// Runs `body(i)` for each bit that is set, from the lowest up.
template <typename Body>
JPRIM_INLINE void ForEachBit(uint64_t bits, Body body) {
  for (; bits != 0; bits &= bits - 1) body(__builtin_ctzll(bits));
}

// Folds each of the N vectors that `terms` gives, over all positions and lanes.
template <size_t N, typename Combine, typename Terms>
JPRIM_INLINE std::array<float, N> Reduce(int64_t begin, int64_t end, float identity,
                                         Combine combine, Terms terms) {
  // Independent accumulators hide the latency of `combine`. They take turns by changing places, so
  // that `terms` is compiled once and not for each of them.
  constexpr int kChains = N == 1 ? 4 : N == 2 ? 2 : 1;
  Vec chains[kChains][N];
  for (auto& chain : chains) {
    for (Vec& total : chain) total = Splat(identity);
  }
  ForEachVector(begin, end, [&](auto at) JPRIM_BODY {
    const std::array<Vec, N> values{terms(at)};
    for (size_t k = 0; k < N; ++k) {
      const Vec total = combine(chains[0][k], at.PaddedWith(identity, values[k]));
      for (int c = 1; c < kChains; ++c) chains[c - 1][k] = chains[c][k];
      chains[kChains - 1][k] = total;
    }
  });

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

// Whether `zeros`, a sum of values times 0, came from finite values alone.
JPRIM_INLINE bool AreAllZero(Vec zeros) {
  return Across(zeros, [](auto a, auto b) JPRIM_BODY { return a + b; }) == 0;
}

// NaN is passed over.
template <typename Term>
JPRIM_INLINE float Maximum(int64_t length, Term term) {
  const auto larger = [](auto a, auto b) JPRIM_BODY { return b > a ? b : a; };
  return Reduce<1>(0, length, -kInfinity, larger, term)[0];
}

}  // namespace jprim
