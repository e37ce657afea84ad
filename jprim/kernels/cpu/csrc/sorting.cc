// Stable sorts along the last axis: of values, and of positions by one key or several.

#include "sorting.h"

#include <numeric>

namespace jprim {
namespace {

using Positions = ffi::Buffer<ffi::S32>;
using PositionsOut = ffi::ResultBuffer<ffi::S32>;

// Sorting an element takes about as long as streaming so many.
constexpr int64_t kSortCost = 8;

template <typename K>
void SortRow(Team team, Ordering<K> ordering, const K* x, int64_t n, K* y) {
  const auto key_at = [=](int64_t i) JPRIM_BODY { return ordering.Key(x[i]); };
  const auto finish = [=](K* keys, int64_t size) {
    if (ordering.IsFloat()) {
      // A key does not tell one zero from another, nor one NaN.
      const auto [zeros, positives] = std::equal_range(keys, keys + size, K(0));
      K* nans = keys[size - 1] == kLargest<K> ? std::lower_bound(keys, keys + size, kLargest<K>)
                                              : keys + size;
      for (K* key = keys; key < zeros; ++key) *key ^= kLargest<K>;
      CopyThoseWith(K(0), ordering, x, zeros, positives - zeros);
      CopyThoseWith(kLargest<K>, ordering, x, nans, keys + size - nans);
    } else if (ordering.always) {
      for (int64_t i = 0; i < size; ++i) keys[i] ^= kSmallest<K>;
    }
  };
  if (n <= kBlock<K>) {
    for (int64_t i = 0; i < n; ++i) y[i] = key_at(i);
    SortBlock(y, n);
    return finish(y, n);
  }
  // Equal keys share a bucket, so only one looks for the zeros.
  const auto buckets = Deal(team, n, key_at, [](K key) { return key; }, kBlock<K>, y);
  if (buckets.empty()) finish(y, n);
  team.Run(buckets.size(), [&](int64_t i) {
    SortKeys(team.Alone(), y + buckets[i].begin, buckets[i].size);
    if (!*team.is_out_of_memory) finish(y + buckets[i].begin, buckets[i].size);
  });
}

ffi::Future Sort(ffi::ThreadPool pool, Reals x, RealsOut y) {
  const int64_t rows = OuterSize(x, 1), n = AxisFromEnd(x, 0);
  JPRIM_REQUIRE(HaveSize(rows * n, *y) && TypeOf(x) == TypeOf(y) && n <= kLargest<int32_t>);
  return WithOrdering(TypeOf(x), [&](auto ordering) {
    using K = KeyOf<decltype(ordering)>;
    return ForRows(pool, rows, n * kSortCost, /*shares_rows=*/true,
                   [&](Team team, int64_t begin, int64_t end) {
                     for (int64_t row = begin; row < end; ++row)
                       SortRow(team, ordering, DataOf<K>(x) + row * n, n, DataOf<K>(y) + row * n);
                   });
  });
}

// Sorts positions in one row by the first key, and those that it leaves tied by the next.
class PositionSorter {
 public:
  PositionSorter(const std::vector<Reals>& keys, int64_t start) : keys_(keys), start_(start) {}

  // `order` holds `n` rising positions, unless it `is_unset`, and they are then 0 to n - 1.
  void Sort(Team team, int32_t* order, int64_t n, size_t level = 0, bool is_unset = false) const {
    if (n <= kPositions && is_unset) std::iota(order, order + n, 0);
    if (n < 2 || level == keys_.size()) return;
    const auto by = [&](auto ordering) {
      using K = KeyOf<decltype(ordering)>;
      const auto key_of = [=, x = DataOf<K>(keys_[level]) + start_](int32_t position)
                              JPRIM_BODY { return ordering.Key(x[position]); };
      if (n <= kPositions) return SortTies(team, order, n, level + SortRoughly(order, n, key_of));
      const auto at = [](int64_t i) { return int32_t(i); };
      const auto buckets = is_unset ? Deal(team, n, at, key_of, kPositions, order)
                                    : DealInPlace(team, order, n, key_of, kPositions);
      if (!buckets) return;
      if (buckets->empty()) Sort(team, order, n, level + 1);
      team.Run(buckets->size(), [&](int64_t i) {
        Sort(team.Alone(), order + (*buckets)[i].begin, (*buckets)[i].size, level);
      });
    };
    WithOrdering(TypeOf(keys_[level]), by, [] {});
  }

