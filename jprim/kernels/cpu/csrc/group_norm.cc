// Group norm. x is [examples, before, channels, after]; scale and bias are [channels].
//
// A task takes whole groups of one example, so its second pass finds them in the cache.

#include <cmath>
#include <numeric>
#include <vector>

#include "loops.h"
#include "parallel.h"

namespace jprim {
namespace group_norm {

// Both layouts hand a body two positions: one in x, and one in an array of a value per channel.
// With the channels last, a vector runs across them. Otherwise it lies within one.
struct OneChannel {
  int64_t index;

  JPRIM_INLINE Vec Load(const float* values) const { return Splat(values[index]); }
};

// Whole groups of one example.
struct Slab {
  int64_t before, channels, after;
  int64_t stride;  // From one index along `before` to the next.
  int64_t width;   // The channels of a group.

  double GroupSize() const { return std::max<int64_t>(before * width * after, 1); }

  template <typename Body>
  JPRIM_INLINE void ForEach(Body body) const {
    for (int64_t row = 0; row < before; ++row) {
      const int64_t start = row * stride;
      if (after == 1) {
        ForEachVector(0, channels, [=](auto at) JPRIM_BODY { body(at.Moved(start), at); });
        continue;
      }
      for (int64_t c = 0; c < channels; ++c) {
        ForEachVector(start + c * after, start + (c + 1) * after,
                      [=](auto at) JPRIM_BODY { body(at, OneChannel{c}); });
      }
    }
  }

  // For each channel, the sums of the N vectors that `terms` gives.
  template <size_t N, typename Terms>
  JPRIM_INLINE std::array<std::vector<double>, N> SumChannels(Terms terms) const {
    std::array<std::vector<double>, N> totals;
    for (auto& total : totals) total.resize(channels + kLanes);
    if (after != 1) {
      for (int64_t row = 0; row < before; ++row) {
        for (int64_t c = 0; c < channels; ++c) {
          const int64_t start = row * stride + c * after;
          const auto sums = Sums<N>(
              after, [=](auto at) JPRIM_BODY { return terms(at.Moved(start), OneChannel{c}); });
          for (size_t k = 0; k < N; ++k) totals[k][c] += sums[k];
        }
      }
      return totals;
    }
    for (int64_t first = 0; first < before; first += kRowsAtOnce) {
      const int64_t last = std::min(first + kRowsAtOnce, before);
      ForEachVector(0, channels, [&](auto at) JPRIM_BODY {
        std::array<Vec, N> sums{};
        for (int64_t row = first; row < last; ++row) {
          const std::array<Vec, N> values = terms(at.Moved(row * stride), at);
          for (size_t k = 0; k < N; ++k) sums[k] += values[k];
        }
        for (size_t k = 0; k < N; ++k) AddInDouble(&totals[k][at.offset], sums[k]);
      });
    }
    return totals;
  }

  // How far ahead a pass of `SumChannels` should prefetch.
  int64_t Ahead() const { return after == 1 ? kRowsAtOnce * stride : 512; }

  // More rows than the cache has ways would evict each other where the stride is a power of two.
  static constexpr int64_t kRowsAtOnce = 8;
};

// Runs `body(slab, start in x, first channel, example)`.
template <typename Body>
ffi::Future ForEachSlab(ffi::ThreadPool& pool, const Reals& x, int64_t groups, Body body) {
  const int64_t examples = OuterSize(x, 3), before = AxisFromEnd(x, 2);
  const int64_t channels = AxisFromEnd(x, 1), after = AxisFromEnd(x, 0), width = channels / groups;
  // Cutting across rows slows their streaming, so that is done only to give threads work.
  constexpr int64_t kEnoughTasks = 8, kMinRun = 32;
  const int64_t cuts =
      std::min({groups, channels * after / kMinRun,
                before == 1 ? groups : CeilDiv(kEnoughTasks, examples + !examples)});
  const int64_t step = CeilDiv(groups, std::max<int64_t>(cuts, 1)) * width;
  const int64_t slabs = step > 0 ? CeilDiv(channels, step) : 0;
  return ParallelPieces(
      pool, examples, slabs, (before * after + kLanes) * step,
      [=](int64_t example, int64_t begin, int64_t end) {
        const int64_t first = begin * step, count = std::min(end * step, channels) - first;
        const Slab slab{before, count, after, channels * after, width};
        body(slab, example * before * slab.stride + first * after, first, example);
      });
}

// For each channel, its group's statistics. The mean is `origin + offset`: distances from an origin
// among the values are exact where those are close together, however large they are.
struct Moments {
  template <typename T>
  Moments(const Slab& slab, const T* x)
      : origin(slab.channels), offset(origin), inverse_std(origin) {
    if (slab.before * slab.after == 0) return;
    for (int64_t group = 0; group < slab.channels; group += slab.width) {
      std::fill_n(&origin[group], slab.width, ToFloat(x[group * slab.after]));
    }
  }

