// The usual windows of a depthwise convolution, going forward. Channels lie along the vector.
#pragma once

#include "epilogue.h"
#include "stencil.h"

namespace jprim {

// Pixels of one line are taken together, so that each tap's weights are loaded once for all.
constexpr int kPixelsForward = 8;

struct Tap {
  int64_t weights, partner;
};

// Neighbouring pixels, going forward, whose windows have no gaps and so share their inputs.
struct PixelRun {
  // The first weights of each row of taps, and the line that it sees. These count taps and pixels.
  const Tap *begin, *end;
  // The first pixel, their number, where its window starts in a line, and a line's length.
  int64_t own, count, start, line_length;
};

// Each input is loaded once, for all the taps that see it. The arrays start at the first of
// `channels`.
template <int kTaps, int kStride>
void ConvolveRun(const PixelRun run, Range channels, RowsOf<const float> x,
                 RowsOf<const float> kernel, const Epilogue* epilogue, RowsOf<float> y) {
  constexpr int kInputs = (kPixelsForward - 1) * kStride + kTaps;
  // A bit for each input that is not padding.
  const auto before = [&](int64_t place) {
    return (1u << std::clamp<int64_t>(place - run.start, 0, kInputs)) - 1;
  };
  const unsigned inside = before(run.line_length) & ~before(0);
  const auto convolve = [&](auto at) JPRIM_BODY {
    Vec sums[kPixelsForward] = {};
    for (const auto* row = run.begin; row != run.end; ++row) {
      Vec weights[kTaps];
#pragma GCC unroll 8
      for (int t = 0; t < kTaps; ++t)
        weights[t] = at.Load(kernel.data + (row->weights + t) * kernel.stride);
      int64_t place = (row->partner + run.start) * x.stride;
#pragma GCC unroll 32
      for (int j = 0; j < kInputs; ++j, place += x.stride) {
        if (__builtin_expect(!(inside >> j & 1), false)) continue;
        const Vec input = at.Load(x.data + place);
#pragma GCC unroll 8
        for (int t = j % kStride; t < kTaps; t += kStride) {
          const int p = (j - t) / kStride;
          if (p >= 0 && p < kPixelsForward) sums[p] += weights[t] * input;
        }
      }
    }
    const auto store = [&](auto end) JPRIM_BODY {
      float* pixel = y.data + run.own * y.stride;
#pragma GCC unroll 8
      for (int p = 0; p < kPixelsForward; ++p, pixel += y.stride) {
        if (p < run.count) at.Store(pixel, end(sums[p], pixel));
      }
    };
    if (epilogue) return store(epilogue->InRegisters(at, channels.begin));
    store([](Vec sum, const float*) JPRIM_BODY { return sum; });
  };
  int64_t first = 0;
  for (; first + kLanes <= channels.size; first += kLanes) convolve(Full{first});
  if (first < channels.size) convolve(Tail{first, static_cast<int>(channels.size - first)});
}

// The usual windows have a `ConvolveRun`. A short line would leave most of its sums unused.
inline auto RunConvolver(const Stencil::Axis& axis, const ConvChannels& channels)
    -> decltype(&ConvolveRun<3, 1>) {
  const bool is_plain = axis.forward && axis.dilation == 1 && channels.group_out == 1;
  if (!is_plain || axis.own < kPixelsForward / 2 || axis.stride > 2) return nullptr;
  if (axis.taps == 3) return axis.stride == 1 ? ConvolveRun<3, 1> : ConvolveRun<3, 2>;
  if (axis.taps == 5) return axis.stride == 1 ? ConvolveRun<5, 1> : ConvolveRun<5, 2>;
  return axis.taps == 7 && axis.stride == 1 ? ConvolveRun<7, 1> : nullptr;
}

}  // namespace jprim
