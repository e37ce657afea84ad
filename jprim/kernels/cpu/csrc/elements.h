// The float types that arrays are stored in. Arithmetic is always on float32: a vector is widened
// as it is loaded, and rounded to the nearest even value as it is stored.
#pragma once

#include <type_traits>

#include "vector.h"

namespace jprim {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
// A weight that is a whole number, to be scaled. It is only read.
enum class Int8 : int8_t {};

// The type that a pointer such as `const T*` points to.
template <typename Pointer>
using ElementOf = std::remove_cv_t<std::remove_pointer_t<std::decay_t<Pointer>>>;

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, BFloat16> || std::is_same_v<T, Float16>;

// An element, and a vector of them, as they lie in memory.
template <typename T>
using Raw = std::conditional_t<kIsHalf<T>, uint16_t,
                               std::conditional_t<std::is_same_v<T, Int8>, int8_t, T>>;
template <typename T>
using Packed = typename VectorOf<Raw<T>, kLanes>::type;
using Halves = Packed<Float16>;

// Compilers change the width of lanes in several steps on AVX2.
JPRIM_INLINE Bits Extended(Halves x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

// Each lane must fit in 16 bits.
JPRIM_INLINE Halves Shortened(Bits x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i lanes = (__m256i)x;
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(lanes),
                                  _mm256_extracti128_si256(lanes, 1));
#else
  return __builtin_convertvector(x, Halves);
#endif
}

// Drops the low `kCount` bits, rounding to the nearest even number.
template <int kCount>
JPRIM_INLINE Bits RoundedShift(Bits x) {
  return (x + ((1u << (kCount - 1)) - 1) + (x >> kCount & 1)) >> kCount;
}

// The difference between the exponent biases of float32 and float16, in float32's place for it.
constexpr uint32_t kRebias = (127 - 15) << 23;

JPRIM_INLINE Vec FromFloat16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x);
#elif defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)x);
#else
  const Bits bits = Extended(x);
  const Ints size = (Ints)(bits & 0x7fff);
  const Bits normal = ((Bits)size << 13) + kRebias;
  const Bits subnormal = (Bits)(__builtin_convertvector(size, Vec) * 0x1p-24f);
  const Bits magnitude = size < 0x0400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
  return (Vec)(magnitude | (bits & 0x8000) << 16);
#endif
}

JPRIM_INLINE Halves ToFloat16(Vec x) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  // 2^16 becomes infinity. Beside 0.5, float32 is spaced as float16's subnormal numbers are.
  const Vec size = AtMost(Abs(x), Splat(0x1p16f));
  const Bits normal = RoundedShift<13>((Bits)size - kRebias);
  const Bits subnormal = (Bits)(size + 0.5f) - (Bits)Splat(0.5f);
  const Bits magnitude = x != x ? Bits{} + 0x7e00 : size < 0x1p-14f ? subnormal : normal;
  return Shortened(magnitude | ((Bits)x >> 16 & 0x8000));
#endif
}

JPRIM_INLINE Vec FromBFloat16(Halves x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // One shuffle within each half of the register, in which a byte of 0x80 picks a zero.
  const Bits picks = Bits{0, 2, 4, 6, 8, 10, 12, 14} * 0x01010000 + 0x01008080;
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), (__m256i)picks);
#else
  return (Vec)(Extended(x) << 16);
#endif
}

JPRIM_INLINE Ints Extended(Packed<Int8> x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)x);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)x));
#else
  // Each lane takes all four bytes, and shifts its own to the top and back.
  return (Ints)((Bits{} + (uint32_t)x) * Bits{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
#endif
}

// Other types pass through both of these.
template <typename T>
JPRIM_INLINE auto Widen(Packed<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return FromBFloat16(x);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return FromFloat16(x);
  } else if constexpr (std::is_same_v<T, Int8>) {
    return __builtin_convertvector(Extended(x), Vec);
  } else {
    return x;
  }
}

template <typename T, typename V>
JPRIM_INLINE Packed<T> Narrow(V x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // Rounding could carry a NaN's bits over into infinity or zero.
    return Shortened(x != x ? Bits{} + 0x7fc0 : RoundedShift<16>((Bits)x));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return ToFloat16(x);
  } else {
    return x;
  }
}

template <typename T>
JPRIM_INLINE float ToFloat(T element) {
  return Widen<T>(Packed<T>{static_cast<Raw<T>>(element)})[0];
}

template <typename T>
JPRIM_INLINE T FromFloat(float value) {
  return static_cast<T>(Narrow<T>(Splat(value))[0]);
}

}  // namespace jprim
