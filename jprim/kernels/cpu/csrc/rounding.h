// Rounds rows of floats to the integers that a product multiplies. ops/quantization.py defines both
// ways.
#pragma once

#include <cmath>

#include "decoding.h"

namespace jprim {

// A longer row is rounded in pieces.
constexpr int64_t kRoundedInputs = 2048;

// Rounds to 14 bits of the largest element, or to 8 of the largest that is no outlier. An outlier
// is many times the mean size, and gives 0. `units` has room for whole groups.
template <typename A>
RoundedRow Round(const float* x, int64_t k, int bits, int32_t* units) {
  constexpr bool kToBytes = A::kInputs == 4;
  constexpr float kLimitInMeans = 10;
  const float largest = bits == 8 ? 127 : 8191;
  const float weight = kLimitInMeans / k;
  const auto larger = [](auto a, auto b) JPRIM_BODY { return b > a ? b : a; };
  // As integers, sizes compare with NaN above infinity.
  Ints sizes{};
  const float sum = Reduce<1>(0, k, 0, std::plus(), [&](auto at) JPRIM_BODY {
    const Vec size = Abs(at.Load(x));
    sizes = larger(sizes, (Ints)size);
    return size * weight;
  })[0];
  const float top = ((Vec)(Ints{} + Across(sizes, larger)))[0];
  float limit = top < kInfinity ? top : NAN;
  if (bits == 8 && sum < limit) {
    // This leaves out what the outliers themselves added to the mean.
    const auto share = [=](auto at)
                           JPRIM_BODY { return AtMost(Abs(at.Load(x)), Splat(sum)) * weight; };
    const float bound = std::min(sum, Reduce<1>(0, k, 0, std::plus(), share)[0]);
    limit = Reduce<1>(0, k, 0, larger, [=](auto at) JPRIM_BODY {
      const Vec size = Abs(at.Load(x));
      return size <= bound ? size : Vec{};
    })[0];
  }
  const float factor = largest / limit;
  std::memset(units + (RoundUp(k, kGroup) - kGroup) / A::kInputs, 0,
              kGroup / A::kInputs * sizeof *units);
  Ints total{};
  ForEachVector(0, k, [=, &total, kept = factor < kInfinity ? limit : -1](auto at) JPRIM_BODY {
    // Adding this rounds to a whole number, and leaves it in the low bits.
    constexpr float kRounder = 0x1.8p23f;
    const Vec value = at.Load(x);
    const Ints is_kept = Abs(value) <= kept;
    const Ints whole = is_kept & (Ints)((Bits)(value * factor + kRounder) - (Bits)Splat(kRounder));
    total += whole;
    if constexpr (kToBytes) {
      // In the order of the weights of a word.
      const auto quads = (VectorOf<uint32_t, kLanes / 4>::type) LowBytes(whole);
      const auto turned = (quads & 0xff0000ff) | (quads >> 8 & 0xff00) | (quads << 8 & 0xff0000);
      std::memcpy(units + at.offset / 4, &turned, sizeof turned);
    } else {
      Full{at.offset}.Store(reinterpret_cast<uint16_t*>(units), Shortened((Bits)whole & 0xffff));
    }
  });
  int32_t excess = 0;
  if constexpr (kToBytes) excess = Across(total, std::plus()) * int32_t{A::kBias};
  return {limit / largest, excess, limit < top ? limit : kInfinity};
}

// Adds the products of a row's outliers, in float32, to its `n` results.
inline void AddOutliers(const float* x, int64_t k, float limit, const Weights& b, int64_t n,
                        float* c) {
  if (limit == kInfinity) return;
  int32_t outliers[kRoundedInputs];
  int count = 0;
  ForEachVector(0, k, [&](auto at) JPRIM_BODY {
    ForEachBit(LanesWhere(Abs(at.Load(x)) > limit),
               [&](int i) { outliers[count++] = at.offset + i; });
  });
  for (int64_t column = 0; count > 0 && column < n; column += kPanel) {
    const int32_t* panel = b.As<int32_t>()[column / kPanel];
    Vec sums[kTileVectors] = {};
    for (int j = 0; j < count; ++j) {
      const uint32_t i = outliers[j];
#pragma GCC unroll 3
      for (int v = 0; v < kTileVectors; ++v)
        sums[v] += x[i] * WeightInWords<8>(Full{v * kLanes}.Load(panel + i / 4 * kPanel), i % 4);
    }
    ForEachVector(0, std::min<int64_t>(kPanel, n - column), [&](auto at) JPRIM_BODY {
      at.Store(c + column, at.Load(c + column) + sums[at.offset / kLanes]);
    });
  }
}

}  // namespace jprim
