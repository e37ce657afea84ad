// Layer norm over the last axis, and RMS norm, which is the same without the mean and the bias.
// x is [rows, n]; scale and bias are [n]. If `inner` is above 1, x is really [outer, n, inner].

#include <cmath>

#include "column_sums.h"
#include "rows.h"

namespace jprim {
namespace {

// A number within rounding of a row's mean, to measure distances from. Those are exact where the
// values are close together, however large they are. The first element may be an outlier, so it
// serves only to find this origin.
template <bool kCenter, typename Rows, typename Term>
JPRIM_INLINE typename Rows::Statistic OriginOf(const Rows& rows, typename Rows::Statistic first,
                                               Term term) {
  if (!kCenter || rows.n == 0) return decltype(first){};
  return first + rows.Sum([=](auto at) JPRIM_BODY { return term(at) - first; }) /
                     static_cast<float>(rows.n);
}

// RMS norm multiplies by `shrink`, a power of two, to keep its squares in range.
template <bool kCenter>
JPRIM_INLINE Vec Square(Vec x, float shrink) {
  return kCenter ? x * x : (x * shrink) * (x * shrink);
}

template <bool kCenter>
ffi::Future NormalizeRows(ffi::ThreadPool pool, Reals x_buffer, Floats scale_buffer,
                          Floats bias_buffer, float epsilon, float shrink, int64_t inner,
                          RealsOut y_buffer, FloatsOut mean_buffer, FloatsOut variance_buffer) {
  const int64_t groups = OuterSize(x_buffer, 2);
  const int64_t rows = AxisFromEnd(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(AreRows(rows, n, inner));
  JPRIM_REQUIRE(HaveSize(groups * n, scale_buffer, bias_buffer));
  JPRIM_REQUIRE(HaveSize(groups * rows, *mean_buffer, *variance_buffer));
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), *y_buffer));
  const float *scales = scale_buffer.typed_data(), *biases = bias_buffer.typed_data();
  float *means = mean_buffer->typed_data(), *variances = variance_buffer->typed_data();

  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* xs, auto* ys) {
    const auto normalize = [=](const auto& row) {
      const int64_t group = groups == 1 ? 0 : row.first / rows;
      const float *scale = scales + group * n, *bias = biases + group * n;
      const auto* x = xs + row.Start();
      auto* y = ys + row.Start();
      const auto origin =
          OriginOf<kCenter>(row, row.Head(x), [=](auto at) JPRIM_BODY { return at.Load(x); });
      const auto sums = row.template Sums<2>([=](auto at) JPRIM_BODY {
        at.Prefetch(y);
        const Vec distance = at.Load(x) - origin;
        return std::array<Vec, 2>{kCenter ? distance : Vec{}, Square<kCenter>(distance, shrink)};
      });
      const auto offset = sums[0] / static_cast<float>(n);
      const auto variance = sums[1] / static_cast<float>(n) - offset * offset;
      const auto inverse_std = shrink / row.Apply([](float v) { return std::sqrt(v); },
                                                  variance + epsilon * shrink * shrink);
      row.ForEach([=](auto at) JPRIM_BODY {
        at.Prefetch(x + n);
        const Vec centered = kCenter ? at.Load(x) - origin - offset : at.Load(x);
        const Vec scaled = centered * inverse_std * at.LoadShared(scale);
        at.Store(y, kCenter ? scaled + at.LoadShared(bias) : scaled);
      });
      row.Save(means, origin + offset);
      row.Save(variances, variance);
    };
    if (inner > 1) return ForEachStridedRow(pool, groups * rows, n, inner, normalize);
    return ForEachRow(pool, groups * rows, n, normalize, /*one_by_one=*/groups > 1);
  });
}

