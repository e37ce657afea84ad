// Layer norm over the last axis. x is [rows, n]; scale and bias are [n].

#include <cmath>

#include "column_sums.h"
#include "rows.h"

namespace jprim {
namespace {

// Rows, measured from their mean. The mean is kept as the first element plus a small offset: the
// distances from an element are exact where the values are close together, however large they are.
template <typename Rows, typename T>
class Centered {
 public:
  JPRIM_INLINE Centered(const Rows& rows, const T* x) : x_(x), origin_(rows.Head(x)) {
    const auto distance = [&](auto at) JPRIM_BODY { return at.Load(x) - origin_; };
    offset_ = rows.Sum(distance) / static_cast<float>(rows.n);
  }

  JPRIM_INLINE auto Mean() const { return origin_ + offset_; }

  template <typename Position>
  JPRIM_INLINE Vec Load(Position at) const {
    return at.Load(x_) - origin_ - offset_;
  }

 private:
  const T* x_;
  typename Rows::Statistic origin_, offset_;
};

ffi::Future LayerNorm(ffi::ThreadPool pool, Reals x_buffer, Floats scale_buffer, Floats bias_buffer,
                      float epsilon, RealsOut y_buffer, FloatsOut mean_buffer,
                      FloatsOut variance_buffer) {
  const int64_t groups = OuterSize(x_buffer, 2);
  const int64_t rows = AxisFromEnd(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(groups * n, scale_buffer, bias_buffer));
  JPRIM_REQUIRE(HaveSize(groups * rows, *mean_buffer, *variance_buffer));
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), *y_buffer));
  const float *scales = scale_buffer.typed_data(), *biases = bias_buffer.typed_data();
  float *means = mean_buffer->typed_data(), *variances = variance_buffer->typed_data();

  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* xs, auto* ys) {
    const auto normalize = [=](const auto& row, int64_t group) {
      const auto* x = xs + row.first * n;
      const float *scale = scales + group * n, *bias = biases + group * n;
      auto* y = ys + row.first * n;
      const Centered centered(row, x);
      const auto square = [=](auto at) JPRIM_BODY {
        at.Prefetch(y);
        return centered.Load(at) * centered.Load(at);
      };
      const auto variance = row.Sum(square) / static_cast<float>(n);
      const auto inverse_std =
          1 / row.Apply([](float v) { return std::sqrt(v); }, variance + epsilon);
      row.ForEach([=](auto at) JPRIM_BODY {
        at.Prefetch(x + n);
        at.Store(y, centered.Load(at) * inverse_std * at.LoadShared(scale) + at.LoadShared(bias));
      });
      row.Save(means, centered.Mean());
      row.Save(variances, variance);
    };
    if (groups == 1) return ForEachRow(pool, rows, n, [=](const auto& row) { normalize(row, 0); });
    return ParallelRows(pool, groups * rows, n,
                        [=](int64_t row) { normalize(LongRow{row, n}, row / rows); });
  });
}

// The gradients of the statistics are [rows], or empty if the statistics were not returned.
ffi::Future LayerNormGrad(ffi::ThreadPool pool, Reals dy_buffer, Floats dmean_buffer,
                          Floats dvariance_buffer, Reals x_buffer, Floats scale_buffer,
                          float epsilon, RealsOut dx_buffer, FloatsOut dscale_buffer,
                          FloatsOut dbias_buffer) {
  const int64_t groups = OuterSize(x_buffer, 2);
  const int64_t rows = AxisFromEnd(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  const bool has_stats = Size(dmean_buffer) > 0;
  JPRIM_REQUIRE(HaveSize(groups * n, scale_buffer, *dscale_buffer, *dbias_buffer));
  JPRIM_REQUIRE(HaveSize(has_stats ? groups * rows : 0, dmean_buffer, dvariance_buffer));
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), dy_buffer, *dx_buffer));
  const float *dmeans = dmean_buffer.typed_data(), *dvariances = dvariance_buffer.typed_data();
  const float* scales = scale_buffer.typed_data();

  return WithElements(
      std::tie(dy_buffer, x_buffer, dx_buffer), [&](auto* dys, auto* xs, auto* dxs) {
        const auto add_rows = [=](int64_t group, int64_t begin, int64_t end,
                                  std::array<float*, 2> sums) {
          const float* scale = scales + group * n;
          float *dscale = sums[0], *dbias = sums[1];
          for (int64_t row = begin; row < end; ++row) {
            const auto *x = xs + row * n, *dy = dys + row * n;
            auto* dx = dxs + row * n;
            const Centered centered(LongRow{row, n}, x);
            // What all of a row's gradients have in common cancels, so it is taken out first.
            const float common = n > 0 ? ToFloat(dy[0]) * scale[0] : 0;
            const auto upstream = [=](auto at)
                                      JPRIM_BODY { return at.Load(dy) * at.Load(scale) - common; };
            const auto [squares, total, correlation] = Sums<3>(n, [=](auto at) JPRIM_BODY {
              at.Prefetch(dx);
              const Vec c = centered.Load(at), g = upstream(at);
              return std::array<Vec, 3>{c * c, g, g * c};
            });
            const float inverse_std = 1 / std::sqrt(static_cast<float>(squares / n) + epsilon);

            // dx = inverse_std * (upstream - shift - slope * normalized)
            float shift = total / n, slope = inverse_std * correlation / n;
            if (has_stats) {
              shift -= dmeans[row] / (inverse_std * n);
              slope -= 2 * dvariances[row] / (inverse_std * inverse_std * n);
            }
            ForEachVector(0, n, [=](auto at) JPRIM_BODY {
              at.Prefetch(x + n);
              at.Prefetch(dy + n);
              const Vec normalized = centered.Load(at) * inverse_std, g = at.Load(dy);
              at.Store(dx, inverse_std * (upstream(at) - shift - slope * normalized));
              at.Store(dscale, at.Load(dscale) + g * normalized);
              at.Store(dbias, at.Load(dbias) + g);
            });
          }
        };
        return SumOverRows<2>(pool, {groups, rows, n, n},
                              {dscale_buffer->typed_data(), dbias_buffer->typed_data()}, add_rows);
      });
}

JPRIM_KERNEL(layer_norm, LayerNorm,
             WithPool()
                 .Arg<Reals>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Attr<float>("epsilon")
                 .Ret<Reals>()
                 .Ret<Floats>()
                 .Ret<Floats>());
JPRIM_KERNEL(layer_norm_grad, LayerNormGrad,
             WithPool()
                 .Arg<Reals>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Arg<Reals>()
                 .Arg<Floats>()
                 .Attr<float>("epsilon")
                 .Ret<Reals>()
                 .Ret<Floats>()
                 .Ret<Floats>());

}  // namespace
}  // namespace jprim
