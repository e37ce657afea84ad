// LU and Cholesky factors and linear systems, for batches of small matrices: one to each lane.

#include <cmath>

#include "parallel.h"

namespace jprim {
namespace {

using Indices = ffi::ResultBuffer<ffi::S32>;

// The most rows of a matrix, and the most columns of a right side.
constexpr int kMost = 16;

template <typename T>
constexpr int kWidth = sizeof(Vec) / sizeof(T);
template <typename T>
using Lanes = typename VectorOf<T, kWidth<T>>::type;

// The matrices that share a vector. Spare lanes repeat the last one.
struct Group {
  int64_t first;
  int count;
};

// Element (i, j) of each matrix in a group.
template <typename T>
class Matrices {
 public:
  Matrices(int rows, int columns) : rows(rows), columns(columns) {}
  Matrices(int rows, int columns, const T* batch, Group group) : Matrices(rows, columns) {
    const int size = rows * columns;
    for (int lane = 0; lane < kWidth<T>; ++lane) {
      const T* matrix = batch + (group.first + std::min(lane, group.count - 1)) * size;
      for (int i = 0; i < size; ++i) elements_[i][lane] = matrix[i];
    }
  }

  template <typename Out>
  void Store(Out* batch, Group group) const {
    const int size = rows * columns;
    for (int lane = 0; lane < group.count; ++lane) {
      Out* matrix = batch + (group.first + lane) * size;
      for (int i = 0; i < size; ++i) matrix[i] = elements_[i][lane];
    }
  }

  Lanes<T>* operator[](int row) { return elements_ + row * columns; }

  template <typename Mask>
  JPRIM_INLINE void ExchangeRowsWhere(Mask mask, int first, int second) {
    Lanes<T>*a = (*this)[first], *b = (*this)[second];
    for (int j = 0; j < columns; ++j) {
      const Lanes<T> x = a[j], y = b[j];
      a[j] = mask ? y : x;
      b[j] = mask ? x : y;
    }
  }

  // Subtracts `factor` times row `source` from row `target`, from column `first` on.
  JPRIM_INLINE void SubtractRow(int target, Lanes<T> factor, int source, int first = 0) {
    Lanes<T>*a = (*this)[target], *b = (*this)[source];
    for (int j = first; j < columns; ++j) a[j] -= factor * b[j];
  }

  const int rows, columns;

