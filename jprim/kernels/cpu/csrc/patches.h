// Where a group has few input channels, one tap's product would be too shallow, or going back too
// narrow. Many taps then share a product, through a block of patches that stays in the cache.
#pragma once

#include "gemm.h"
#include "stencil.h"

namespace jprim {

// A patch is what one window sees of one group: [taps, group_in], like a column of the kernel.
class Patches {
 public:
  static constexpr int64_t kFewChannels = 16;
  // The size of a block.
  static constexpr int64_t kRows = 96, kColumns = 384;

  Patches(const Stencil& stencil, const ConvChannels& channels)
      : stencil_(stencil), last_(stencil.axes[2]), channels_(channels) {}

  int64_t Length() const { return stencil_.Taps() * channels_.group_in; }

  // A block of the patches of `x`, which starts at the group's first channel. It lasts until this
  // thread asks for the next.
  RowsOf<const float> Gather(const float* x, Range pixels, Range columns) const {
    const int64_t width = channels_.group_in, first_tap = columns.begin / width;
    const int64_t end_tap = CeilDiv(columns.begin + columns.size, width);
    const RowsOf<float> block{Block(), (end_tap - first_tap) * width};
    for (int64_t row = first_tap / last_.taps; row * last_.taps < end_tap; ++row) {
      const int64_t low = std::max<int64_t>(first_tap - row * last_.taps, 0);
      const int64_t high = std::min(end_tap - row * last_.taps, last_.taps);
      const int64_t column = (row * last_.taps + low - first_tap) * width;
      stencil_.ForEachLine(pixels.begin, pixels.size, [&](int64_t line, int64_t i, int64_t end) {
        const int64_t partner = stencil_.PartnerLine(line, row);
        for (; i < end; ++i) {
          float* patch = block[line * last_.own + i - pixels.begin] + column;
          const Window window{partner * last_.other, i * last_.stride - last_.before, 0,
                              partner < 0 ? 0 : last_.other};
          const Range taps = TapsInside(window, low, high);
          if (taps.size < high - low) std::fill_n(patch, (high - low) * width, 0.0f);
          ForEachElement(window, taps, low, [=](auto at, int64_t to, int64_t from) JPRIM_BODY {
            at.Store(patch + to, at.Load(x + from));
          });
        }
      });
    }
    return block.From(0, columns.begin % width);
  }

  // Adds to some pixels of `dx` their share of the patches `dy @ kernel.T`. The stencil goes back,
  // and each pointer is to the group's first channel.
  void Spread(const float* dy, const float* kernel, float* dx, Range pixels) const {
    for (int64_t row = 0; row < stencil_.TapRows(); ++row) {
      const float* weights = kernel + row * last_.taps * channels_.group_in * channels_.out;
      int64_t count = 0, sources[kRows];
      Window windows[kRows];
      const auto spread = [&] {
        SpreadRow({dy, channels_.out, sources}, weights, windows, std::exchange(count, 0), dx);
      };
      stencil_.ForEachLine(
          pixels.begin, pixels.size, [&](int64_t line, int64_t begin, int64_t end) {
            const int64_t partner = stencil_.PartnerLine(line, row);
            if (partner < 0) return;
            const int64_t earliest = std::max<int64_t>(begin + last_.before - last_.Reach(), 0);
            const int64_t stop = std::min(CeilDiv(end + last_.before, last_.stride), last_.other);
            for (int64_t j = CeilDiv(earliest, last_.stride); j < stop; ++j) {
              sources[count] = partner * last_.other + j;
              windows[count] = {line * last_.own, j * last_.stride - last_.before, begin, end};
              if (++count == kRows) spread();
            }
          });
      spread();
    }
  }

 private:
  // A row of taps that starts at `start`, on the line of the input whose first pixel is `line`.
  // Only the taps that land from `begin` to `end` count.
  struct Window {
    int64_t line, start, begin, end;
  };

  // A position, like `Full`, of one float.
  struct Single {
    float Load(const float* run) const { return *run; }
    void Store(float* run, float value) const { *run = value; }
  };

  static float* Block() {
    // A block's columns are rounded out to whole taps.
    alignas(64) static thread_local float block[kRows * (kColumns + 2 * kFewChannels)];
    return block;
  }

  // Those of the taps from `low` to `high` that count.
  Range TapsInside(const Window& window, int64_t low, int64_t high) const {
    low = std::max(low, last_.TapsWithin(window.begin - window.start));
    high = std::min(high, last_.TapsWithin(window.end - window.start));
    return {low, std::max<int64_t>(high - low, 0)};
  }

  // Runs `body(at, in_patch, in_image)` over some taps, for a patch that starts with tap `low`.
  template <typename Body>
  JPRIM_INLINE void ForEachElement(const Window& window, Range taps, int64_t low, Body body) const {
    const int64_t width = channels_.group_in, step = last_.dilation * channels_.in;
    int64_t in_patch = (taps.begin - low) * width;
    int64_t in_image = (window.line + window.start) * channels_.in + taps.begin * step;
    const auto run = [&](auto at) JPRIM_BODY { body(at, in_patch, in_image); };
    if (step == width) return ForEachVector(0, taps.size * width, run);
    for (int64_t tap = 0; tap < taps.size; ++tap, in_patch += width, in_image += step) {
      width == 1 ? run(Single{}) : ForEachVector(0, width, run);
    }
  }

  void SpreadRow(RowsOf<const float> dy, const float* weights, const Window* windows, int64_t count,
                 float* dx) const {
    const int64_t width = channels_.group_in, most = kColumns / width;
    for (int64_t low = 0; low < last_.taps; low += most) {
      const int64_t high = std::min(low + most, last_.taps), columns = (high - low) * width;
      const RowsOf<float> block{Block(), columns};
      const Factor matrix{{weights + low * width * channels_.out, channels_.out}, true};
      Multiply({count, columns, channels_.group_out, Factor{dy}, matrix, block});
      for (int64_t i = 0; i < count; ++i) {
        const auto add = [dx, patch = block[i]](auto at, int64_t from, int64_t to) JPRIM_BODY {
          at.Store(dx + to, at.Load(dx + to) + at.Load(patch + from));
        };
        ForEachElement(windows[i], TapsInside(windows[i], low, high), low, add);
      }
    }
  }

  Stencil stencil_;
  Stencil::Axis last_;
  ConvChannels channels_;
};

}  // namespace jprim
