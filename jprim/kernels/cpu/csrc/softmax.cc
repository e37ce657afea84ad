// Softmax and log-softmax over the last axis, or else over the middle one of [outer, n, inner]. The
// buffers then have the shape [outer * inner, n], which serves only to count, and there is no mask.
//
// The mask has x's rank and last axis, and is broadcast along its other axes of size 1. An empty
// one means that there is none.

#include "softmax.h"

#include <cmath>
#include <vector>

#include "rows.h"

namespace jprim {
namespace {

using Predicates = ffi::Buffer<ffi::PRED>;

struct RowMask {
  const uint8_t* keep;  // Null if there is no mask. Testing that costs less than a second kernel.

  // `value`, or `fill` where masked out.
  template <typename Position>
  JPRIM_INLINE Vec Or(Position at, Vec value, float fill) const {
    if constexpr (std::is_same_v<Position, Full> || std::is_same_v<Position, Tail>) {
      if (keep) return IsNonzero(at.Load(keep)) ? value : Splat(fill);
    }
    return value;
  }
};

// Runs `body(row, mask)` on each row of x.
template <typename Body>
ffi::Future ForEachMaskedRow(ffi::ThreadPool& pool, const Reals& x, const Predicates& mask,
                             int64_t inner, Body body) {
  const int64_t rows = OuterSize(x, 1), n = AxisFromEnd(x, 0);
  const size_t rank = x.dimensions().size();
  const bool has_mask = Size(mask) > 0;
  JPRIM_REQUIRE(!has_mask || (mask.dimensions().size() == rank && AxisFromEnd(mask, 0) == n));
  JPRIM_REQUIRE(AreRows(rows, n, inner) && (inner == 1 || !has_mask));
  if (inner > 1) {
    return ForEachStridedRow(pool, rows, n, inner, [=](const auto& row) { body(row, RowMask{}); });
  }
  struct Axis {
    int64_t size, mask_stride;
  };
  std::vector<Axis> axes;
  for (int64_t back = 1, stride = n; has_mask && back < static_cast<int64_t>(rank); ++back) {
    const int64_t size = AxisFromEnd(x, back), mask_size = AxisFromEnd(mask, back);
    JPRIM_REQUIRE(mask_size == size || mask_size == 1);
    axes.push_back({size, mask_size == 1 ? 0 : stride});
    stride *= mask_size;
  }
  const auto* first = has_mask ? static_cast<const uint8_t*>(mask.untyped_data()) : nullptr;
  const auto with_mask = [=](const auto& row) {
    const uint8_t* keep = first;
    int64_t rest = row.first;
    for (const Axis& axis : axes) {
      keep += rest % axis.size * axis.mask_stride;
      rest /= axis.size;
    }
    body(row, RowMask{keep});
  };
  return ForEachRow(pool, rows, n, with_mask, /*one_by_one=*/has_mask);
}

template <bool kLog, typename Rows, typename T>
JPRIM_INLINE void SoftmaxOfRows(const Rows& row, RowMask mask, const T* x, T* y) {
  // A half type would round the weights on their way through y, so they are computed twice.
  constexpr bool kKeepsWeights = !kLog && !kIsHalf<T>;
  const int64_t n = row.n;
  const auto logit = [=](auto at) JPRIM_BODY { return mask.Or(at, at.Load(x), -kInfinity); };
  const auto peak = row.Maximum(logit);
  const auto total = row.Sum([=](auto at) JPRIM_BODY {
    // This pass is all arithmetic, so memory has time for what the next ones need.
    at.Prefetch(x + n);
    at.Prefetch(kKeepsWeights ? y + n : y);
    const Vec shifted = logit(at) - peak, weight = ExpOfNegative(shifted);
    if (kKeepsWeights) at.Store(y, weight);
    // In a logarithm, the peak's 1 would absorb the loss of a confident prediction.
    return kLog ? (shifted == 0 ? Vec{} : weight) : weight;
  });
  if constexpr (kLog) {
    const auto peaks =
        row.Sum([=](auto at) JPRIM_BODY { return logit(at) == peak ? Splat(1) : Vec{}; });
    const auto log_total = row.Apply([](float t) { return std::log1p(t); }, total + (peaks - 1));
    row.ForEach([=](auto at) JPRIM_BODY {
      at.Store(y, mask.Or(at, at.Load(x) - peak - log_total, -kInfinity));
    });
  } else {
    const auto share = 1 / total;
    row.ForEach([=](auto at) JPRIM_BODY {
      const Vec weight = kKeepsWeights ? at.Load(y) : ExpOfNegative(at.Load(x) - peak);
      at.Store(y, mask.Or(at, weight * share, 0));
    });
  }
}

template <bool kLog>
ffi::Future Softmax(ffi::ThreadPool pool, Reals x_buffer, Predicates mask_buffer, int64_t inner,
                    RealsOut y_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), *y_buffer));
  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* x, auto* y) {
    return ForEachMaskedRow(pool, x_buffer, mask_buffer, inner, [=](const auto& row, RowMask mask) {
      SoftmaxOfRows<kLog>(row, mask, x + row.Start(), y + row.Start());
    });
  });
}