  // Sums the distances, their squares, and whatever else `terms(at, distance)` gives after those.
  template <size_t N, typename T, typename Terms>
  JPRIM_INLINE auto Measure(const Slab& slab, const T* x, float epsilon, Terms terms) {
    for (bool is_last = false;; is_last = true) {
      const auto sums = slab.SumChannels<N>(
          [=, origins = origin.data(), ahead = slab.Ahead()](auto at, auto channel) JPRIM_BODY {
            at.Prefetch(x + ahead);
            return terms(at, at.Load(x) - channel.Load(origins));
          });
      if (Settle(slab, sums[0].data(), sums[1].data(), epsilon) || is_last) return sums;
      for (int64_t c = 0; c < slab.channels; ++c) origin[c] += offset[c];
    }
  }

  // False if an origin was so far from its mean that the variance has cancelled.
  bool Settle(const Slab& slab, const double* distances, const double* squares, float epsilon) {
    bool is_accurate = true;
    for (int64_t begin = 0, end = slab.width; begin < slab.channels;
         begin = end, end += slab.width) {
      const double mean =
          std::accumulate(distances + begin, distances + end, 0.0) / slab.GroupSize();
      const double square = std::accumulate(squares + begin, squares + end, 0.0) / slab.GroupSize();
      is_accurate &= std::isfinite(square) && mean * mean <= 0.93 * square;
      std::fill_n(&offset[begin], slab.width, mean);
      std::fill_n(&inverse_std[begin], slab.width,
                  1 / std::sqrt(std::max(square - mean * mean, 0.0) + epsilon));
    }
    return is_accurate;
  }

  std::vector<float> origin, offset, inverse_std;
};

ffi::Future GroupNorm(ffi::ThreadPool pool, Reals x_buffer, Floats scale_buffer, Floats bias_buffer,
                      int64_t groups, float epsilon, RealsOut y_buffer) {
  const int64_t batch = AxisFromEnd(x_buffer, 3), channels = AxisFromEnd(x_buffer, 1);
  JPRIM_REQUIRE(groups > 0 && channels % groups == 0 && HaveSize(Size(x_buffer), *y_buffer));
  JPRIM_REQUIRE(HaveSize(OuterSize(x_buffer, 4) * channels, scale_buffer, bias_buffer));
  const float *scales = scale_buffer.typed_data(), *biases = bias_buffer.typed_data();

  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* xs, auto* ys) {
    return ForEachSlab(
        pool, x_buffer, groups, [=](Slab slab, int64_t start, int64_t first, int64_t example) {
          const auto* x = xs + start;
          auto* y = ys + start;
          Moments moments(slab, x);
          moments.Measure<2>(slab, x, epsilon,
                             [](auto, Vec d) JPRIM_BODY { return std::array<Vec, 2>{d, d * d}; });

          // y = (x - origin) * gain + shift
          const float* origin = moments.origin.data();
          float *gain = moments.inverse_std.data(), *shift = moments.offset.data();
          for (int64_t c = 0, p = example / batch * channels + first; c < slab.channels; ++c, ++p) {
            gain[c] *= scales[p];
            shift[c] = biases[p] - shift[c] * gain[c];
          }
          slab.ForEach([=](auto at, auto c) JPRIM_BODY {
            at.Store(y, (at.Load(x) - c.Load(origin)) * c.Load(gain) + c.Load(shift));
          });
        });
  });
}

