// How stored weights become the vectors that an arithmetic multiplies.
//
// A decoder walks down a panel, `kSteps` units at a time, which lie in `kRows` rows of elements.
// `Load(step, v)` gives vector `v` of one.
#pragma once

#include "arithmetic.h"
#include "weights.h"

namespace jprim {

// One weight to an element.
template <typename A, typename T>
struct Elements {
  using Arithmetic = A;
  using Element = T;
  static constexpr int kSteps = 4, kRows = kSteps, kInElement = 1;
  // The inputs that are decoded at once. With the left operand's block, they stay in the cache.
  static constexpr int64_t kDepth = 256;

  explicit Elements(const Weights& b)
      : at(static_cast<const T*>(b.data)), stride(b.layout == Weights::kRows ? b.stride : kPanel) {}

  JPRIM_INLINE Vec Load(int step, int v) const { return Full{v * kLanes}.Load(at + step * stride); }
  JPRIM_INLINE void Advance(int steps) { at += steps * stride; }

  const T* at;
  int64_t stride;
};

// A panel that has been decoded for `A`.
template <typename A>
struct Decoded {
  using Arithmetic = A;
  static constexpr int kSteps = 1;

  explicit Decoded(const Weights& b) : at(static_cast<const float*>(b.data)) {}

  JPRIM_INLINE auto Load(int, int v) const { return (typename A::Sums)Full{v * kLanes}.Load(at); }
  JPRIM_INLINE void Advance(int) { at += kPanel; }

  const float* at;
};

// Where weight `i` of a word starts. One shift then gives two neighbours in 16 bits each.
constexpr int FirstBit(int i, int bits) { return 16 * (i % 2) + bits * (i / 2); }

template <int kBits>
JPRIM_INLINE Vec WeightInWords(Ints words, int i) {
  const Ints at_top = (Ints)((Bits)words << (32 - kBits - FirstBit(i, kBits)));
  return __builtin_convertvector(at_top >> (32 - kBits), Vec);
}

// A group of words.
template <typename A, int kBits>
struct Words {
  using Arithmetic = A;
  using Element = int32_t;
  static constexpr int kInElement = 32 / kBits, kRows = kGroup / kInElement, stride = kPanel;
  static constexpr int kSteps = kGroup / A::kInputs, kStepsInWord = kSteps / kRows;
  // No sum of so many products overflows.
  static constexpr int64_t kDepth = A::kInputs == 4 ? 2048 : kBits == 8 ? 512 : 256;

  explicit Words(const Weights& b)
      : at(static_cast<const int32_t*>(b.data)), scales(b.group_scales) {}

  JPRIM_INLINE auto Load(int step, int v) const {
    using Shorts = VectorOf<int16_t, 2 * kLanes>::type;
    using UnsignedShorts = VectorOf<uint16_t, 2 * kLanes>::type;
    const Full place{v * kLanes};
    const Ints words = place.Load(at + step / kStepsInWord * kPanel);
    const int i = step % kStepsInWord;
    if constexpr (A::kInputs == 4) {
      return (Ints)((Bits)words ^ A::kBias * 0x01010101);
    } else if constexpr (A::kInputs == 1) {
      return WeightInWords<kBits>(words, i) * place.Load(scales);
    } else {
      Shorts pairs = (Shorts)((UnsignedShorts)words << (16 - kBits * (i + 1))) >> (16 - kBits);
      if constexpr (kBits == 4) {
        const Bits scale = (Bits)Extended(place.LoadAsItIs(scales));
        pairs *= (Shorts)(scale << 16 | (scale & 0xffff));
      }
      return (Ints)pairs;
    }
  }
  JPRIM_INLINE void Advance(int) {
    at += kRows * kPanel;
    if constexpr (kBits == 4) scales += kPanel;
  }

  const int32_t* at;
  const Int8* scales;
};

// The first `k` rows and `n` columns as decoded panels. If they are not that, `room` gets a copy.
template <typename Decoder>
Weights Decode(const Weights& b, int64_t k, int64_t n, float* room) {
  using T = typename Decoder::Element;
  const int64_t steps = CeilDiv(k, Decoder::Arithmetic::kInputs);
  if constexpr (std::is_same_v<T, double>) {
    if (b.layout == Weights::kRows) PackRows<kPanel>(AsFloats(b.As<T>()), k, 2 * n, room);
    if (b.layout == Weights::kColumns) PackColumns(b.As<T>(), k, n, room);
  } else if (b.layout == Weights::kPanels) {
    if (std::is_same_v<T, float>) return b;
    for (int64_t column = 0; column < n; column += kPanel) {
      Decoder decoder(b.From(0, column));
      float* row = room + column * steps;
      const auto copy = [&](int step) JPRIM_BODY {
#pragma GCC unroll 3
        for (int v = 0; v < kTileVectors; ++v)
          Full{v * kLanes}.Store(row, (Vec)decoder.Load(step, v));
        row += kPanel;
      };
      // Words come in whole groups.
      constexpr int kAtOnce = Decoder::kInElement > 1 ? Decoder::kSteps : 1;
      for (int64_t first = 0; first < steps; first += kAtOnce, decoder.Advance(kAtOnce)) {
#pragma GCC unroll 32
        for (int step = 0; step < kAtOnce; ++step) copy(step);
      }
    }
  } else if constexpr (Decoder::kInElement == 1) {
    (b.layout == Weights::kRows ? PackRows<kPanel, T> : PackColumns<T>)(b.As<T>(), k, n, room);
  }
  return Weights::Panels(room, steps * kPanel);
}

}  // namespace jprim
