// The instructions that a product can be made with.
//
// An arithmetic takes a row of the left operand a `Unit` at a time, which holds `kInputs` inputs.
// `Add` multiplies one by a vector of as many weights to a lane, and adds that to the `Sums`.
#pragma once

#include "loops.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jprim {

// Instructions that only some processors with an instruction set have. They are written in
// assembly, so that the compiler cannot use them anywhere else. library.py has these too.
enum Extension : int32_t { kDotProducts = 1, kBFloat16Products = 2 };

// A row of the left operand that has been rounded to integers.
struct RoundedRow {
  float step;
  // What the unsigned weights of `InBytes` add to each sum.
  int32_t excess;
  // Larger inputs are outliers, and have been left out.
  float limit;
};

template <typename T>
struct InReals {
  using Real = T;
  using Unit = T;
  using Sums = typename VectorOf<T, sizeof(Vec) / sizeof(T)>::type;
  static constexpr int kInputs = 1;

  static JPRIM_INLINE void Add(Sums& sums, Unit a, Sums b) { sums += a * b; }
  static JPRIM_INLINE Sums Total(Sums sums, const RoundedRow*, int) { return sums; }
};
using InFloats = InReals<float>;
using InDoubles = InReals<double>;

struct InIntegers {
  using Real = float;
  using Unit = int32_t;
  using Sums = Ints;

  static JPRIM_INLINE Vec Total(Sums sums, const RoundedRow* rows, int i) {
    return __builtin_convertvector(sums - rows[i].excess, Vec) * rows[i].step;
  }
};

#if defined(__AVX512F__)
#define JPRIM_VNNI(name) name " %2, %1, %0"
#else
// With the encoding of AVX-VNNI, which processors without AVX-512 have too.
#define JPRIM_VNNI(name) "%{vex%} " name " %2, %1, %0"
#endif

// Pairs of 16 bits. Unlike AVX2's product of bytes, they cannot saturate.
template <bool kHasDotProducts>
struct InShorts : InIntegers {
  static constexpr int kInputs = 2;

  static JPRIM_INLINE void Add(Sums& sums, Unit unit, Sums b) {
    const Ints a = Ints{} + unit;
#if defined(__AVX2__)
    if constexpr (kHasDotProducts) {
      asm(JPRIM_VNNI("vpdpwssd") : "+v"(sums) : "v"(b), "v"(a));
    } else {
      // Left to itself, GCC starts more products than it has registers for.
      Ints products;
      asm("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
    }
#elif defined(__SSE2__)
    sums += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    sums += (Ints)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
    const auto low = [](Ints pair) { return (Ints)((Bits)pair << 16) >> 16; };
    sums += (a >> 16) * (b >> 16) + low(a) * low(b);
#endif
  }
};

// The assemblers of older compilers do not know AVX-VNNI.
#if defined(__AVX512F__) || defined(__aarch64__) || \
    (defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12))
#define JPRIM_HAS_DOT_PRODUCTS
// Four bytes, by VNNI or by NEON's dot product.
struct InBytes : InIntegers {
  static constexpr int kInputs = 4;

#if defined(__AVX2__)
  // VNNI takes one operand unsigned, so this is added to each weight.
  static constexpr uint32_t kBias = 128;
  static JPRIM_INLINE void Add(Sums& sums, Unit a, Sums b) {
    asm(JPRIM_VNNI("vpdpbusd") : "+v"(sums) : "v"(b), "v"(Ints{} + a));
  }
#else
  static constexpr uint32_t kBias = 0;
  static JPRIM_INLINE void Add(Sums& sums, Unit a, Sums b) {
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(b), "w"(Ints{} + a));
  }
#endif
};
#endif

}  // namespace jprim
