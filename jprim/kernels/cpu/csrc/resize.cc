// Resampling along two neighbouring axes of [outer, height, width, channels].
//
// Along each, result i is the sum of weights[i, k] * x[starts[i] + k] over the weights that are not
// 0. The gradient is the same kernel with other taps.

#include "loops.h"
#include "parallel.h"

namespace jprim {
namespace {

using Starts = ffi::Buffer<ffi::S32>;

struct Taps {
  // Under vmap the tables are repeated, and the first serves for all.
  Taps(const Starts& starts, const Floats& weights)
      : starts(starts.typed_data()),
        weights(weights.typed_data()),
        results(AxisFromEnd(starts, 0)),
        count(AxisFromEnd(weights, 0)),
        are_present(Size(starts) > 0 && Size(weights) >= results * count) {}

  bool Fit(int64_t old_size, int64_t new_size) const {
    const auto is_inside = [&](int64_t start) { return 0 <= start && start + count <= old_size; };
    return are_present && results == new_size && std::all_of(starts, starts + results, is_inside);
  }

  // Result `i`, where the elements of x and the result are runs of `length` numbers.
  template <typename In, typename Out>
  JPRIM_INLINE void Resample(int64_t i, const In* x, int64_t length, Out* y) const {
    const In* first = x + starts[i] * length;
    const float* own = weights + i * count;
    const auto sum = [&](auto zero, auto load) JPRIM_BODY {
      // Adding to -0 keeps the sign of a zero.
      auto total = -zero;
      for (int64_t k = 0; k < count; ++k) {
        if (own[k] != 0) total += own[k] * load(first + k * length);
      }
      return total;
    };
    if (length < kLanes / 2) {
      for (int64_t c = 0; c < length; ++c) {
        y[c] = FromFloat<Out>(sum(0.0f, [=](const In* run) JPRIM_BODY { return ToFloat(run[c]); }));
      }
      return;
    }
    ForEachVector(0, length, [&](auto at) JPRIM_BODY {
      at.Store(y, sum(Vec{}, [=](const In* run) JPRIM_BODY { return at.Load(run); }));
    });
  }

  const int32_t* starts;
  const float* weights;
  int64_t results, count;
  bool are_present;
};

ffi::Future Resize(ffi::ThreadPool pool, Reals x_buffer, Starts row_starts, Floats row_weights,
                   Starts column_starts, Floats column_weights, RealsOut y_buffer) {
  const int64_t outer = OuterSize(x_buffer, 3), channels = AxisFromEnd(x_buffer, 0);
  const int64_t height = AxisFromEnd(x_buffer, 2), width = AxisFromEnd(x_buffer, 1);
  const Taps rows(row_starts, row_weights), columns(column_starts, column_weights);
  const int64_t old_row = width * channels, new_row = columns.results * channels;
  if (Size(*y_buffer) == 0) return RunTasks(pool, 0, [](int64_t) {});
  JPRIM_REQUIRE(rows.Fit(height, AxisFromEnd(*y_buffer, 2)));
  JPRIM_REQUIRE(columns.Fit(width, AxisFromEnd(*y_buffer, 1)));
  JPRIM_REQUIRE(HaveSize(outer * rows.results * new_row, *y_buffer));

  const int64_t count = outer * rows.results, cost = std::max(old_row * rows.count, new_row);
  const int64_t step = CeilDiv(kElementsPerTask / 4, cost);
  return WithElements(std::tie(x_buffer, y_buffer), [&](auto* x, auto* y) {
    const auto task = [=](int64_t number, float* blended) {
      for (int64_t row = number * step; row < std::min(count, (number + 1) * step); ++row) {
        rows.Resample(row % rows.results, x + row / rows.results * height * old_row, old_row,
                      blended);
        for (int64_t column = 0; column < columns.results; ++column) {
          columns.Resample(column, blended, channels, y + row * new_row + column * channels);
        }
      }
    };
    return RunWithScratch(pool, CeilDiv(count, step), count * cost, old_row, task);
  });
}

auto ResizeSignature() {
  return WithPool()
      .Arg<Reals>()
      .Arg<Starts>()
      .Arg<Floats>()
      .Arg<Starts>()
      .Arg<Floats>()
      .Ret<Reals>();
}

JPRIM_KERNEL(resize, Resize, ResizeSignature());
JPRIM_KERNEL(resize_grad, Resize, ResizeSignature());

}  // namespace
}  // namespace jprim
