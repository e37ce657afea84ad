// The largest elements of a row, those of given ranks, and the position of an extreme.

#include <cmath>

#include "sorting.h"

namespace jprim {
namespace {

using Positions = ffi::Buffer<ffi::S32>;
using PositionsOut = ffi::ResultBuffer<ffi::S32>;

constexpr int64_t kPiece = 128;
constexpr int64_t kColumns = 1024;

template <typename K, typename KeyAt>
JPRIM_INLINE K Largest(int64_t begin, int64_t end, KeyAt key_at) {
  K largest = kSmallest<K>;
  for (int64_t i = begin; i < end; ++i) largest = std::max(largest, key_at(i));
  return largest;
}

// Skips from `begin` over the whole vectors in which `holds` is nowhere true.
template <typename K, typename Holds>
JPRIM_INLINE int64_t Skip(const K* x, int64_t begin, int64_t end, Holds holds) {
  constexpr int64_t kStep = kKeyLanes<K>;
  for (; begin + 2 * kStep <= end; begin += 2 * kStep) {
    const Bits either = (Bits)(holds(LoadKeys(x + begin)) | holds(LoadKeys(x + begin + kStep)));
    // This is `either != 0`, for which GCC would use a masked load.
    if (Any((Ints)(either | -either) >> 31)) break;
  }
  return begin;
}

template <typename K>
struct __attribute__((packed)) Candidate {
  K key;
  int32_t position;

