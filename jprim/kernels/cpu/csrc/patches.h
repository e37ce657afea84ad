// A convolution's rows: the patches that its windows see, a block at a time, which stays in the
// cache.
#pragma once

#include "product.h"
#include "stencil.h"

namespace jprim {

// A patch is what one window sees of one group: [taps, group_in], like a column of the kernel.
class Patches {
 public:
  // With fewer channels in a group, one tap's product is too shallow, or going back too narrow.
  static constexpr int64_t kFewChannels = 16;
  // The size of a block.
  static constexpr int64_t kRows = 144, kColumns = 256;

  Patches(const Stencil& stencil, const ConvChannels& channels)
      : stencil_(stencil), last_(stencil.axes[2]), channels_(channels) {}

  int64_t Length() const { return stencil_.Taps() * channels_.group_in; }

  // A block of the patches of `x`, which starts at the group's first channel. The padding is zeros.
  // It lasts until this thread asks for the next.
  RowsOf<const float> Gather(const float* x, Range pixels, Range columns) const {
    const RowsOf<float> block{Block(), kStride};
    const int64_t in = channels_.in, line_length = last_.other * in, step = last_.stride * in;
    // Without gaps between them, a row of taps sees one run of x.
    const int64_t run_taps = last_.dilation == 1 && channels_.groups == 1 ? last_.taps : 1;
    const int64_t run = run_taps * channels_.group_in, end = columns.begin + columns.size;
    for (int64_t index = columns.begin / run; index * run < end; ++index) {
      const int64_t first = std::max(columns.begin, index * run), tap = index * run_taps;
      const int64_t size = std::min(end, (index + 1) * run) - first;
      const int64_t shift =
          (tap % last_.taps * last_.dilation - last_.before) * in + first - index * run;
      stencil_.ForEachLine(pixels.begin, pixels.size, [=](int64_t line, int64_t i, int64_t stop) {
        const int64_t partner = stencil_.PartnerLine(line, tap / last_.taps);
        const int64_t length = partner < 0 ? 0 : line_length;
        float* patch = block[line * last_.own + i - pixels.begin] + first - columns.begin;
        for (int64_t start = i * step + shift; i < stop; ++i, start += step, patch += kStride) {
          if (start >= 0 && start + RoundUp(size, kLanes) <= length) {
            for (Full at{0}; at.offset < size; at.offset += kLanes)
              at.Store(patch, at.Load(x + partner * line_length + start));
            continue;
          }
          const int64_t low = std::clamp<int64_t>(-start, 0, size);
          const int64_t high = std::clamp(length - start, low, size);
          if (high - low < size) std::fill_n(patch, size, 0.0f);
          ForEachVector(low, high, [=, offset = partner * line_length + start](auto at) JPRIM_BODY {
            Full{at.offset}.Store(patch, at.Moved(offset).Load(x));
          });
        }
      });
    }
    return block;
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
  // Rows do not start a power of two apart, and a copy may run a vector past its end.
  static constexpr int64_t kStride = kColumns + 16;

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
    alignas(64) static thread_local float block[kRows * kStride];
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
