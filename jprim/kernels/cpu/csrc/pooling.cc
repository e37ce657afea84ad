// Max and average pooling. x is [depth, height, width, channels], and so is y.
//
// Each pixel of a result is gathered from a list of pixels, in the gradients too. So no two tasks
// write to one place, and a sum is rounded once.

#include <vector>

#include "loops.h"
#include "parallel.h"

namespace jprim {
namespace pooling {

using Sizes = ffi::Span<const int64_t>;
// For each element of y, where in its window the maximum is.
using Taps = ffi::Buffer<ffi::U16>;
using TapsOut = ffi::ResultBuffer<ffi::U16>;

constexpr int kRank = 3;
constexpr int64_t kMaxTaps = 1 << 16, kPadding = -1;

// Joins a pixel of x to a window that holds it, at place `tap`. `pixel` is the one to be read.
struct Link {
  int64_t pixel, tap;
};
using Links = std::vector<Link>;

struct Slide {
  int64_t size, positions, span, stride, before;

  // How far the links of coordinate `i` are from those of `i - 1`, or 0 if they differ otherwise.
  int64_t Shift(int64_t i, bool is_backward) const {
    if (is_backward) return stride == 1 && i + before >= span && i + before < positions;
    return (i - 1) * stride >= before && i * stride - before + span <= size ? stride : 0;
  }

  // Takes each of the `outer` axes' links along this axis too, for coordinate `i` of the result.
  void Extend(const Links& outer, int64_t i, bool is_backward, Links& links) const {
    links.clear();
    if (is_backward) {
      const int64_t last = std::min((i + before) / stride, positions - 1);
      for (const Link& link : outer) {
        for (int64_t w = last, tap; w >= 0 && (tap = i + before - w * stride) < span; --w) {
          links.push_back({link.pixel * positions + w, link.tap * span + tap});
        }
      }
      return;
    }
    for (const Link& link : outer) {
      for (int64_t tap = 0, j = i * stride - before; tap < span; ++tap, ++j) {
        const bool is_inside = link.pixel != kPadding && 0 <= j && j < size;
        links.push_back({is_inside ? link.pixel * size + j : kPadding, link.tap * span + tap});
      }
    }
  }
};

struct Geometry {
  // `options` has the span, the stride and the padding in front, for each axis in turn.
  Geometry(const Reals& x, const Reals& y, Sizes options)
      : images(OuterSize(x, kRank + 1)), channels(AxisFromEnd(x, 0)) {
    is_valid = options.size() == 3 * kRank && OuterSize(y, kRank + 1) == images &&
               AxisFromEnd(y, 0) == channels;
    for (int axis = 0; is_valid && axis < kRank; ++axis) {
      const Slide& slide =
          slides[axis] = {AxisFromEnd(x, kRank - axis), AxisFromEnd(y, kRank - axis),
                          options[3 * axis], options[3 * axis + 1], options[3 * axis + 2]};
      is_valid = 0 <= slide.before && slide.before < slide.span && slide.span <= kMaxTaps / taps &&
                 0 < slide.stride && slide.stride <= INT32_MAX;
      if (is_valid) taps *= slide.span, windows *= slide.positions;
    }
  }

  // Runs `body(image, pixel, links)` on each pixel of y, or of x if `is_backward`. `pixel` counts
  // through all images, and a link's within one.
  template <typename Body>
  ffi::Future ForEachPixel(ffi::ThreadPool& pool, bool is_backward, Body body) const {
    const auto extent = [&](int axis) {
      return is_backward ? slides[axis].size : slides[axis].positions;
    };
    const int64_t depth = extent(0), height = extent(1), width = extent(2);
    const int64_t pixels = channels > 0 ? images * depth * height * width : 0;
    const int64_t cost = (channels + kLanes) * (is_backward ? 2 : taps);
    return ParallelRanges(pool, pixels, cost, [=, slides = slides](int64_t pixel, int64_t end) {
      const Links whole{{0, 0}};
      Links planes, lines, links;
      for (int64_t row = pixel / width; pixel < end; ++row) {
        const int64_t image = row / height / depth;
        slides[0].Extend(whole, row / height % depth, is_backward, planes);
        slides[1].Extend(planes, row % height, is_backward, lines);
        for (const int64_t first = pixel; pixel < std::min(end, (row + 1) * width); ++pixel) {
          const int64_t i = pixel - row * width;
          if (const int64_t shift = pixel > first ? slides[2].Shift(i, is_backward) : 0) {
            for (Link& link : links) link.pixel += link.pixel == kPadding ? 0 : shift;
          } else {
            slides[2].Extend(lines, i, is_backward, links);
          }
          body(image, pixel, links);
        }
      }
    });
  }

  int64_t ImageSize() const { return slides[0].size * slides[1].size * slides[2].size * channels; }