// A function from a position to its probability, given what the gradient's kernel is handed.
template <bool kLog, typename Rows, typename T>
JPRIM_INLINE auto Probabilities(const Rows& row, RowMask mask, const T* saved) {
  if constexpr (kIsHalf<T>) {
    const auto logit = [=](auto at) JPRIM_BODY { return mask.Or(at, at.Load(saved), -kInfinity); };
    const auto peak = row.Maximum(logit);
    const auto weight = [=](auto at) JPRIM_BODY { return ExpOfNegative(logit(at) - peak); };
    const auto share = 1 / row.Sum(weight);
    return [=](auto at) JPRIM_BODY { return weight(at) * share; };
  } else {
    return [=](auto at)
               JPRIM_BODY { return kLog ? ExpOfNegative(at.Load(saved)) : at.Load(saved); };
  }
}

// `saved` is y in float32. In a half type it is x, because y has been rounded.
template <bool kLog>
ffi::Future SoftmaxGrad(ffi::ThreadPool pool, Reals dy_buffer, Reals saved_buffer,
                        Predicates mask_buffer, int64_t inner, RealsOut dx_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(saved_buffer), dy_buffer, *dx_buffer));
  const auto buffers = std::tie(dy_buffer, saved_buffer, dx_buffer);
  return WithElements(buffers, [&](auto* dys, auto* saveds, auto* dxs) {
    return ForEachMaskedRow(
        pool, saved_buffer, mask_buffer, inner, [=](const auto& row, RowMask mask) {
          const int64_t n = row.n, offset = row.Start();
          const auto *dy = dys + offset, *saved = saveds + offset;
          auto* dx = dxs + offset;
          const auto probability = Probabilities<kLog>(row, mask, saved);
          const auto sums = row.template Sums<3>([=](auto at) JPRIM_BODY {
            const Vec g = mask.Or(at, at.Load(dy), 0), p = mask.Or(at, probability(at), 0);
            if (!kLog) return SoftmaxTerms(p, g);
            return std::array<Vec, 3>{g, p > kConfident ? Vec{} : g, p > kConfident ? Vec{} : p};
          });
          const auto total = sums[0], others_total = sums[1], others = sums[2];
          row.ForEach([=](auto at) JPRIM_BODY {
            at.Prefetch(dy + n);
            at.Prefetch(saved + n);
            const Vec g = at.Load(dy), p = probability(at);
            const Vec slope = !kLog            ? SoftmaxSlope(p, g, total, others_total, others)
                              : p > kConfident ? g * others - p * others_total
                                               : g - p * total;
            at.Store(dx, mask.Or(at, slope, 0));
          });
        });
  });
}

#define JPRIM_SOFTMAX(name, is_log)                                                            \
  JPRIM_KERNEL(name, Softmax<is_log>,                                                          \
               WithPool().Arg<Reals>().Arg<Predicates>().Attr<int64_t>("inner").Ret<Reals>()); \
  JPRIM_KERNEL(                                                                                \
      name##_grad, SoftmaxGrad<is_log>,                                                        \
      WithPool().Arg<Reals>().Arg<Reals>().Arg<Predicates>().Attr<int64_t>("inner").Ret<Reals>())

JPRIM_SOFTMAX(softmax, false);
JPRIM_SOFTMAX(log_softmax, true);

}  // namespace
}  // namespace jprim