 private:
  Lanes<T> elements_[kMost * kMost];
};

// Overwrites `a` with its LU factors. The rows of `beside` are exchanged as those of `a` are.
// As in LAPACK, the first largest element is the pivot, and a pivot of 0 leaves its column alone.
template <typename T>
void FactorLu(Matrices<T>& a, Matrices<T>& pivots, Matrices<T>& beside) {
  const auto magnitude = [](Lanes<T> x) { return x < 0 ? -x : x; };
  const Lanes<T> zero{};
  for (int k = 0; k < a.rows; ++k) {
    Lanes<T> largest = magnitude(a[k][k]), pivot_row = zero + T(k);
    for (int i = k + 1; i < a.rows; ++i) {
      const Lanes<T> size = magnitude(a[i][k]);
      pivot_row = size > largest ? zero + T(i) : pivot_row;
      largest = size > largest ? size : largest;
    }
    pivots[k][0] = pivot_row;
    for (int i = k + 1; i < a.rows; ++i) {
      a.ExchangeRowsWhere(pivot_row == T(i), k, i);
      beside.ExchangeRowsWhere(pivot_row == T(i), k, i);
    }
    const Lanes<T> pivot = a[k][k] == 0 ? zero + 1 : a[k][k];
    for (int i = k + 1; i < a.rows; ++i) a.SubtractRow(i, a[i][k] /= pivot, k, k + 1);
  }
}

struct Triangle {
  bool is_lower, is_transposed, has_unit_diagonal;
};

// Overwrites `b` with the solution.
template <typename T>
void Substitute(Matrices<T>& a, Triangle triangle, Matrices<T>& b) {
  const bool is_forward = triangle.is_lower != triangle.is_transposed;
  const auto row = [&](int step) { return is_forward ? step : a.rows - 1 - step; };
  for (int step = 0; step < a.rows; ++step) {
    const int k = row(step);
    if (!triangle.has_unit_diagonal) {
      for (int j = 0; j < b.columns; ++j) b[k][j] /= a[k][k];
    }
    for (int later = step + 1; later < a.rows; ++later) {
      const int i = row(later);
      b.SubtractRow(i, triangle.is_transposed ? a[k][i] : a[i][k], k);
    }
  }
}

// Overwrites `a` with its lower factor, or with a triangle of NaN if it has none.
template <typename T>
void FactorSymmetric(Matrices<T>& a, bool symmetrizes) {
  const Lanes<T> zero{};
  auto has_failed = zero != zero;
  for (int j = 0; j < a.rows; ++j) {
    for (int i = j; i < a.rows; ++i) {
      Lanes<T> rest = symmetrizes ? (a[i][j] + a[j][i]) / 2 : a[i][j];
      for (int k = 0; k < j; ++k) rest -= a[i][k] * a[j][k];
      if (i == j) {
        has_failed |= rest <= 0;
        for (int lane = 0; lane < kWidth<T>; ++lane) rest[lane] = std::sqrt(rest[lane]);
      }
      a[i][j] = i == j ? rest : rest / a[j][j];
    }
  }
  const Lanes<T> nan = zero + std::numeric_limits<T>::quiet_NaN();
  for (int i = 0; i < a.rows; ++i) {
    for (int j = 0; j < a.rows; ++j) a[i][j] = j > i ? zero : has_failed ? nan : a[i][j];
  }
}

// Calls `body(T{}, group)` for each group of matrices, with the type that the buffers share.
// It waits, since `body` reads the buffers' descriptions, which XLA reuses once a handler returns.
template <typename Body, typename... Others>
ffi::Future ForEachGroup(ffi::ThreadPool& pool, Body body, const Reals& a, Others&... others) {
  const int64_t count = OuterSize(a, 2), n = AxisFromEnd(a, 0);
  JPRIM_REQUIRE(n == AxisFromEnd(a, 1) && n <= kMost);
  JPRIM_REQUIRE(((TypeOf(others) == TypeOf(a)) && ...));
  const auto run = [&](auto zero) {
    constexpr int kCount = kWidth<decltype(zero)>;
    const Phase phase =
        InRanges(CeilDiv(count, kCount), 4 * n * n * (n + 8), [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) {
            const Range matrices = Piece(i, kCount, count);
            body(zero, Group{matrices.begin, static_cast<int>(matrices.size)});
          }
        });
    RunAndWait(pool, phase.count, phase.task);
    return RunTasks(pool, 0, nullptr);
  };
  JPRIM_REQUIRE(TypeOf(a) == ffi::F32 || TypeOf(a) == ffi::F64);
  return TypeOf(a) == ffi::F32 ? run(float{}) : run(double{});
}

bool IsRightSide(const Reals& a, const Reals& b, const Reals& x) {
  const int64_t columns = AxisFromEnd(b, 0);
  return columns <= kMost && HaveSize(OuterSize(a, 1) * columns, b, x);
}

ffi::Future Lu(ffi::ThreadPool pool, Reals a_buffer, RealsOut lu_buffer, Indices pivots_buffer,
               Indices order_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(a_buffer), *lu_buffer));
  JPRIM_REQUIRE(HaveSize(OuterSize(a_buffer, 1), *pivots_buffer, *order_buffer));
  const int n = AxisFromEnd(a_buffer, 0);
  int32_t *all_pivots = pivots_buffer->typed_data(), *orders = order_buffer->typed_data();
  const auto body = [=](auto zero, Group group) {
    using T = decltype(zero);
    Matrices<T> a(n, n, DataOf<T>(a_buffer), group), pivots(n, 1), order(n, 1);
    for (int i = 0; i < n; ++i) order[i][0] = Lanes<T>{} + T(i);
    FactorLu(a, pivots, order);
    a.Store(DataOf<T>(lu_buffer), group);
    pivots.Store(all_pivots, group);
    order.Store(orders, group);
  };
  return ForEachGroup(pool, body, a_buffer, lu_buffer);
}