  std::array<Slide, kRank> slides{};
  int64_t images, channels, taps = 1, windows = 1;
  bool is_valid;
};

ffi::Future MaxPool(ffi::ThreadPool pool, Reals x_buffer, Sizes options, RealsOut y_buffer,
                    TapsOut taps_buffer) {
  const Geometry shape(x_buffer, *y_buffer, options);
  JPRIM_REQUIRE(shape.is_valid && HaveSize(Size(*y_buffer), *taps_buffer));
  const int64_t n = shape.channels, image_size = shape.ImageSize();
  uint16_t* taps = taps_buffer->typed_data();

  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* xs, auto* y) {
    return shape.ForEachPixel(pool, false, [=](int64_t image, int64_t pixel, const Links& links) {
      const auto* x = xs + image * image_size;
      const auto is_inside = [](Link link) { return link.pixel != kPadding; };
      const uint32_t first_tap =
          std::find_if(links.begin(), links.end(), is_inside) - links.begin();
      ForEachVector(0, n, [=, &links](auto at) JPRIM_BODY {
        // The first NaN wins, or else the first maximum.
        Vec best = Splat(-kInfinity);
        Bits chosen = Bits{} + first_tap;
        for (const Link& link : links) {
          if (link.pixel == kPadding) continue;
          const Vec value = at.Load(x + link.pixel * n);
          const Ints is_better = ~(best >= value) & (best == best);
          chosen = is_better ? Bits{} + static_cast<uint32_t>(link.tap) : chosen;
          best = is_better ? value : best;
        }
        at.Store(y + pixel * n, best);
        at.Store(taps + pixel * n, Shortened(chosen));
      });
    });
  });
}

ffi::Future MaxPoolGrad(ffi::ThreadPool pool, Reals dy_buffer, Taps taps_buffer, Sizes options,
                        RealsOut dx_buffer) {
  const Geometry shape(*dx_buffer, dy_buffer, options);
  JPRIM_REQUIRE(shape.is_valid && HaveSize(Size(dy_buffer), taps_buffer));
  const int64_t n = shape.channels, windows = shape.windows;
  const uint16_t* taps = taps_buffer.typed_data();

  return WithElements(std::tie(dy_buffer, dx_buffer), [&](auto* dy, auto* dx) {
    return shape.ForEachPixel(pool, true, [=](int64_t image, int64_t pixel, const Links& links) {
      ForEachVector(0, n, [=, &links](auto at) JPRIM_BODY {
        Vec total{};
        for (const Link& link : links) {
          const int64_t window = (image * windows + link.pixel) * n;
          const Ints is_chosen =
              Extended(at.Load(taps + window)) == static_cast<uint32_t>(link.tap);
          total += is_chosen ? at.Load(dy + window) : Vec{};
        }
        at.Store(dx + pixel * n, total);
      });
    });
  });
}

// From x to y, or from y's gradient to x's. `shares` has 1 / count for each window of an image.
template <bool kBackward>
ffi::Future AvgPool(ffi::ThreadPool pool, Reals source_buffer, Floats shares_buffer, Sizes options,
                    RealsOut result_buffer) {
  const Geometry shape = kBackward ? Geometry(*result_buffer, source_buffer, options)
                                   : Geometry(source_buffer, *result_buffer, options);
  JPRIM_REQUIRE(shape.is_valid && (shape.images == 0 || Size(shares_buffer) >= shape.windows));
  const int64_t n = shape.channels, windows = shape.windows;
  const int64_t image_size = kBackward ? windows * n : shape.ImageSize();
  const float* shares = shares_buffer.typed_data();

  return WithElements(std::tie(source_buffer, result_buffer), [&](auto* sources, auto* result) {
    return shape.ForEachPixel(
        pool, kBackward, [=](int64_t image, int64_t pixel, const Links& links) {
          const auto* source = sources + image * image_size;
          const float share = kBackward ? 1 : shares[pixel - image * windows];
          const auto average = [=, &links](auto at, auto vectors) JPRIM_BODY {
            Vec totals[vectors] = {};
            for (const Link& link : links) {
              if (!kBackward && link.pixel == kPadding) continue;
              const float weight = kBackward ? shares[link.pixel] : 1;
              for (int v = 0; v < vectors; ++v)
                totals[v] += at.Moved(v * kLanes).Load(source + link.pixel * n) * weight;
            }
            for (int v = 0; v < vectors; ++v)
              at.Moved(v * kLanes).Store(result + pixel * n, totals[v] * share);
          };
          // A few vectors share the cost of going through the links.
          constexpr std::integral_constant<int, 4> kAtOnce;
          Full at{0};
          for (; at.offset + kAtOnce * kLanes <= n; at.offset += kAtOnce * kLanes)
            average(at, kAtOnce);
          ForEachVector(at.offset, n,
                        [&](auto at) JPRIM_BODY { average(at, std::integral_constant<int, 1>()); });
        });
  });
}

JPRIM_KERNEL(max_pool, MaxPool,
             WithPool().Arg<Reals>().Attr<Sizes>("slides").Ret<Reals>().Ret<Taps>());
JPRIM_KERNEL(max_pool_grad, MaxPoolGrad,
             WithPool().Arg<Reals>().Arg<Taps>().Attr<Sizes>("slides").Ret<Reals>());
JPRIM_KERNEL(avg_pool, AvgPool<false>,
             WithPool().Arg<Reals>().Arg<Floats>().Attr<Sizes>("slides").Ret<Reals>());
JPRIM_KERNEL(avg_pool_grad, AvgPool<true>,
             WithPool().Arg<Reals>().Arg<Floats>().Attr<Sizes>("slides").Ret<Reals>());

}  // namespace pooling
}  // namespace jprim
