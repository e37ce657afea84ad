// Running sums and products, and sums by segment. One thread does all of a sum, in one order.

#include "loops.h"
#include "parallel.h"

namespace jprim {
namespace {

// Four totals. Floats are added up in double, so the error does not grow with the length.
template <typename T>
using Wide = std::conditional_t<std::is_integral_v<T>, T, double>;
template <typename T>
using Four = typename VectorOf<Wide<T>, 4>::type;

template <typename T>
JPRIM_INLINE Four<T> LoadFour(const T* x) {
  typename VectorOf<Raw<T>, 4>::type raw;
  std::memcpy(&raw, x, sizeof raw);
  if constexpr (kIsHalf<T>) {
    const Vec wide = Widen<T>(Halves{raw[0], raw[1], raw[2], raw[3]});
    return Four<T>{wide[0], wide[1], wide[2], wide[3]};
  } else {
    return Four<T>{raw[0], raw[1], raw[2], raw[3]};
  }
}

template <typename T>
JPRIM_INLINE void StoreFour(T* y, const Four<T>& totals) {
  if constexpr (kIsHalf<T>) {
    const Halves narrow =
        Narrow<T>(Vec{float(totals[0]), float(totals[1]), float(totals[2]), float(totals[3])});
    std::memcpy(y, &narrow, 4 * sizeof(T));
  } else {
    const auto narrow = __builtin_convertvector(totals, typename VectorOf<T, 4>::type);
    std::memcpy(y, &narrow, sizeof narrow);
  }
}

// Four running results side by side.
template <typename T, bool kIsProduct>
struct Running {
  static constexpr Wide<T> kIdentity = kIsProduct;
  // float64 has no wider type, so what each addition rounds off is summed too.
  static constexpr bool kCompensates = std::is_same_v<T, double> && !kIsProduct;

  static JPRIM_INLINE void Combine(Four<T>& a, const Four<T>& b) { a = kIsProduct ? a * b : a + b; }

  // Turns `terms` into the totals so far combined with them.
  JPRIM_INLINE void Apply(Four<T>& terms) const {
    if constexpr (kCompensates) terms += lost;
    Combine(terms, totals);
  }

  JPRIM_INLINE void Take(const Four<T>& terms) {
    if constexpr (kCompensates) {
      const Four<T> sums = totals + terms, taken = sums - totals;
      const Four<T> error = (totals - (sums - taken)) + (terms - taken);
      lost += error == error ? error : Four<T>{};
    }
    Combine(totals, terms);
  }