ffi::Future Solve(ffi::ThreadPool pool, Reals a_buffer, Reals b_buffer, RealsOut x_buffer) {
  JPRIM_REQUIRE(IsRightSide(a_buffer, b_buffer, *x_buffer));
  const int n = AxisFromEnd(a_buffer, 0), columns = AxisFromEnd(b_buffer, 0);
  const auto body = [=](auto zero, Group group) {
    using T = decltype(zero);
    Matrices<T> a(n, n, DataOf<T>(a_buffer), group), pivots(n, 1);
    Matrices<T> b(n, columns, DataOf<T>(b_buffer), group);
    FactorLu(a, pivots, b);
    Substitute(a, {/*is_lower=*/true, false, /*has_unit_diagonal=*/true}, b);
    Substitute(a, {/*is_lower=*/false, false, /*has_unit_diagonal=*/false}, b);
    b.Store(DataOf<T>(x_buffer), group);
  };
  return ForEachGroup(pool, body, a_buffer, b_buffer, x_buffer);
}

ffi::Future SolveTriangular(ffi::ThreadPool pool, Reals a_buffer, Reals b_buffer, bool lower,
                            bool transposed, bool unit_diagonal, RealsOut x_buffer) {
  JPRIM_REQUIRE(IsRightSide(a_buffer, b_buffer, *x_buffer));
  const int n = AxisFromEnd(a_buffer, 0), columns = AxisFromEnd(b_buffer, 0);
  const auto body = [=](auto zero, Group group) {
    using T = decltype(zero);
    Matrices<T> a(n, n, DataOf<T>(a_buffer), group), b(n, columns, DataOf<T>(b_buffer), group);
    Substitute(a, {lower, transposed, unit_diagonal}, b);
    b.Store(DataOf<T>(x_buffer), group);
  };
  return ForEachGroup(pool, body, a_buffer, b_buffer, x_buffer);
}

ffi::Future Cholesky(ffi::ThreadPool pool, Reals a_buffer, bool symmetrize, RealsOut l_buffer) {
  JPRIM_REQUIRE(HaveSize(Size(a_buffer), *l_buffer));
  const int n = AxisFromEnd(a_buffer, 0);
  const auto body = [=](auto zero, Group group) {
    using T = decltype(zero);
    Matrices<T> a(n, n, DataOf<T>(a_buffer), group);
    FactorSymmetric(a, symmetrize);
    a.Store(DataOf<T>(l_buffer), group);
  };
  return ForEachGroup(pool, body, a_buffer, l_buffer);
}

JPRIM_KERNEL(
    lu, Lu,
    WithPool().Arg<Reals>().Ret<Reals>().Ret<ffi::Buffer<ffi::S32>>().Ret<ffi::Buffer<ffi::S32>>());
JPRIM_KERNEL(solve, Solve, WithPool().Arg<Reals>().Arg<Reals>().Ret<Reals>());
JPRIM_KERNEL(solve_triangular, SolveTriangular,
             WithPool()
                 .Arg<Reals>()
                 .Arg<Reals>()
                 .Attr<bool>("lower")
                 .Attr<bool>("transposed")
                 .Attr<bool>("unit_diagonal")
                 .Ret<Reals>());
JPRIM_KERNEL(cholesky, Cholesky, WithPool().Arg<Reals>().Attr<bool>("symmetrize").Ret<Reals>());

}  // namespace
}  // namespace jprim
