// Three ways to lay rows on a vector, behind one interface, so that a row kernel is written once.
//
// A long row fills the lanes itself, and its statistics are floats. Short rows would spend their
// time on tails and on sums across lanes, so they get one lane each, and a statistic is a vector.
// So do rows along an axis that is not the last, whose neighbours already lie side by side.
#pragma once

#include "loops.h"
#include "parallel.h"

namespace jprim {

constexpr int64_t kMinLongRow = 40;

struct LongRow {
  using Statistic = float;

  static constexpr int count = 1;
  int64_t first, n;

  JPRIM_INLINE int64_t Start() const { return first * n; }
  template <typename T>
  JPRIM_INLINE float Head(const T* row) const {
    return n > 0 ? ToFloat(row[0]) : 0;
  }

  template <typename Body>
  JPRIM_INLINE void ForEach(Body body) const {
    ForEachVector(0, n, body);
  }
  template <typename Term>
  JPRIM_INLINE float Sum(Term term) const {
    return jprim::Sum(n, term);
  }
  template <size_t N, typename Terms>
  JPRIM_INLINE std::array<float, N> Sums(Terms terms) const {
    const std::array<double, N> wide = jprim::Sums<N>(n, terms);
    std::array<float, N> totals;
    for (size_t k = 0; k < N; ++k) totals[k] = wide[k];
    return totals;
  }
  template <typename Term>
  JPRIM_INLINE float Maximum(Term term) const {
    return jprim::Maximum(n, term);
  }

  template <typename Function>
  JPRIM_INLINE float Apply(Function function, float statistic) const {
    return function(statistic);
  }
  JPRIM_INLINE void Save(float* statistics, float value) const { statistics[first] = value; }
  JPRIM_INLINE float Read(const float* statistics) const { return statistics[first]; }
};

// Up to kLanes consecutive rows that are not empty. Spare lanes repeat the last row.
class ShortRows {
 public:
  using Statistic = Vec;

  JPRIM_INLINE ShortRows(int64_t first, int count, int64_t n) : first(first), n(n), count(count) {
    for (int lane = 0; lane < kLanes; ++lane) starts_[lane] = std::min(lane, count - 1) * n;
  }

  // The same column of each row.
  struct Column {
    const int64_t* starts;
    int64_t offset;

    template <typename T>
    JPRIM_INLINE Vec Load(const T* rows) const {
      return Gather(rows + offset, std::make_index_sequence<kLanes>());
    }
    JPRIM_INLINE Vec LoadShared(const float* row) const { return Splat(row[offset]); }
    template <typename T>
    JPRIM_INLINE void Store(T* rows, Vec value) const {
      const Packed<T> packed = Narrow<T>(value);
      for (int lane = 0; lane < kLanes; ++lane) rows[starts[lane] + offset] = T(packed[lane]);
    }
    JPRIM_INLINE void Prefetch(const void*) const {}

    template <typename T, size_t... kLane>
    JPRIM_INLINE Vec Gather(const T* column, std::index_sequence<kLane...>) const {
      return Widen<T>(Packed<T>{Raw<T>(column[starts[kLane]])...});
    }
  };

  JPRIM_INLINE int64_t Start() const { return first * n; }
  template <typename T>
  JPRIM_INLINE Vec Head(const T* rows) const {
    return Column{starts_, 0}.Load(rows);
  }

  template <typename Body>
  JPRIM_INLINE void ForEach(Body body) const {
    for (int64_t column = 0; column < n; ++column) body(Column{starts_, column});
  }
  template <typename Term>
  JPRIM_INLINE Vec Sum(Term term) const {
    return Sums<1>(term)[0];
  }
  template <size_t N, typename Terms>
  JPRIM_INLINE std::array<Vec, N> Sums(Terms terms) const {
    std::array<Vec, N> totals{};
    ForEach([&](Column at) JPRIM_BODY {
      const std::array<Vec, N> values{terms(at)};
      for (size_t k = 0; k < N; ++k) totals[k] += values[k];
    });
    return totals;
  }
  template <typename Term>
  JPRIM_INLINE Vec Maximum(Term term) const {
    Vec peak = Splat(-kInfinity);
    ForEach([&](Column at) JPRIM_BODY { peak = AtLeast(peak, term(at)); });
    return peak;
  }

  template <typename Function>
  JPRIM_INLINE Vec Apply(Function function, Vec statistic) const {
    for (int lane = 0; lane < kLanes; ++lane) statistic[lane] = function(statistic[lane]);
    return statistic;
  }
  JPRIM_INLINE void Save(float* statistics, Vec value) const {
    Tail{first, count}.Store(statistics, value);
  }

  const int64_t first, n;
  const int count;

 private:
  int64_t starts_[kLanes];
};

// Up to kLanes neighbouring rows of an array of shape [outer, n, inner], which are not empty.
class StridedRows {
 public:
  using Statistic = Vec;

  static int64_t Blocks(int64_t rows, int64_t inner) {
    return rows / inner * CeilDiv(inner, kLanes);
  }

