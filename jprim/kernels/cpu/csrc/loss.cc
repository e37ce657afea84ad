// Cross-entropy with class numbers. x is [rows, classes], and all else has one value per row.
//
// No softmax is stored: a row's peak and log total give it again. A label outside the classes
// marks a row that does not count.

#include <cmath>

#include "rows.h"

namespace jprim {
namespace loss {

using Labels = ffi::Buffer<ffi::S32>;

ffi::Future CrossEntropy(ffi::ThreadPool pool, Reals x_buffer, Labels labels_buffer,
                         float smoothing, FloatsOut loss_buffer, FloatsOut peak_buffer,
                         FloatsOut log_total_buffer) {
  const int64_t rows = OuterSize(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(rows, labels_buffer, *loss_buffer, *peak_buffer, *log_total_buffer));
  const int32_t* labels = labels_buffer.typed_data();
  float *losses = loss_buffer->typed_data(), *peaks = peak_buffer->typed_data();
  float* log_totals = log_total_buffer->typed_data();

  return WithElements(std::tie(x_buffer), [&](auto* xs) {
    return ForEachRow(pool, rows, n, [=](const auto& row) {
      const auto* x = xs + row.first * n;
      const auto peak = row.Maximum([=](auto at) JPRIM_BODY { return at.Load(x); });
      const float share = 1.0f / n;
      const auto [others, ties, mean] = row.template Sums<3>([=](auto at) JPRIM_BODY {
        at.Prefetch(x + n);
        // The peak's 1 is summed apart, or it would absorb the loss of a confident prediction.
        // Beside a peak of +inf, the total is then 1 and every finite logit is impossible.
        const Ints is_peak = at.Load(x) == peak;
        const Vec shifted = at.Load(x) - peak;
        return std::array<Vec, 3>{is_peak ? Vec{} : ExpOfNegative(shifted),
                                  is_peak ? Splat(1) : Vec{}, shifted * share};
      });
      row.Save(peaks, peak);
      row.Save(log_totals, row.Apply([](float t) { return std::log1p(t); }, others + (ties - 1)));
      row.Save(losses, mean);

      for (int64_t r = row.first; r < row.first + row.count; ++r) {
        const bool counts = 0 <= labels[r] && labels[r] < n;
        const float chosen = counts ? ToFloat(xs[r * n + labels[r]]) - peaks[r] : 0;
        // A term without weight adds nothing, even if it is infinite.
        const float wanted = (smoothing < 1 ? (1 - smoothing) * chosen : 0) +
                             (smoothing > 0 ? smoothing * losses[r] : 0);
        losses[r] = counts ? log_totals[r] - wanted : 0;
      }
    });
  });
}

// A row that does not count is filled with its weight: 0 if it is ignored, NaN for a bad label.
ffi::Future CrossEntropyGrad(ffi::ThreadPool pool, Floats weight_buffer, Reals x_buffer,
                             Labels labels_buffer, Floats peak_buffer, Floats log_total_buffer,
                             float smoothing, RealsOut dx_buffer) {
  const int64_t rows = OuterSize(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(rows, weight_buffer, labels_buffer, peak_buffer, log_total_buffer));
  JPRIM_REQUIRE(HaveSize(rows * n, *dx_buffer));
  const int32_t* labels = labels_buffer.typed_data();
  const float *weights = weight_buffer.typed_data(), *peaks = peak_buffer.typed_data();
  const float* log_totals = log_total_buffer.typed_data();

  return WithElements(std::tie(x_buffer, dx_buffer), [&](auto* xs, auto* dxs) {
    using T = ElementOf<decltype(xs)>;
    return ParallelRows(pool, rows, n + kLanes, [=](int64_t row) {
      const T* x = xs + row * n;
      T* dx = dxs + row * n;
      const int64_t label = labels[row];
      const float weight = weights[row], peak = peaks[row], log_total = log_totals[row];
      if (label < 0 || label >= n) {
        std::fill_n(dx, n, FromFloat<T>(weight));
        return;
      }
      const float spread = smoothing / n;
      ForEachVector(0, n, [=](auto at) JPRIM_BODY {
        at.Store(dx, (ExpOfNegative(at.Load(x) - peak - log_total) - spread) * weight);
      });
      // Near 1, a probability has lost the digits that its logarithm keeps.
      const float shortfall = std::expm1(ToFloat(x[label]) - peak - log_total);
      dx[label] = FromFloat<T>((shortfall + (smoothing - spread)) * weight);
    });
  });
}

JPRIM_KERNEL(cross_entropy, CrossEntropy,
             WithPool()
                 .Arg<Reals>()
                 .Arg<Labels>()
                 .Attr<float>("smoothing")
                 .Ret<Floats>()
                 .Ret<Floats>()
                 .Ret<Floats>());
JPRIM_KERNEL(cross_entropy_grad, CrossEntropyGrad,
             WithPool()
                 .Arg<Floats>()
                 .Arg<Reals>()
                 .Arg<Labels>()
                 .Arg<Floats>()
                 .Arg<Floats>()
                 .Attr<float>("smoothing")
                 .Ret<Reals>());

}  // namespace loss
}  // namespace jprim