  bool operator<(const Candidate& other) const {
    return key != other.key ? key > other.key : position < other.position;
  }
};

// Keeps the elements that beat the k-th best so far, and finds that again whenever `room` fills.
template <typename K>
void TopOfRow(Ordering<K> ordering, const K* x, int64_t n, int64_t k, Candidate<K>* kept,
              int64_t room, K* values, int32_t* positions) {
  const auto key_at = [=](int64_t i) JPRIM_BODY { return ordering.Total(x[i]); };
  int64_t count = 0;
  for (; count < k; ++count) kept[count] = {key_at(count), int32_t(count)};
  K bar = std::max_element(kept, kept + k)->key;
  for (int64_t i = k; i < n;) {
    i = Skip(x, i, n, [=](auto bits) JPRIM_BODY {
      // Zero unless above the bar, and again without a masked load.
      const auto keys = ordering.Total(bits), bars = decltype(bits){} + bar;
      return (keys > bars ? keys : bars) ^ bars;
    });
    for (const int64_t end = std::min(i + 2 * kKeyLanes<K>, n); i < end; ++i) {
      kept[count] = {key_at(i), int32_t(i)};
      count += key_at(i) > bar;
    }
    if (count + 2 * kKeyLanes<K> >= room) {
      std::nth_element(kept, kept + k - 1, kept + count);
      count = k, bar = kept[k - 1].key;
    }
  }
  std::nth_element(kept, kept + k - 1, kept + count);
  std::sort(kept, kept + k);
  for (int64_t i = 0; i < k; ++i) positions[i] = kept[i].position, values[i] = x[positions[i]];
}

ffi::Future TopK(ffi::ThreadPool pool, Reals x, RealsOut values, PositionsOut positions) {
  const int64_t rows = OuterSize(x, 1), n = AxisFromEnd(x, 0), k = AxisFromEnd(*values, 0);
  JPRIM_REQUIRE(HaveSize(rows * k, *values, *positions) && TypeOf(x) == TypeOf(values));
  JPRIM_REQUIRE(0 < k && k <= n && n <= kLargest<int32_t>);
  return WithOrdering(TypeOf(x), [&](auto ordering) {
    using K = KeyOf<decltype(ordering)>;
    return ForRows(pool, rows, n + 32 * k, /*shares_rows=*/false,
                   [&](Team team, int64_t begin, int64_t end) {
                     const int64_t room = 2 * k + 2 * kKeyLanes<K>;
                     const auto kept = team.Scratch<Candidate<K>>(room);
                     for (int64_t row = begin; kept && row < end; ++row) {
                       TopOfRow(ordering, DataOf<K>(x) + row * n, n, k, kept.get(), room,
                                DataOf<K>(values) + row * k, positions->typed_data() + row * k);
                     }
                   });
  });
}

// Some keys of a row: those of the ranks from `first` on.
template <typename K>
struct Ranked {
  K* keys;
  int64_t first, size;
};

// As Floyd and Rivest do, brackets two ranks by a sample, and moves the keys in the bracket to
// `out`. Returns those, or nothing if the bracket has missed.
template <typename K, typename KeyAt>
std::optional<Ranked<K>> Narrowed(KeyAt key_at, int64_t n, int64_t low, int64_t high, K* out) {
  K sample[kBlock<K>];
  const int64_t count = std::min<int64_t>(1 << (2 * BitWidth(n) / 3), kBlock<K>);
  for (int64_t i = 0; i < count; ++i) sample[i] = key_at(i * n / count);
  SortBlock(sample, count);
  const int64_t margin = 1.3 * std::sqrt(count), from = low * count / n - margin,
                to = high * count / n + margin;
  const K least = from < 0 ? kSmallest<K> : sample[from];
  const K most = to >= count ? kLargest<K> : sample[to];
  using Unsigned = std::make_unsigned_t<K>;
  int64_t below = 0, kept = 0;
  for (int64_t begin = 0; begin < n; begin += kPiece) {
    K keys[kPiece];
    Unsigned is_inside[kPiece], count_below = 0;
    const int64_t size = std::min(kPiece, n - begin);
    for (int64_t i = 0; i < size; ++i) {
      keys[i] = key_at(begin + i);
      count_below += keys[i] < least;
      is_inside[i] = (keys[i] >= least) & (keys[i] <= most);
    }
    below += count_below;
#pragma GCC unroll 4
    for (int64_t i = 0; i < size; ++i) out[kept] = keys[i], kept += is_inside[i];
  }
  if (low < below || high >= below + kept) return std::nullopt;
  return Ranked<K>{out, below, kept};
}

// Sorted keys that include those of the ranks `low` and `high`.
template <typename K, typename KeyAt>
Ranked<K> Around(Team team, KeyAt key_at, int64_t n, int64_t low, int64_t high, K* scratch) {
  constexpr int64_t kFew = 512;
  std::optional<Ranked<K>> found;
  if (n > kFew) found = Narrowed(key_at, n, low, high, scratch);
  for (int64_t before = n; found && found->size > 2 * kFew && found->size <= before / 2;) {
    const Ranked<K> last = *found;
    before = last.size;
    found = Narrowed([=](int64_t i) { return scratch[i]; }, last.size, low - last.first,
                     high - last.first, scratch);
    if (found) found->first += last.first;
  }
  if (!found) {
    for (int64_t i = 0; i < n; ++i) scratch[i] = key_at(i);
    found = {scratch, 0, n};
  }
  SortKeys(team, found->keys, found->size);
  return *found;
}

// The elements that a stable sort of a row would put at pairs of ranks. NaN if the row has one.
template <typename K>
void SelectInRow(Team team, Ordering<K> ordering, const K* x, int64_t n, const int32_t* ranks,
                 int64_t count, K* scratch, K* y) {
  const auto key_at = [=](int64_t i) JPRIM_BODY { return ordering.Key(x[i]); };
  const auto magnitude_at = [=](int64_t i) JPRIM_BODY { return K(x[i] & kLargest<K>); };
  if (Largest<K>(0, n, magnitude_at) > ordering.infinity)
    return (void)std::fill_n(y, count, kLargest<K>);
  const auto rank = [=](int64_t i) { return std::clamp<int64_t>(ranks[i], 0, n - 1); };
  Ranked<K> sorted{scratch, 0, 0};
  K *zeros = nullptr, *positives = nullptr;
  for (int64_t i = 0; i < count; ++i) {
    if (rank(i) < sorted.first || rank(i) >= sorted.first + sorted.size) {
      const auto [low, high] = std::minmax({rank(i), rank(i ^ 1)});
      // Many ranks are found sooner by one sort.
      const bool is_few = count <= 6;
      sorted = Around(team, key_at, n, is_few ? low : 0, is_few ? high : n - 1, scratch);
      // Zeros and subnormals tie, so they keep their order in the row.
      std::tie(zeros, positives) = std::equal_range(sorted.keys, sorted.keys + sorted.size, K(0));
      CopyThoseWith(K(0), ordering, x, zeros, positives - zeros);
    }
    const K* key = sorted.keys + (rank(i) - sorted.first);
    y[i] = zeros <= key && key < positives ? *key : ordering.Total(*key);
  }
}

// x is [..., rows, n] of floats, and the ranks are [..., count]. y is [..., rows, count].
ffi::Future Select(ffi::ThreadPool pool, Reals x, Positions ranks, RealsOut y) {
  const int64_t rows = OuterSize(x, 1), n = AxisFromEnd(x, 0), count = AxisFromEnd(ranks, 0);
  const int64_t rows_in_group = AxisFromEnd(x, 1);
  JPRIM_REQUIRE(HaveSize(rows * count, *y) && HaveSize(OuterSize(x, 2) * count, ranks));
  JPRIM_REQUIRE(TypeOf(x) == TypeOf(y) && count % 2 == 0 && 0 < n && n <= kLargest<int32_t>);
  return WithOrdering(TypeOf(x), [&](auto ordering) {
    using K = KeyOf<decltype(ordering)>;
    return ForRows(pool, rows, 4 * n, /*shares_rows=*/false,
                   [&](Team team, int64_t begin, int64_t end) {
                     const auto scratch = team.Scratch<K>(n);
                     for (int64_t row = begin; scratch && row < end; ++row) {
                       SelectInRow(team, ordering, DataOf<K>(x) + row * n, n,
                                   ranks.typed_data() + row / rows_in_group * count, count,
                                   scratch.get(), DataOf<K>(y) + row * count);
                     }
                   });
  });
}

// The first NaN is the extreme in either direction.
template <typename K>
struct Extreme {
  template <typename V>
  JPRIM_INLINE V Key(V bits) const {
    return ordering.IsNan(bits) ? V(V{} + kLargest<K>) : V(ordering.Key(bits) ^ inversion);
  }