// The gradients of the statistics are [rows], or empty if the statistics were not returned.
template <bool kCenter>
ffi::Future NormalizeRowsGrad(ffi::ThreadPool pool, Reals dy_buffer, Floats dmean_buffer,
                              Floats dvariance_buffer, Reals x_buffer, Floats scale_buffer,
                              float epsilon, float shrink, int64_t inner, RealsOut dx_buffer,
                              FloatsOut dscale_buffer, FloatsOut dbias_buffer) {
  const int64_t groups = OuterSize(x_buffer, 2);
  const int64_t rows = AxisFromEnd(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(AreRows(rows, n, inner));
  const bool has_stats = Size(dmean_buffer) > 0;
  JPRIM_REQUIRE(HaveSize(groups * n, scale_buffer, *dscale_buffer, *dbias_buffer));
  JPRIM_REQUIRE(HaveSize(has_stats ? groups * rows : 0, dmean_buffer, dvariance_buffer));
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), dy_buffer, *dx_buffer));
  const float *dmeans = dmean_buffer.typed_data(), *dvariances = dvariance_buffer.typed_data();
  const float* scales = scale_buffer.typed_data();

  const auto buffers = std::tie(dy_buffer, x_buffer, dx_buffer);
  return WithElements(buffers, [&](auto* dys, auto* xs, auto* dxs) {
    const auto differentiate = [=](const auto row, const float* scale, float* dscale,
                                   float* dbias) {
      const auto *x = xs + row.Start(), *dy = dys + row.Start();
      auto* dx = dxs + row.Start();
      const float count = n;
      const auto scaled = [=](auto at) JPRIM_BODY { return at.Load(dy) * at.LoadShared(scale); };
      const auto origin =
          OriginOf<kCenter>(row, row.Head(x), [=](auto at) JPRIM_BODY { return at.Load(x); });
      // What all of a row's gradients have in common cancels, so it is taken out first.
      const auto common = OriginOf<kCenter>(row, row.Head(dy) * (n > 0 ? scale[0] : 0), scaled);
      const auto upstream = [=](auto at) JPRIM_BODY { return scaled(at) - common; };
      const auto [distances, squares, total, products] =
          row.template Sums<4>([=](auto at) JPRIM_BODY {
            at.Prefetch(dx);
            const Vec d = at.Load(x) - origin, g = upstream(at);
            return std::array<Vec, 4>{kCenter ? d : Vec{}, Square<kCenter>(d, shrink),
                                      kCenter ? g : Vec{}, g * d};
          });
      const auto offset = distances / count, variance = squares / count - offset * offset;
      const auto inverse_std = shrink / row.Apply([](float v) { return std::sqrt(v); },
                                                  variance + epsilon * shrink * shrink);

      // dx = inverse_std * (upstream - shift - slope * normalized)
      auto shift = total / count, slope = inverse_std * (products - offset * total) / count;
      if (has_stats) {
        shift -= row.Read(dmeans) / (inverse_std * count);
        slope -= 2 * row.Read(dvariances) / (inverse_std * inverse_std * count);
      }
      row.ForEach([=](auto at) JPRIM_BODY {
        at.Prefetch(x + n);
        at.Prefetch(dy + n);
        const Vec normalized = (at.Load(x) - origin - offset) * inverse_std, g = at.Load(dy);
        at.Store(dx, inverse_std * (upstream(at) - shift - slope * normalized));
        at.AddShared(dscale, g * normalized);
        if (kCenter) at.AddShared(dbias, g);
      });
    };
    const auto add_rows = [=](int64_t group, int64_t begin, int64_t end,
                              std::array<float*, 2> sums) {
      for (int64_t i = begin; i < end; ++i) {
        if (inner > 1) {
          differentiate(StridedRows(i, n, inner), scales + group * n, sums[0], sums[1]);
        } else {
          differentiate(LongRow{i, n}, scales + group * n, sums[0], sums[1]);
        }
      }
    };
    const RowGroups shape = inner > 1
                                ? RowGroups{groups, StridedRows::Blocks(rows, inner), n, kLanes * n}
                                : RowGroups{groups, rows, n, n};
    return SumOverRows<2>(pool, shape, {dscale_buffer->typed_data(), dbias_buffer->typed_data()},
                          add_rows);
  });
}

#define JPRIM_ROW_NORM(name, center)                   \
  JPRIM_KERNEL(name, NormalizeRows<center>,            \
               WithPool()                              \
                   .Arg<Reals>()                       \
                   .Arg<Floats>()                      \
                   .Arg<Floats>()                      \
                   .Attr<float>("epsilon")             \
                   .Attr<float>("shrink")              \
                   .Attr<int64_t>("inner")             \
                   .Ret<Reals>()                       \
                   .Ret<Floats>()                      \
                   .Ret<Floats>());                    \
  JPRIM_KERNEL(name##_grad, NormalizeRowsGrad<center>, \
               WithPool()                              \
                   .Arg<Reals>()                       \
                   .Arg<Floats>()                      \
                   .Arg<Floats>()                      \
                   .Arg<Reals>()                       \
                   .Arg<Floats>()                      \
                   .Attr<float>("epsilon")             \
                   .Attr<float>("shrink")              \
                   .Attr<int64_t>("inner")             \
                   .Ret<Reals>()                       \
                   .Ret<Floats>()                      \
                   .Ret<Floats>())

JPRIM_ROW_NORM(layer_norm, true);
JPRIM_ROW_NORM(rms_norm, false);

}  // namespace
}  // namespace jprim
