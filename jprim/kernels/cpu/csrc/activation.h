// Activations. Each is a value and a slope on one vector.
#pragma once

#include "vector.h"

namespace jprim {

JPRIM_INLINE Vec Tanh(Vec x) {
  constexpr float kSeries[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
  const Vec e = ExpOfNegative(-2 * Abs(x)), size = (1 - e) / (1 + e);
  // Near 0, 1 - e cancels.
  return Abs(x) < 0.25f ? x * Polynomial(x * x, kSeries) : x < 0 ? -size : size;
}

JPRIM_INLINE Vec Sigmoid(Vec x) {
  const Vec decay = ExpOfNegative(-Abs(x));
  return (x < 0 ? decay : Splat(1)) / (1 + decay);
}

// Beyond this, gelu is exactly 0 or x in float32.
constexpr float kGeluLimit = 14.5f;

JPRIM_INLINE Vec ClampForGelu(Vec x) {
  return AtMost(AtLeast(x, Splat(-kGeluLimit)), Splat(kGeluLimit));
}

// x * sigmoid(z) with z = kLinear * x + kCubic * x^3. Unlike 1 + tanh, that does not cancel.
struct TanhGelu {
  static constexpr float kLinear = 1.59576912f;   // 2 sqrt(2 / pi)
  static constexpr float kCubic = 0.0713548163f;  // 0.044715 kLinear

  // exp(-|z|)
  static JPRIM_INLINE Vec Decay(Vec x) {
    return ExpOfNegative(Abs(x) * (-kLinear - kCubic * (x * x)));
  }
  static JPRIM_INLINE Vec Value(Vec x) {
    const Vec decay = Decay(x);
    return (x < 0 ? AtLeast(x, Splat(-kGeluLimit)) * decay : x) / (1 + decay);
  }
  static JPRIM_INLINE Vec Slope(Vec x) {
    x = ClampForGelu(x);
    const Vec decay = Decay(x), larger = 1 / (1 + decay), smaller = decay * larger;
    return (x < 0 ? smaller : larger) + x * (kLinear + 3 * kCubic * (x * x)) * smaller * larger;
  }
};

// x * P(X < x) for a standard normal X.
struct ExactGelu {
  static constexpr float kInverseSqrt2Pi = 0.398942280f;

  static JPRIM_INLINE Vec Gaussian(Vec x) { return ExpOfNegative(-0.5f * x * x); }

  static JPRIM_INLINE Vec Cdf(Vec x, Vec gaussian) {
    // A minimax fit of P(X > |x|) / (t * gaussian), to a relative 3e-8 up to kGeluLimit.
    constexpr float kTailSeries[] = {-0.0291578643f, 0.144030823f,   -0.255838818f,
                                     0.1593195f,     -0.0232122307f, 0.105552455f,
                                     0.119821298f,   0.139863514f,   0.139621307f};
    const Vec t = 1 / (1 + 0.35f * Abs(x));
    const Vec tail = Polynomial(t, kTailSeries) * t * gaussian;
    return x < 0 ? tail : 1 - tail;
  }
  static JPRIM_INLINE Vec Value(Vec x) {
    return AtLeast(x, Splat(-kGeluLimit)) * Cdf(x, Gaussian(x));
  }
  static JPRIM_INLINE Vec Slope(Vec x) {
    x = ClampForGelu(x);
    const Vec gaussian = Gaussian(x);
    return Cdf(x, gaussian) + kInverseSqrt2Pi * x * gaussian;
  }
};

// x * sigmoid(x)
struct Silu {
  // Beyond this, the sigmoid is exactly 0 or 1.
  static constexpr float kLimit = 100;

  static JPRIM_INLINE Vec Value(Vec x) {
    const Vec decay = ExpOfNegative(-Abs(x));
    return (x < 0 ? AtLeast(x, Splat(-kLimit)) * decay : x) / (1 + decay);
  }
  static JPRIM_INLINE Vec Slope(Vec x) {
    const Vec decay = ExpOfNegative(-Abs(x)), larger = 1 / (1 + decay), smaller = decay * larger;
    const Vec within = AtMost(AtLeast(x, Splat(-kLimit)), Splat(kLimit));
    return (x < 0 ? smaller : larger) + within * smaller * larger;
  }
};

}  // namespace jprim