 private:
  static constexpr int64_t kPositions = kBlock<int32_t>;

  // Sorts by as many of the keys' leading bits as fit in a word beside an index. A position that
  // is then tied with the one before is inverted. Returns whether all bits did fit.
  template <typename Key>
  __attribute__((noinline)) static bool SortRoughly(int32_t* order, int64_t n, Key key_of) {
    using K = decltype(key_of(0));
    K keys[kPositions];
    int32_t words[kPositions], before[kPositions];
    for (int64_t i = 0; i < n; ++i) keys[i] = key_of(before[i] = order[i]);
    const auto bounds = Bounds<K>::Of(0, n, [&](int64_t i) { return keys[i]; });
    const int index_bits = BitWidth(n - 1), shift = bounds.ShiftFor(31 - index_bits);
    for (int32_t i = 0; i < n; ++i) {
      const uint32_t leading = std::make_unsigned_t<K>(bounds.Above(keys[i])) >> shift;
      words[i] = leading << index_bits | i;
    }
    if (bounds.low != bounds.high) SortBlock(words, n);
    for (int64_t i = 0; i < n; ++i) {
      const bool is_tied = i > 0 && (words[i] ^ words[i - 1]) >> index_bits == 0;
      order[i] = before[words[i] & ((1 << index_bits) - 1)] ^ -int32_t(is_tied);
    }
    return shift == 0;
  }

  void SortTies(Team team, int32_t* order, int64_t n, size_t level) const {
    if (level == keys_.size()) {
      for (int64_t i = 0; i < n; ++i) order[i] ^= order[i] >> 31;
      return;
    }
    for (int64_t end = 1; end < n; ++end) {
      const int64_t begin = end - 1;
      for (; end < n && order[end] < 0; ++end) order[end] = ~order[end];
      if (end - begin > 1) Sort(team, order + begin, end - begin, level);
    }
  }

  const std::vector<Reals>& keys_;
  const int64_t start_;
};

ffi::Future Argsort(ffi::ThreadPool pool, ffi::RemainingArgs operands, PositionsOut order) {
  const int64_t rows = OuterSize(*order, 1), n = AxisFromEnd(*order, 0);
  std::vector<Reals> keys;
  for (size_t i = 0; i < operands.size(); ++i) {
    keys.push_back(operands.get<Reals>(i).value());
    const bool is_ordered =
        WithOrdering(TypeOf(keys[i]), [](auto) { return true; }, [] { return false; });
    JPRIM_REQUIRE(is_ordered && HaveSize(rows * n, keys[i]));
  }
  JPRIM_REQUIRE(!keys.empty() && n <= kLargest<int32_t>);
  return ForRows(
      pool, rows, 2 * n * kSortCost, /*shares_rows=*/true,
      [&](Team team, int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row)
          PositionSorter(keys, row * n).Sort(team, order->typed_data() + row * n, n, 0, true);
      });
}

// Each row of y is that of x, in the order that `Argsort` gave.
ffi::Future Reorder(ffi::ThreadPool pool, Reals x, Positions order, RealsOut y) {
  const int64_t rows = OuterSize(x, 1), n = AxisFromEnd(x, 0);
  JPRIM_REQUIRE(HaveSize(rows * n, order, *y) && TypeOf(x) == TypeOf(y));
  return WithOrdering(TypeOf(x), [&](auto ordering) {
    using K = KeyOf<decltype(ordering)>;
    const K* from = DataOf<K>(x);
    K* to = DataOf<K>(y);
    const int32_t* positions = order.typed_data();
    return ParallelPieces(pool, rows, n, 2, [=](int64_t row, int64_t begin, int64_t end) {
      for (int64_t i = row * n + begin; i < row * n + end; ++i)
        to[i] = from[row * n + std::min<uint32_t>(positions[i], n - 1)];
    });
  });
}

JPRIM_KERNEL(sort, Sort, WithPool().Arg<Reals>().Ret<Reals>());
JPRIM_KERNEL(argsort, Argsort, WithPool().RemainingArgs().Ret<Positions>());
JPRIM_KERNEL(reorder, Reorder, WithPool().Arg<Reals>().Arg<Positions>().Ret<Reals>());

}  // namespace
}  // namespace jprim
