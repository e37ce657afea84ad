// The gradient of a softmax, p * (g - sum(p * g)). It cancels at a probability near 1, so that
// class's is had from sums over the others.
#pragma once

#include <array>

#include "vector.h"

namespace jprim {

// At most one probability of a row is above this.
constexpr float kConfident = 0.6f;

// The terms of three sums: p * g; the same without a confident class; and p without it.
JPRIM_INLINE std::array<Vec, 3> SoftmaxTerms(Vec p, Vec g) {
  const Vec term = p * g;
  return {term, p > kConfident ? Vec{} : term, p > kConfident ? Vec{} : p};
}

template <typename Sum>
JPRIM_INLINE Vec SoftmaxSlope(Vec p, Vec g, Sum mean, Sum others_mean, Sum others) {
  return p * (p > kConfident ? g * others - others_mean : g - mean);
}

}  // namespace jprim
