// Sorts a row of any length. A long one is first dealt into buckets by the keys' leading bits.
//
// Each deal narrows a bucket's range of keys by 9 bits or more, or leaves a small share of the row
// in it. So no input takes more than a few deals.
#pragma once

#include <optional>

#include "bitonic.h"

namespace jprim {

// The threads that work on one row.
struct Team {
  // Null for the calling thread alone.
  ffi::ThreadPool* pool;
  std::atomic<bool>* is_out_of_memory;

  Team Alone() const { return {nullptr, is_out_of_memory}; }
  int64_t Size() const { return pool ? Threads(*pool) : 1; }
  void Run(int64_t count, const std::function<void(int64_t)>& task) const {
    if (pool) return RunAndWait(*pool, count, task);
    for (int64_t i = 0; i < count; ++i) task(i);
  }
  template <typename T>
  std::unique_ptr<T[]> Scratch(int64_t count) const {
    std::unique_ptr<T[]> scratch(new (std::nothrow) T[count]);
    if (!scratch) *is_out_of_memory = true;
    return scratch;
  }
};

// Runs `body(team, begin, end)` over ranges of rows. If it `shares_rows` among a team, a few long
// ones get all threads in turn.
inline ffi::Future ForRows(ffi::ThreadPool& pool, int64_t rows, int64_t row_cost, bool shares_rows,
                           const std::function<void(Team, int64_t, int64_t)>& body) {
  std::atomic<bool> is_out_of_memory{false};
  const Team team{&pool, &is_out_of_memory};
  if (shares_rows && rows < 2 * Threads(pool) && row_cost >= 4 * kElementsPerTask) {
    body(team, 0, rows);
  } else if (row_cost > 0) {
    const Phase phase = InRanges(
        rows, row_cost, [&](int64_t begin, int64_t end) { body(team.Alone(), begin, end); });
    team.Run(phase.count, phase.task);
  }
  return is_out_of_memory ? OutOfMemory() : RunTasks(pool, 0, nullptr);
}

inline int BitWidth(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// The least and the largest of some keys.
template <typename K>
struct Bounds {
  template <typename KeyAt>
  static Bounds Of(int64_t begin, int64_t end, KeyAt key_at) {
    K low = kLargest<K>, high = kSmallest<K>;
    for (int64_t i = begin; i < end; ++i) {
      const K key = key_at(i);
      low = key < low ? key : low, high = key > high ? key : high;
    }
    return {low, high};
  }
  JPRIM_INLINE uint64_t Above(K key) const {
    return uint64_t(int64_t(key)) - uint64_t(int64_t(low));
  }
  // How far `Above` must be shifted to fit in so many bits.
  int ShiftFor(int bits) const { return std::max(BitWidth(Above(high)) - bits, 0); }

  K low, high;
};

// Runs `body(i, indices[i])`. The indices are loaded ahead, since a processor that does not guess
// past stores would otherwise take each turn only when the last had its address.
template <typename Body>
JPRIM_INLINE void ForEachIndex(const uint32_t* indices, int64_t count, Body body) {
  constexpr int kAhead = 8;
  int64_t i = 0;
  for (; i + kAhead <= count; i += kAhead) {
    uint64_t loaded[kAhead];
#pragma GCC unroll 8
    for (int j = 0; j < kAhead; ++j) {
      loaded[j] = indices[i + j];
      asm volatile("" : "+r"(loaded[j]) : : "memory");
    }
#pragma GCC unroll 8
    for (int j = 0; j < kAhead; ++j) body(i + j, loaded[j]);
  }
  for (; i < count; ++i) body(i, indices[i]);
}

// Deals `n` items into `out`, with equal keys in their old order, and returns the buckets. Returns
// none if all keys are equal, and then only copies the items.
template <typename Item, typename ItemAt, typename Key>
std::vector<Range> Deal(Team team, int64_t n, ItemAt item_at, Key key_of, int64_t block,
                        Item* out) {
  using K = decltype(key_of(Item{}));
  const int64_t chunks = std::clamp<int64_t>(n / (kElementsPerTask / 4), 1, team.Size());
  const auto chunk = [=](int64_t i) { return i * n / chunks; };
  const auto key_at = [=](int64_t i) JPRIM_BODY { return key_of(item_at(i)); };
  std::vector<Bounds<K>> each(chunks);
  team.Run(chunks, [&](int64_t i) { each[i] = Bounds<K>::Of(chunk(i), chunk(i + 1), key_at); });
  Bounds<K> all = each[0];
  for (const auto& own : each) all = {std::min(all.low, own.low), std::max(all.high, own.high)};
  if (all.low == all.high) {
    for (int64_t i = 0; i < n; ++i) out[i] = item_at(i);
    return {};
  }

  const int shift = all.ShiftFor(std::clamp(BitWidth(n) - 4, 9, 14));
  const int64_t bins = (all.Above(all.high) >> shift) + 1;
  // The bins of a few items are found first, in a loop that can be vectorised.
  constexpr int64_t kAtOnce = 256;
  const auto for_each_run = [&](int64_t i, auto body) JPRIM_BODY {
    Item items[kAtOnce];
    uint32_t found[kAtOnce];
    const Bounds<K> bounds = all;
    for (int64_t begin = chunk(i), end = chunk(i + 1); begin < end; begin += kAtOnce) {
      const int64_t size = std::min(kAtOnce, end - begin);
      for (int64_t j = 0; j < size; ++j) {
        items[j] = item_at(begin + j);
        found[j] = std::make_unsigned_t<K>(bounds.Above(key_at(begin + j))) >> shift;
      }
      body(items, found, size);
    }
  };
  std::vector<uint32_t> counts(chunks * bins);
  team.Run(chunks, [&](int64_t i) {
    for_each_run(i, [own = &counts[i * bins]](Item*, uint32_t* found, int64_t size) JPRIM_BODY {
      ForEachIndex(found, size, [=](int64_t, uint32_t bin) JPRIM_BODY { ++own[bin]; });
    });
  });

  // Neighbouring bins share a bucket, since writing to many places at once is slow.
  const int64_t capacity = std::max(block, n / 512);
  std::vector<Range> buckets{{0, 0}};
  std::vector<uint16_t> bucket_of(bins);
  for (int64_t bin = 0; bin < bins; ++bin) {
    int64_t size = 0;
    for (int64_t i = 0; i < chunks; ++i) size += counts[i * bins + bin];
    const Range last = buckets.back();
    if (size && last.size && last.size + size > capacity)
      buckets.push_back({last.begin + last.size, 0});
    buckets.back().size += size;
    bucket_of[bin] = buckets.size() - 1;
  }
  team.Run(chunks, [&](int64_t i) {
    std::vector<uint32_t> ends;
    for (const Range& bucket : buckets) ends.push_back(bucket.begin);
    for (int64_t earlier = 0; earlier < i; ++earlier) {
      for (int64_t bin = 0; bin < bins; ++bin) ends[bucket_of[bin]] += counts[earlier * bins + bin];
    }
    for_each_run(i, [out, end = ends.data(), bucket = bucket_of.data()](
                        Item* items, uint32_t* found, int64_t size) JPRIM_BODY {
      ForEachIndex(found, size,
                   [=](int64_t j, uint32_t bin) JPRIM_BODY { found[j] = bucket[bin]; });
      ForEachIndex(found, size,
                   [=](int64_t j, uint32_t which) JPRIM_BODY { found[j] = end[which]++; });
      ForEachIndex(found, size,
                   [=](int64_t j, uint32_t place) JPRIM_BODY { out[place] = items[j]; });
    });
  });
  return buckets;
}

// `Deal`, for items that are already where they are to end up.
template <typename Item, typename Key>
std::optional<std::vector<Range>> DealInPlace(Team team, Item* items, int64_t n, Key key_of,
                                              int64_t block) {
  const auto copy = team.Scratch<Item>(n);
  if (!copy) return std::nullopt;
  std::copy_n(items, n, copy.get());
  return Deal(team, n, [from = copy.get()](int64_t i) { return from[i]; }, key_of, block, items);
}

template <typename K>
void SortKeys(Team team, K* keys, int64_t n) {
  if (n <= kBlock<K>) return SortBlock(keys, n);
  const auto buckets = DealInPlace(team, keys, n, [](K key) { return key; }, kBlock<K>);
  for (const Range& bucket : buckets.value_or(std::vector<Range>{}))
    SortKeys(team, keys + bucket.begin, bucket.size);
}

// Writes the elements whose key is `key`, in their order in `x`, to the `count` places at `out`.
template <typename K>
void CopyThoseWith(K key, Ordering<K> ordering, const K* x, K* out, int64_t count) {
  for (int64_t found = 0; found < count; ++x) {
    out[found] = *x;
    found += ordering.Key(*x) == key;
  }
}

}  // namespace jprim