  Four<T> totals = Four<T>{} + kIdentity, lost{};
};

// Calls `step(four)` on `size` elements, four at a time, and stores what it leaves.
template <typename T, typename Step>
JPRIM_INLINE void ByFours(const T* x, int64_t size, T* y, Step step) {
  int64_t i = 0;
  for (; i + 4 <= size; i += 4) {
    Four<T> four = LoadFour(x + i);
    step(four, i / 4);
    StoreFour(y + i, four);
  }
  if (i == size) return;
  T rest[4] = {x[i], x[std::min(i + 1, size - 1)], x[size - 1], x[size - 1]};
  Four<T> four = LoadFour(rest);
  step(four, i / 4);
  StoreFour(rest, four);
  for (int j = 0; j < 3; ++j) {
    if (i + j < size) y[i + j] = rest[j];
  }
}

template <typename T, bool kIsProduct>
void AlongRow(const T* x, int64_t n, T* y) {
  using R = Running<T, kIsProduct>;
  constexpr Wide<T> kNone = R::kIdentity;
  R running;
  ByFours(x, n, y, [&](Four<T>& v, int64_t) JPRIM_BODY {
    R::Combine(v, Four<T>{kNone, v[0], kNone, v[2]});
    R::Combine(v, Four<T>{kNone, kNone, v[1], v[1]});
    const Four<T> all{v[3], v[3], v[3], v[3]};
    running.Apply(v);
    running.Take(all);
  });
}

constexpr int64_t kMostColumns = 1024;

template <typename T, bool kIsProduct>
void DownColumns(const T* x, int64_t n, int64_t stride, int64_t columns, T* y) {
  using R = Running<T, kIsProduct>;
  std::vector<R> running(CeilDiv(columns, 4));
  for (int64_t i = 0; i < n; ++i) {
    ByFours(x + i * stride, columns, y + i * stride,
            [own = running.data()](Four<T>& v, int64_t j) JPRIM_BODY {
              const Four<T> terms = v;
              own[j].Apply(v);
              own[j].Take(terms);
            });
  }
}

// x and y are [..., n, inner].
template <bool kIsProduct>
ffi::Future Accumulate(ffi::ThreadPool pool, Reals x_buffer, RealsOut y_buffer) {
  const int64_t outer = OuterSize(x_buffer, 2), n = AxisFromEnd(x_buffer, 1),
                inner = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(Size(x_buffer), *y_buffer) && TypeOf(x_buffer) == TypeOf(y_buffer));
  const auto run = [&](auto* x, auto* y) {
    using T = ElementOf<decltype(x)>;
    if (inner == 1) {
      return ParallelRows(pool, outer, n, [=](int64_t row) {
        AlongRow<T, kIsProduct>(x + row * n, n, y + row * n);
      });
    }
    const int64_t step = EvenStep(
                      inner, std::clamp<int64_t>(outer * inner / Threads(pool), 64, kMostColumns),
                      16),
                  pieces = CeilDiv(inner, step);
    return ParallelRows(pool, outer * pieces, n * step, [=](int64_t i) {
      const Range columns = Piece(i % pieces, step, inner);
      const int64_t start = i / pieces * n * inner + columns.begin;
      DownColumns<T, kIsProduct>(x + start, n, inner, columns.size, y + start);
    });
  };
  const ffi::DataType type = TypeOf(x_buffer);
  // Unsigned integers wrap as signed ones do in XLA.
  if (type == ffi::S32 || type == ffi::U32)
    return run(DataOf<uint32_t>(x_buffer), DataOf<uint32_t>(y_buffer));
  if (type == ffi::S64 || type == ffi::U64)
    return run(DataOf<uint64_t>(x_buffer), DataOf<uint64_t>(y_buffer));
  if (type == ffi::F64) return run(DataOf<double>(x_buffer), DataOf<double>(y_buffer));
  return WithElements(std::tie(x_buffer, y_buffer), run);
}

// Adds each value to the total of its id. The totals are [count, segments], and the values are
// [count, n], or [n, count] if they lie `in_columns`. The ids are like them, or one row for all.
ffi::Future AddBySegment(ffi::ThreadPool pool, Reals totals_buffer,
                         ffi::Buffer<ffi::S32> ids_buffer, Reals values_buffer, bool in_columns,
                         RealsOut y_buffer) {
  const int64_t count = OuterSize(totals_buffer, 1), segments = AxisFromEnd(totals_buffer, 0);
  const int64_t n = AxisFromEnd(values_buffer, in_columns);
  const bool shares_ids = Size(ids_buffer) != count * n;
  JPRIM_REQUIRE(HaveSize(count * n, values_buffer) && HaveSize(count * segments, *y_buffer));
  JPRIM_REQUIRE(!shares_ids || (Size(ids_buffer) == n && !in_columns));
  const ffi::DataType type = TypeOf(y_buffer);
  JPRIM_REQUIRE(TypeOf(totals_buffer) == type && TypeOf(values_buffer) == type);
  const int32_t* ids = ids_buffer.typed_data();
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    const T *totals = DataOf<T>(totals_buffer), *values = DataOf<T>(values_buffer);
    T* y = DataOf<T>(y_buffer);
    const int64_t step = in_columns && count * n > kElementsPerTask
                             ? std::min<int64_t>(CeilDiv(count, Threads(pool)), 64)
                         : in_columns ? count
                                      : 1;
    return ParallelRows(pool, CeilDiv(count, std::max<int64_t>(step, 1)), 2 * n * step + segments,
                        [=](int64_t i) {
                          const Range own = Piece(i, step, count);
                          T* sums = y + own.begin * segments;
                          std::copy_n(totals + own.begin * segments, own.size * segments, sums);
                          const auto add = [=](T* row, int32_t id, T value) JPRIM_BODY {
                            if (uint64_t(int64_t(id)) < uint64_t(segments)) row[id] += value;
                          };
                          if (!in_columns) {
                            const int32_t* own_ids = ids + (shares_ids ? 0 : i * n);
                            for (int64_t j = 0; j < n; ++j)
                              add(sums, own_ids[j], values[i * n + j]);
                            return;
                          }
                          for (int64_t start = own.begin; start < n * count; start += count) {
#pragma GCC unroll 4
                            for (int64_t c = 0; c < own.size; ++c)
                              add(sums + c * segments, ids[start + c], values[start + c]);
                          }
                        });
  };
  JPRIM_REQUIRE(type == ffi::F32 || type == ffi::F64 || type == ffi::S32);
  return type == ffi::F32 ? run(float{}) : type == ffi::F64 ? run(double{}) : run(uint32_t{});
}

JPRIM_KERNEL(cumsum, Accumulate<false>, WithPool().Arg<Reals>().Ret<Reals>());
JPRIM_KERNEL(cumprod, Accumulate<true>, WithPool().Arg<Reals>().Ret<Reals>());
JPRIM_KERNEL(add_by_segment, AddBySegment,
             WithPool()
                 .Arg<Reals>()
                 .Arg<ffi::Buffer<ffi::S32>>()
                 .Arg<Reals>()
                 .Attr<bool>("in_columns")
                 .Ret<Reals>());

}  // namespace
}  // namespace jprim
