// Rounds rows of floats to the integers that a product multiplies. ops/quantization.py defines both
// ways.
#pragma once

#include <cmath>

#include "decoding.h"

namespace jprim {

// A longer row is rounded in pieces.
constexpr int64_t kRoundedInputs = 2048;

// Infinite or NaN, if any element is.
inline float LargestSize(const float* x, int64_t k) {
  Ints top{};
  ForEachVector(0, k, [&](auto at) JPRIM_BODY {
    const Ints size = (Ints)Abs(at.Load(x));
    top = size > top ? size : top;
  });
  const float largest = Across((Vec)top, [](auto a, auto b) JPRIM_BODY { return b > a ? b : a; });
  return Any(top >= (Ints)Splat(kInfinity)) ? NAN : largest;
}

// Rounds to 14 bits of the largest element. With 8 bits it rounds to those of a limit that is a few
// times the mean size, and gives 0 for the outliers above that. `units` has room for whole groups.
template <typename A>
RoundedRow Round(const float* x, int64_t k, int bits, int32_t* units) {
  constexpr bool kToBytes = A::kInputs == 4;
  constexpr float kLimitInMeans = 10;
  const float largest = bits == 8 ? 127 : 8191;
  float limit = LargestSize(x, k);
  // The second turn leaves out what the outliers themselves added to the mean.
  for (int turn = 0; bits == 8 && turn < 2; ++turn) {
    const auto share = [&, weight = kLimitInMeans / k](auto at)
                           JPRIM_BODY { return AtMost(Abs(at.Load(x)), Splat(limit)) * weight; };
    const float lower = Reduce<1>(0, k, 0, std::plus(), share)[0];
    if (!(lower < limit)) break;
    limit = lower;
  }
  const float factor = largest / limit;
  std::fill_n(units + (RoundUp(k, kGroup) - kGroup) / A::kInputs, kGroup / A::kInputs, 0);
  Ints total{};
  ForEachVector(0, k, [&, is_ordinary = factor < kInfinity](auto at) JPRIM_BODY {
    // Adding this rounds to a whole number, and leaves it in the low bits.
    constexpr float kRounder = 0x1.8p23f;
    const Vec value = at.Load(x);
    const Ints is_kept = Abs(value) <= (is_ordinary ? limit : -1);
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
  if constexpr (kToBytes) {
    for (int lane = 0; lane < kLanes; ++lane) excess += total[lane] * int32_t{A::kBias};
  }
  return {limit / largest, excess, limit};
}

// Adds the products of a row's outliers, in float32, to its `n` results.
inline void AddOutliers(const float* x, int64_t k, float limit, const Weights& b, int64_t n,
                        float* c) {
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
