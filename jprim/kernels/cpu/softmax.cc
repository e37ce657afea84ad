// Softmax and log-softmax over the last axis.
//
// The mask has x's rank and last axis, and is broadcast along its other axes of size 1. An empty
// one means that there is none.

#include <cmath>
#include <vector>

#include "rows.h"

namespace jprim {
namespace {

using Predicates = ffi::Buffer<ffi::PRED>;

struct NoMask {
  template <typename Position>
  JPRIM_INLINE Vec Or(Position, Vec value, float) const {
    return value;
  }
};

struct RowMask {
  const uint8_t* keep;

  // `value`, or `fill` where masked out.
  template <typename Position>
  JPRIM_INLINE Vec Or(Position at, Vec value, float fill) const {
    return IsNonzero(at.Load(keep)) ? value : Splat(fill);
  }
};

// Runs `body(row, mask)` on each row of x.
template <typename Body>
ffi::Future ForEachMaskedRow(ffi::ThreadPool& pool, const Floats& x, const Predicates& mask,
                             Body body) {
  const int64_t rows = OuterSize(x, 1), n = AxisFromEnd(x, 0);
  if (Size(mask) == 0) {
    return ForEachRow(pool, rows, n, [=](const auto& row) { body(row, NoMask{}); });
  }

  const size_t rank = x.dimensions().size();
  JPRIM_REQUIRE(mask.dimensions().size() == rank && AxisFromEnd(mask, 0) == n);
  struct Axis {
    int64_t size, mask_stride;
  };
  std::vector<Axis> axes;
  for (int64_t back = 1, stride = n; back < static_cast<int64_t>(rank); ++back) {
    const int64_t size = AxisFromEnd(x, back), mask_size = AxisFromEnd(mask, back);
    JPRIM_REQUIRE(mask_size == size || mask_size == 1);
    axes.push_back({size, mask_size == 1 ? 0 : stride});
    stride *= mask_size;
  }
  const auto* first = static_cast<const uint8_t*>(mask.untyped_data());
  return ParallelRows(pool, rows, n, [=](int64_t row) {
    const uint8_t* keep = first;
    int64_t rest = row;
    for (const Axis& axis : axes) {
      keep += rest % axis.size * axis.mask_stride;
      rest /= axis.size;
    }
    body(LongRow{row, n}, RowMask{keep});
  });
}

template <bool kLog>
ffi::Future Softmax(ffi::ThreadPool pool, Floats x_buffer, Predicates mask_buffer,
                    FloatsOut y_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), *y_buffer));
  const float* xs = x_buffer.typed_data();
  float* ys = y_buffer->typed_data();

  return ForEachMaskedRow(pool, x_buffer, mask_buffer, [=](const auto& row, auto mask) {
    const int64_t n = row.n, offset = row.first * n;
    const float* x = xs + offset;
    float* y = ys + offset;
    const auto logit = [=](auto at) JPRIM_BODY { return mask.Or(at, at.Load(x), -kInfinity); };
    const auto peak = row.Maximum(logit);
    const auto total = row.Sum([=](auto at) JPRIM_BODY {
      // This pass is all arithmetic, so memory has time for what the next ones need.
      at.Prefetch(x + n);
      at.Prefetch(kLog ? y : y + n);
      const Vec shifted = logit(at) - peak, weight = ExpOfNegative(shifted);
      if (!kLog) at.Store(y, weight);
      // In a logarithm, the peak's 1 would absorb the loss of a confident prediction.
      return kLog ? (shifted == 0 ? Vec{} : weight) : weight;
    });
    if (kLog) {
      const auto peaks =
          row.Sum([=](auto at) JPRIM_BODY { return logit(at) == peak ? Splat(1) : Vec{}; });
      const auto log_total = row.Apply([](float t) { return std::log1p(t); }, total + (peaks - 1));
      row.ForEach([=](auto at) JPRIM_BODY {
        at.Store(y, mask.Or(at, at.Load(x) - peak - log_total, -kInfinity));
      });
    } else {
      const auto share = 1 / total;
      row.ForEach([=](auto at) JPRIM_BODY { at.Store(y, mask.Or(at, at.Load(y) * share, 0)); });
    }
  });
}

template <bool kLog>
ffi::Future SoftmaxGrad(ffi::ThreadPool pool, Floats dy_buffer, Floats y_buffer,
                        Predicates mask_buffer, FloatsOut dx_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(y_buffer), dy_buffer, *dx_buffer));
  const float *dys = dy_buffer.typed_data(), *ys = y_buffer.typed_data();
  float* dxs = dx_buffer->typed_data();

  return ForEachMaskedRow(pool, y_buffer, mask_buffer, [=](const auto& row, auto mask) {
    const int64_t n = row.n, offset = row.first * n;
    const float *dy = dys + offset, *y = ys + offset;
    float* dx = dxs + offset;
    const auto total = row.Sum([=](auto at) JPRIM_BODY {
      return mask.Or(at, kLog ? at.Load(dy) : at.Load(dy) * at.Load(y), 0);
    });
    row.ForEach([=](auto at) JPRIM_BODY {
      at.Prefetch(dy + n);
      at.Prefetch(y + n);
      const Vec g = at.Load(dy), out = at.Load(y);
      at.Store(dx, mask.Or(at, kLog ? g - ExpOfNegative(out) * total : out * (g - total), 0));
    });
  });
}

#define JPRIM_SOFTMAX(name, is_log)                                                              \
  JPRIM_KERNEL(name, Softmax<is_log>, WithPool().Arg<Floats>().Arg<Predicates>().Ret<Floats>()); \
  JPRIM_KERNEL(name##_grad, SoftmaxGrad<is_log>,                                                 \
               WithPool().Arg<Floats>().Arg<Floats>().Arg<Predicates>().Ret<Floats>())

JPRIM_SOFTMAX(softmax, false);
JPRIM_SOFTMAX(log_softmax, true);

}  // namespace
}  // namespace jprim
