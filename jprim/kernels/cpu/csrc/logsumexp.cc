// log(sum(exp(x))) of each row of x, which is [rows, n].

#include <cmath>

#include "rows.h"

namespace jprim {
namespace {

// A row's peak, and the sum of its exponentials from there. Without a finite peak the sum is that
// of a 1 for each element that is at the peak, unless there is a NaN.
template <typename Rows, typename T>
JPRIM_INLINE auto PeakAndTotal(const Rows& row, const T* x) {
  const auto peak = row.Maximum([=](auto at) JPRIM_BODY { return at.Load(x); });
  const auto total = row.Sum([=](auto at) JPRIM_BODY {
    const Vec value = at.Load(x);
    return value == peak ? Splat(1) : ExpOfNegative(value - peak);
  });
  return std::pair(peak, total);
}

ffi::Future LogSumExp(ffi::ThreadPool pool, Reals x_buffer, FloatsOut y_buffer) {
  const int64_t rows = OuterSize(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(rows, *y_buffer));
  float* y = y_buffer->typed_data();
  return WithElements(std::tie(x_buffer), [&](auto* x) {
    return ForEachRow(pool, rows, n, [=](const auto& row) {
      const auto [peak, total] = PeakAndTotal(row, x + row.Start());
      row.Save(y, peak + row.Apply([](float t) { return std::log(t); }, total));
    });
  });
}

ffi::Future LogSumExpGrad(ffi::ThreadPool pool, Floats dy_buffer, Reals x_buffer,
                          RealsOut dx_buffer) {
  const int64_t rows = OuterSize(x_buffer, 1), n = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(rows, dy_buffer) && HaveSize(rows * n, *dx_buffer));
  const float* dy = dy_buffer.typed_data();
  return WithElements(std::tie(x_buffer, dx_buffer), [&](auto* xs, auto* dxs) {
    return ForEachRow(pool, rows, n, [=](const auto& row) {
      const auto* x = xs + row.Start();
      auto* dx = dxs + row.Start();
      const auto sums = PeakAndTotal(row, x);
      const auto peak = sums.first, weight = row.Read(dy) / sums.second;
      row.ForEach([=](auto at)
                      JPRIM_BODY { at.Store(dx, ExpOfNegative(at.Load(x) - peak) * weight); });
    });
  });
}

JPRIM_KERNEL(logsumexp, LogSumExp, WithPool().Arg<Reals>().Ret<Floats>());
JPRIM_KERNEL(logsumexp_grad, LogSumExpGrad, WithPool().Arg<Floats>().Arg<Reals>().Ret<Reals>());

}  // namespace
}  // namespace jprim