// The gradients of scale and bias are [examples, channels], and are left for the caller to sum.
ffi::Future GroupNormGrad(ffi::ThreadPool pool, Reals dy_buffer, Reals x_buffer,
                          Floats scale_buffer, int64_t groups, float epsilon, RealsOut dx_buffer,
                          FloatsOut dscale_buffer, FloatsOut dbias_buffer) {
  const int64_t batch = AxisFromEnd(x_buffer, 3), channels = AxisFromEnd(x_buffer, 1);
  JPRIM_REQUIRE(groups > 0 && channels % groups == 0 &&
                HaveSize(Size(x_buffer), dy_buffer, *dx_buffer));
  JPRIM_REQUIRE(HaveSize(OuterSize(x_buffer, 4) * channels, scale_buffer));
  JPRIM_REQUIRE(HaveSize(OuterSize(x_buffer, 3) * channels, *dscale_buffer, *dbias_buffer));
  const float* scales = scale_buffer.typed_data();
  float *dscales = dscale_buffer->typed_data(), *dbiases = dbias_buffer->typed_data();

  return WithElements(std::tie(dy_buffer, x_buffer, dx_buffer), [&](auto* dys, auto* xs,
                                                                    auto* dxs) {
    return ForEachSlab(
        pool, x_buffer, groups, [=](Slab slab, int64_t start, int64_t first, int64_t example) {
          const auto *x = xs + start, *dy = dys + start;
          auto* dx = dxs + start;
          Moments moments(slab, x);
          const auto sums = moments.Measure<4>(
              slab, x, epsilon, [=, ahead = slab.Ahead()](auto at, Vec d) JPRIM_BODY {
                at.Prefetch(dy + ahead);
                const Vec g = at.Load(dy);
                return std::array<Vec, 4>{d, d * d, g, g * d};
              });

          // dx = inverse_std * ((dy - common) * scale - shift - (x - origin) * tilt). What all of a
          // channel's gradients have in common mostly cancels, so it is taken out before rounding.
          const float* scale = scales + example / batch * channels + first;
          const float *origin = moments.origin.data(), *inverse_std = moments.inverse_std.data();
          float *dscale = dscales + example * channels + first,
                *dbias = dbiases + example * channels + first;
          std::vector<float> commons(slab.channels), shifts(slab.channels), tilts(slab.channels);
          for (int64_t group = 0; group < slab.channels; group += slab.width) {
            double total = 0, correlation = 0;
            for (int64_t c = group; c < group + slab.width; ++c) {
              dbias[c] = sums[2][c];
              dscale[c] = inverse_std[c] * (sums[3][c] - moments.offset[c] * sums[2][c]);
              total += scale[c] * sums[2][c];
              correlation += scale[c] * dscale[c];
            }
            const double tilt = inverse_std[group] * correlation / slab.GroupSize();
            std::fill_n(&tilts[group], slab.width, tilt);
            const double shift = total / slab.GroupSize() - moments.offset[group] * tilt;
            for (int64_t c = group; c < group + slab.width; ++c) {
              commons[c] = std::isfinite(dbias[c]) ? sums[2][c] * slab.width / slab.GroupSize() : 0;
              shifts[c] = shift - static_cast<double>(commons[c]) * scale[c];
            }
          }
          slab.ForEach([=, common = commons.data(), shift = shifts.data(), tilt = tilts.data()](
                           auto at, auto c) JPRIM_BODY {
            const Vec upstream = (at.Load(dy) - c.Load(common)) * c.Load(scale) - c.Load(shift);
            at.Store(dx, c.Load(inverse_std) *
                             (upstream - (at.Load(x) - c.Load(origin)) * c.Load(tilt)));
          });
        });
  });
}

JPRIM_KERNEL(group_norm, GroupNorm,
             WithPool()
                 .Arg<Reals>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Attr<int64_t>("groups")
                 .Attr<float>("epsilon")
                 .Ret<Reals>());
JPRIM_KERNEL(group_norm_grad, GroupNormGrad,
             WithPool()
                 .Arg<Reals>()
                 .Arg<Reals>()
                 .Arg<Floats>()
                 .Attr<int64_t>("groups")
                 .Attr<float>("epsilon")
                 .Ret<Reals>()
                 .Ret<Floats>()
                 .Ret<Floats>());

}  // namespace group_norm
}  // namespace jprim
