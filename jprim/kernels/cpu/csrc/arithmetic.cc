// x + y, where x is [before, n, after] and y is [n], and the sum that gives y's gradient.

#include "column_sums.h"

namespace jprim {
namespace {

struct Broadcast {
  explicit Broadcast(const Reals& x)
      : groups(OuterSize(x, 3)),
        before(AxisFromEnd(x, 2)),
        n(AxisFromEnd(x, 1)),
        after(AxisFromEnd(x, 0)) {}

  int64_t groups, before, n, after;
};

ffi::Future Add(ffi::ThreadPool pool, Reals x_buffer, Floats y_buffer, RealsOut z_buffer) {
  const Broadcast shape(x_buffer);
  JPRIM_REQUIRE(HaveSize(shape.groups * shape.n, y_buffer) && HaveSize(Size(x_buffer), *z_buffer));
  const float* y = y_buffer.typed_data();
  const int64_t before = shape.before, n = shape.n, after = shape.after;

  return WithElements(std::tie(x_buffer, z_buffer), [&](auto* x, auto* z) {
    // Row-wise: y runs along each row. Operands of one shape are a single such row.
    if (after == 1) {
      const auto add_row = [=](int64_t row, int64_t begin, int64_t end) {
        const auto* x_row = x + row * n;
        const float* y_row = y + row / before * n;
        auto* z_row = z + row * n;
        ForEachVector(begin, end, [=](auto at) JPRIM_BODY {
          at.Store(z_row, at.Load(x_row) + at.Load(y_row));
        });
      };
      return ParallelPieces(pool, shape.groups * before, n, 1, add_row);
    }

    // Mid-wise: one element of y serves a whole row.
    const auto add_constant = [=](int64_t row, int64_t begin, int64_t end) {
      const auto* x_row = x + row * after;
      const float term = y[row / (before * n) * n + row % n];
      auto* z_row = z + row * after;
      ForEachVector(begin, end,
                    [=](auto at) JPRIM_BODY { at.Store(z_row, at.Load(x_row) + term); });
    };
    return ParallelPieces(pool, shape.groups * before * n, after, 1, add_constant);
  });
}

// Adds kCount rows at once, so that the sums are loaded and stored less often.
template <int kCount, typename T>
void AddRowsInto(float* sums, const T* rows, int64_t n) {
  ForEachVector(0, n, [=](auto at) JPRIM_BODY {
    Vec sum = at.Load(rows);
    for (int row = 1; row < kCount; ++row) sum += at.Load(rows + row * n);
    at.Store(sums, at.Load(sums) + sum);
  });
}

ffi::Future AddGrad(ffi::ThreadPool pool, Reals dz_buffer, FloatsOut dy_buffer) {
  const Broadcast shape(dz_buffer);
  JPRIM_REQUIRE(HaveSize(shape.groups * shape.n, *dy_buffer));
  const int64_t n = shape.n, after = shape.after;

  return WithElements(std::tie(dz_buffer), [&](auto* dz) {
    const auto add_rows = [=](int64_t, int64_t row, int64_t end, std::array<float*, 1> sums) {
      if (after == 1) {
        constexpr int kAtOnce = 4;
        for (; row + kAtOnce <= end; row += kAtOnce) AddRowsInto<kAtOnce>(sums[0], dz + row * n, n);
        for (; row < end; ++row) AddRowsInto<1>(sums[0], dz + row * n, n);
        return;
      }
      for (; row < end; ++row) {
        for (int64_t column = 0; column < n; ++column) {
          const auto* run = dz + (row * n + column) * after;
          sums[0][column] += Sum(after, [=](auto at) JPRIM_BODY { return at.Load(run); });
        }
      }
    };
    return SumOverRows<1>(pool, {shape.groups, shape.before, n, n * after},
                          {dy_buffer->typed_data()}, add_rows);
  });
}

JPRIM_KERNEL(add, Add, WithPool().Arg<Reals>().Arg<Floats>().Ret<Reals>());
JPRIM_KERNEL(add_grad, AddGrad, WithPool().Arg<Reals>().Ret<Floats>());

}  // namespace
}  // namespace jprim