  JPRIM_INLINE StridedRows(int64_t block, int64_t n, int64_t inner)
      : n(n),
        inner_(inner),
        outer_(block / CeilDiv(inner, kLanes)),
        place_(block % CeilDiv(inner, kLanes) * kLanes) {
    first = outer_ * inner + place_;
    count = std::min<int64_t>(kLanes, inner - place_);
  }

  // The same element of each row.
  struct Column {
    Tail lanes;
    int64_t index;

    template <typename T>
    JPRIM_INLINE Vec Load(const T* rows) const {
      // The processor does not see that the next block of rows is coming.
      __builtin_prefetch(rows + lanes.offset + 2 * kLanes, 0, 2);
      return lanes.Load(rows);
    }
    JPRIM_INLINE Vec LoadShared(const float* row) const { return Splat(row[index]); }
    template <typename T>
    JPRIM_INLINE void Store(T* rows, Vec value) const {
      lanes.Store(rows, value);
    }
    JPRIM_INLINE void AddShared(float* row, Vec terms) const {
      row[index] +=
          Across(lanes.PaddedWith(0, terms), [](auto a, auto b) JPRIM_BODY { return a + b; });
    }
    JPRIM_INLINE void Prefetch(const void*) const {}
  };

  JPRIM_INLINE int64_t Start() const { return outer_ * n * inner_ + place_; }
  template <typename T>
  JPRIM_INLINE Vec Head(const T* rows) const {
    return At(0).Load(rows);
  }

  template <typename Body>
  JPRIM_INLINE void ForEach(Body body) const {
    for (int64_t i = 0; i < n; ++i) body(At(i));
  }
  template <typename Term>
  JPRIM_INLINE Vec Sum(Term term) const {
    return Sums<1>(term)[0];
  }
  // Blocks are added up in double, so the error does not grow with the length.
  template <size_t N, typename Terms>
  JPRIM_INLINE std::array<Vec, N> Sums(Terms terms) const {
    constexpr int64_t kBlock = 32;
    double totals[N][kLanes] = {};
    for (int64_t begin = 0; begin < n; begin += kBlock) {
      std::array<Vec, N> sums{};
      for (int64_t i = begin; i < std::min(begin + kBlock, n); ++i) {
        const std::array<Vec, N> values{terms(At(i))};
        for (size_t k = 0; k < N; ++k) sums[k] += values[k];
      }
      for (size_t k = 0; k < N; ++k) AddInDouble(totals[k], sums[k]);
    }
    std::array<Vec, N> results;
    for (size_t k = 0; k < N; ++k) {
      for (int lane = 0; lane < kLanes; ++lane) results[k][lane] = totals[k][lane];
    }
    return results;
  }
  template <typename Term>
  JPRIM_INLINE Vec Maximum(Term term) const {
    Vec peak = Splat(-kInfinity);
    ForEach([&](Column at) JPRIM_BODY { peak = AtLeast(peak, term(at)); });
    return peak;
  }

  template <typename Function>
  JPRIM_INLINE Vec Apply(Function function, Vec statistic) const {
    for (int lane = 0; lane < count; ++lane) statistic[lane] = function(statistic[lane]);
    return statistic;
  }
  JPRIM_INLINE void Save(float* statistics, Vec value) const {
    Tail{first, count}.Store(statistics, value);
  }
  JPRIM_INLINE Vec Read(const float* statistics) const {
    return Tail{first, count}.Load(statistics);
  }

  int64_t first, n;
  int count;

 private:
  JPRIM_INLINE Column At(int64_t i) const { return {{i * inner_, count}, i}; }

  int64_t inner_, outer_, place_;
};

// Whether `count` rows of length `n` can be those of an array of shape [outer, n, inner].
inline bool AreRows(int64_t count, int64_t n, int64_t inner) {
  return inner == 1 || (inner > 1 && n > 0 && count % inner == 0);
}

template <typename Body>
ffi::Future ForEachStridedRow(ffi::ThreadPool& pool, int64_t count, int64_t n, int64_t inner,
                              Body body) {
  return ParallelRows(pool, StridedRows::Blocks(count, inner), kLanes * n,
                      [=](int64_t block) { body(StridedRows(block, n, inner)); });
}

// Runs `body(rows)` over `count` contiguous rows of length `n`, in whichever layout suits that
// length. `one_by_one` is for rows that differ in more than their values, and so cannot share a
// vector.
template <typename Body>
ffi::Future ForEachRow(ffi::ThreadPool& pool, int64_t count, int64_t n, Body body,
                       bool one_by_one = false) {
  if (one_by_one || n == 0 || n >= kMinLongRow) {
    return ParallelRows(pool, count, n, [=](int64_t row) { body(LongRow{row, n}); });
  }
  // Moving one element at a time makes a short row cost as much as a longer one.
  constexpr int64_t kGatherCost = 4;
  return ParallelRows(pool, CeilDiv(count, kLanes), kGatherCost * kLanes * n, [=](int64_t block) {
    const int64_t first = block * kLanes;
    body(ShortRows(first, std::min<int64_t>(kLanes, count - first), n));
  });
}

}  // namespace jprim
