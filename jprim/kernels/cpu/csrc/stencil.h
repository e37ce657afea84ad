// Which pixels a convolution's taps join. Images are [batch, depth, height, width, channels], and
// kernels are [depth, height, width, in / groups, out].
#pragma once

#include <algorithm>
#include <array>

#include "handler.h"

namespace jprim {

// A stride, a dilation and the padding before the data, for each of the three axes.
using Steps = ffi::Span<const int64_t>;

// Seen from one side of a convolution, its own: the output going forward, the input going back.
class Stencil {
 public:
  struct Axis {
    int64_t own, other, taps, stride, dilation, before;
    bool forward;

    // The other side's coordinate that `tap` joins to `i`, or -1.
    int64_t Partner(int64_t i, int64_t tap) const {
      const int64_t shift = tap * dilation - before;
      int64_t j = forward ? i * stride + shift : i - shift;
      if (!forward && stride > 1) j = j % stride == 0 ? j / stride : -1;
      return j >= 0 && j < other ? j : -1;
    }

    // From the first tap to the last.
    int64_t Reach() const { return (taps - 1) * dilation; }

    // How many taps of a window land less than `distance` after its start.
    int64_t TapsWithin(int64_t distance) const {
      if (distance <= 0) return 0;
      return distance > Reach() ? taps : (distance - 1) / dilation + 1;
    }
  };

  // Whether the constructor can take these, and no index will overflow.
  static bool Fits(const Floats& x, Steps window, const Floats& y, Steps steps) {
    bool fits = steps.size() == 9 && window.size() == 3 && Size(x) > 0 && Size(y) > 0;
    for (const Floats* buffer : {&x, &y}) fits &= buffer->dimensions().size() == 5;
    for (const int64_t taps : window) fits &= taps > 0 && taps < 1ll << 31;
    for (size_t i = 0; i < steps.size(); ++i)
      fits &= steps[i] >= (i % 3 < 2) && steps[i] < 1ll << 31;
    return fits && AxisFromEnd(x, 4) == AxisFromEnd(y, 4);
  }
  static bool Fits(const Floats& x, const Floats& kernel, const Floats& y, Steps steps) {
    return kernel.dimensions().size() == 5 && Size(kernel) > 0 &&
           Fits(x, WindowOf(kernel), y, steps) && AxisFromEnd(kernel, 0) == AxisFromEnd(y, 0);
  }

  Stencil(const Floats& own, const Floats& kernel, const Floats& other, Steps steps, bool forward)
      : Stencil(own, WindowOf(kernel), other, steps, forward) {}
  Stencil(const Floats& own, Steps window, const Floats& other, Steps steps, bool forward)
      : images_(own.dimensions()[0]) {
    for (int a = 0; a < 3; ++a) {
      axes[a] = {own.dimensions()[a + 1], other.dimensions()[a + 1], window[a], steps[3 * a],
                 steps[3 * a + 1],        steps[3 * a + 2],          forward};
    }
  }

  // A line is a run of pixels along the last axis, and a row of taps likewise.
  int64_t Lines() const { return images_ * axes[0].own * axes[1].own; }
  int64_t Pixels() const { return Lines() * axes[2].own; }
  int64_t TapRows() const { return axes[0].taps * axes[1].taps; }
  int64_t Taps() const { return TapRows() * axes[2].taps; }

  // Whether the images have two axes.
  bool IsFlat() const {
    return axes[0].own * axes[0].other * axes[0].taps == 1 && axes[0].before == 0;
  }

  // The other side's line that a row of taps joins to `line`, or -1.
  int64_t PartnerLine(int64_t line, int64_t tap_row) const {
    const int64_t plane = line / axes[1].own, image = plane / axes[0].own;
    const int64_t z = axes[0].Partner(plane % axes[0].own, tap_row / axes[1].taps);
    const int64_t y = axes[1].Partner(line % axes[1].own, tap_row % axes[1].taps);
    return z < 0 || y < 0 ? -1 : (image * axes[0].other + z) * axes[1].other + y;
  }

  // Runs `body(line, begin, end)` on the part of each line that is among `count` pixels from
  // `first`.
  template <typename Body>
  void ForEachLine(int64_t first, int64_t count, Body body) const {
    const int64_t length = axes[2].own;
    for (int64_t line = first / length; line * length < first + count; ++line) {
      const int64_t begin = first - line * length;
      body(line, std::max<int64_t>(begin, 0), std::min(begin + count, length));
    }
  }

  std::array<Axis, 3> axes;

 private:
  static Steps WindowOf(const Floats& kernel) { return {kernel.dimensions().begin(), 3}; }

  int64_t images_;
};

struct ConvChannels {
  ConvChannels(const Floats& x, const Floats& kernel)
      : ConvChannels(AxisFromEnd(x, 0), AxisFromEnd(kernel, 0), AxisFromEnd(kernel, 1)) {}
  ConvChannels(int64_t in, int64_t out, int64_t group_in)
      : in(in),
        out(out),
        group_in(group_in),
        groups(std::max<int64_t>(in / group_in, 1)),
        group_out(out / groups) {}

  bool FormGroups() const { return groups * group_in == in && groups * group_out == out; }

  int64_t in, out, group_in, groups, group_out;
};

}  // namespace jprim
