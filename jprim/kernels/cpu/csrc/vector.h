// One SIMD vector, and the maths on it. The width is that of the instruction set being compiled.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define JPRIM_INLINE inline __attribute__((always_inline))

namespace jprim {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

using Vec = VectorOf<float, kLanes>::type;
using Bits = VectorOf<uint32_t, kLanes>::type;
// A comparison gives -1 in each lane where it holds, and 0 elsewhere.
using Ints = VectorOf<int32_t, kLanes>::type;
using Bytes = VectorOf<uint8_t, kLanes>::type;

// Subtracting zero, unlike adding it, keeps the sign of -0.
JPRIM_INLINE Vec Splat(float value) { return value - Vec{}; }

JPRIM_INLINE Ints LaneNumbers() {
  Ints lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// Both return `x` if either argument is NaN.
JPRIM_INLINE Vec AtLeast(Vec x, Vec low) { return low > x ? low : x; }
JPRIM_INLINE Vec AtMost(Vec x, Vec high) { return high < x ? high : x; }

JPRIM_INLINE Vec Abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

JPRIM_INLINE Vec Sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Coefficients run from the highest power down.
template <int N>
JPRIM_INLINE Vec Polynomial(Vec x, const float (&coefficients)[N]) {
  Vec result = Splat(coefficients[0]);
  for (int i = 1; i < N; ++i) result = result * x + coefficients[i];
  return result;
}

// exp(x) for x <= 0, to about one ulp. NaN stays NaN, and what would be subnormal is 0.
JPRIM_INLINE Vec ExpOfNegative(Vec x) {
  constexpr float kLogOfSmallestNormal = -87.3365f;
  constexpr float kLog2E = 1.44269504f;
  // ln 2 in two parts, the first with so few bits that its product with k is exact.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  // A minimax fit of (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2, then the first two terms.
  constexpr float kSeries[] = {0.00138144669f, 0.00836878051f, 0.0416683942f, 0.166665201f,
                               0.499999934f,   1.0f,           1.0f};

  const Vec rounded = x * kLog2E + kRounder;
  const Vec k = rounded - kRounder;
  const Vec r = x - k * kLn2High - k * kLn2Low;
  const Vec two_to_the_k = (Vec)((Bits)rounded << 23);
  return x < kLogOfSmallestNormal ? Vec{} : Polynomial(r, kSeries) * two_to_the_k;
}

// Folds the lanes of `x` into one value, by halves.
template <typename V, typename Combine>
JPRIM_INLINE auto Across(V x, Combine combine) {
  constexpr int kCount = sizeof(V) / sizeof(float);
  if constexpr (kCount == 2) {
    return combine(x[0], x[1]);
  } else {
    typename VectorOf<std::decay_t<decltype(x[0])>, kCount / 2>::type halves[2];
    std::memcpy(halves, &x, sizeof x);
    return Across(combine(halves[0], halves[1]), combine);
  }
}

// A bit for each lane where a comparison holds.
JPRIM_INLINE uint32_t LanesWhere(Ints holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)holds);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)holds);
#else
  const Ints bits = holds & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

JPRIM_INLINE bool Any(Ints holds) { return LanesWhere(holds) != 0; }

JPRIM_INLINE void AddInDouble(double* totals, Vec terms) {
  VectorOf<double, kLanes>::type sums;
  std::memcpy(&sums, totals, sizeof sums);
  sums += __builtin_convertvector(terms, decltype(sums));
  std::memcpy(totals, &sums, sizeof sums);
}

// On x86, compilers convert between bytes and 32-bit lanes in many steps.
JPRIM_INLINE Ints IsNonzero(Bytes bytes) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)bytes) > 0;
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes)) > 0;
#else
  return __builtin_convertvector(bytes, Ints) > 0;
#endif
}

// Each lane must fit in a signed byte.
JPRIM_INLINE Bytes LowBytes(Ints x) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)x);
#elif defined(__AVX2__)
  const __m256i lanes = (__m256i)x;
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(words, words));
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

JPRIM_INLINE Bytes OnesWhere(Ints holds) { return LowBytes(-holds); }

}  // namespace jprim