  // In any type, the extreme has the least or the largest bits, taken with a sign or without.
  JPRIM_INLINE K Best(const K* x, int64_t n) const {
    using Unsigned = std::make_unsigned_t<K>;
    K low = x[0], high = x[0];
    Unsigned least = x[0], most = x[0];
#pragma GCC unroll 4
    for (int64_t i = 0; i < n; ++i) {
      low = x[i] < low ? x[i] : low, high = x[i] > high ? x[i] : high;
      const Unsigned bits = x[i];
      least = bits < least ? bits : least, most = bits > most ? bits : most;
    }
    return std::max({Key(low), Key(high), Key(K(least)), Key(K(most))});
  }

  int64_t InRow(const K* x, int64_t n) const {
    constexpr int64_t kAtOnce = 2048;
    K best = Key(x[0]);
    int64_t place = 0;
    for (int64_t begin = 0; begin < n; begin += kAtOnce) {
      const K found = Best(x + begin, std::min(kAtOnce, n - begin));
      if (found > best) best = found, place = begin;
    }
    place = Skip(x, place, n, [&](auto bits) JPRIM_BODY { return Key(bits) == best; });
    while (Key(x[place]) != best) ++place;
    return place;
  }

  // For at most kColumns columns, whose rows lie `stride` apart.
  void InColumns(const K* x, int64_t n, int64_t stride, int64_t columns, int32_t* y) const {
    const Extreme self = *this;
    K best[kColumns];
    int32_t places[kColumns];
    for (int64_t j = 0; j < columns; ++j) best[j] = self.Key(x[j]), places[j] = 0;
    for (int32_t i = 1; i < n; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        const K key = self.Key(x[i * stride + j]);
        places[j] = key > best[j] ? i : places[j];
        best[j] = key > best[j] ? key : best[j];
      }
    }
    std::copy_n(places, columns, y);
  }

  Ordering<K> ordering;
  K inversion;
};

// x is [..., n, inner], and y is [..., inner].
ffi::Future ArgExtreme(ffi::ThreadPool pool, Reals x_buffer, bool is_least, PositionsOut y_buffer) {
  const int64_t outer = OuterSize(x_buffer, 2), n = AxisFromEnd(x_buffer, 1),
                inner = AxisFromEnd(x_buffer, 0);
  JPRIM_REQUIRE(HaveSize(outer * inner, *y_buffer) && 0 < n && n <= kLargest<int32_t>);
  int32_t* y = y_buffer->typed_data();
  return WithOrdering(TypeOf(x_buffer), [&](auto ordering) {
    using K = KeyOf<decltype(ordering)>;
    const K* x = DataOf<K>(x_buffer);
    const Extreme<K> extreme{ordering, K(-is_least)};
    if (inner == 1)
      return ParallelRows(pool, outer, n,
                          [=](int64_t row) { y[row] = extreme.InRow(x + row * n, n); });
    const int64_t step = EvenStep(inner,
                                  outer < Threads(pool)
                                      ? std::clamp(inner / Threads(pool), kPiece, kColumns)
                                      : kColumns,
                                  16),
                  pieces = CeilDiv(inner, step);
    return ParallelRows(pool, outer * pieces, n * step, [=](int64_t i) {
      const Range columns = Piece(i % pieces, step, inner);
      extreme.InColumns(x + i / pieces * n * inner + columns.begin, n, inner, columns.size,
                        y + i / pieces * inner + columns.begin);
    });
  });
}

JPRIM_KERNEL(top_k, TopK, WithPool().Arg<Reals>().Ret<Reals>().Ret<Positions>());
JPRIM_KERNEL(select, Select, WithPool().Arg<Reals>().Arg<Positions>().Ret<Reals>());
JPRIM_KERNEL(arg_extreme, ArgExtreme,
             WithPool().Arg<Reals>().Attr<bool>("is_least").Ret<Positions>());

}  // namespace
}  // namespace jprim
