// Sorts a block of integers with Batcher's bitonic network. Its time does not depend on the data.
//
// The block is a column of vectors, and counts down each lane in turn. So nearly every comparison
// is between two whole vectors, and only a few are across the lanes of one.
#pragma once

#include "keys.h"

namespace jprim {

// A block stays in the first-level cache. Few processors have a minimum for 64 bits.
template <typename K>
constexpr int64_t kBlock = sizeof(K) == 8 ? 1024 : 4096;

namespace bitonic {

// So many vectors are held in registers.
constexpr int kHeld = 8;

template <typename V>
JPRIM_INLINE void Order(V& low, V& high) {
  const V least = low < high ? low : high;
  high = low < high ? high : low;
  low = least;
}

template <int kCount, typename V>
JPRIM_INLINE void MergeHeld(V* v) {
  if constexpr (kCount > 1) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount / 2; ++i) Order(v[i], v[i + kCount / 2]);
    MergeHeld<kCount / 2>(v), MergeHeld<kCount / 2>(v + kCount / 2);
  }
}

template <int kCount, typename V>
JPRIM_INLINE void SortHeld(V* v) {
  if constexpr (kCount > 1) {
    SortHeld<kCount / 2>(v), SortHeld<kCount / 2>(v + kCount / 2);
#pragma GCC unroll 4
    for (int i = 0; i < kCount / 2; ++i) Order(v[i], v[kCount - 1 - i]);
    MergeHeld<kCount / 2>(v), MergeHeld<kCount / 2>(v + kCount / 2);
  }
}

// Applies `step` to kCount vectors that lie `stride` apart.
template <int kCount, typename V, typename Step>
JPRIM_INLINE void Holding(V* first, int64_t stride, Step step) {
  V held[kCount];
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) held[i] = first[i * stride];
  step(held);
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) first[i * stride] = held[i];
}

// Sorts a bitonic run of `length` vectors. A `direction` of -1 goes backwards.
template <typename V>
void Merge(V* first, int64_t direction, int64_t length) {
  for (int64_t run = length; run > 1;) {
    const auto pass = [&](auto count) JPRIM_BODY {
      const int64_t stride = run / count;
      for (int64_t start = 0; start < length; start += run) {
        for (int64_t i = start; i < start + stride; ++i) {
          Holding<count>(first + i * direction, stride * direction,
                         [=](V* v) JPRIM_BODY { MergeHeld<count>(v); });
        }
      }
      run = stride;
    };
    if (run >= 8)
      pass(std::integral_constant<int, 8>{});
    else if (run == 4)
      pass(std::integral_constant<int, 4>{});
    else
      pass(std::integral_constant<int, 2>{});
  }
}

template <typename V, size_t... kLane>
JPRIM_INLINE V HasBit(int bit, std::index_sequence<kLane...>) {
  using K = std::decay_t<decltype(V{}[0])>;
  return (V{K(kLane)...} & K(bit)) != 0;
}

// The steps of a merge that compare lanes kDistance and less apart.
template <int kDistance, typename V, size_t... kLane>
JPRIM_INLINE V MergeLanes(V x, std::index_sequence<kLane...> lanes) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    V other{x[kLane ^ kDistance]...};
    Order(x, other);
    return MergeLanes<kDistance / 2>(HasBit<V>(kDistance, lanes) ? other : x, lanes);
  }
}

// Merges the runs of kRun / 2 lanes in pairs, and so on. A run that is to fall is held inverted.
template <int kRun, typename K>
void MergeAcross(KeyVector<K>* block, int64_t count) {
  using V = KeyVector<K>;
  if constexpr (kRun <= kKeyLanes<K>) {
    constexpr auto kAll = std::make_index_sequence<kKeyLanes<K>>{};
    const V flips = HasBit<V>(kRun / 2, kAll) ^ HasBit<V>(kRun, kAll);
    for (int64_t i = 0; i < count; ++i) block[i] = MergeLanes<kRun / 2>(block[i] ^ flips, kAll);
    Merge(block, 1, count);
    MergeAcross<2 * kRun, K>(block, count);
  }
}

}  // namespace bitonic

template <typename K>
__attribute__((noinline)) void SortBlock(K* keys, int64_t n) {
  using namespace bitonic;
  using V = KeyVector<K>;
  if (n <= 12) {
    for (int64_t i = 1; i < n; ++i) {
      K moving = keys[i];
      for (int64_t j = 0; j < i; ++j) Order(keys[j], moving);
      keys[i] = moving;
    }
    return;
  }
  V block[kBlock<K> / kKeyLanes<K>];
  int64_t count = kHeld;
  while (count * kKeyLanes<K> < n) count *= 2;
  std::fill(block + n / kKeyLanes<K>, block + count, V{} + kLargest<K>);
  std::memcpy(block, keys, n * sizeof(K));

  const V odd_lanes = HasBit<V>(1, std::make_index_sequence<kKeyLanes<K>>{});
  for (int64_t length = kHeld; length <= count; length *= 2) {
    for (int64_t start = 0; start < count; start += length) {
      const int64_t direction = start & length ? -1 : 1;
      V* first = block + (direction > 0 ? start : start + length - 1);
      if (length > kHeld) {
        Merge(first, direction, length);
      } else {
        Holding<kHeld>(first, direction, [=](V* v) JPRIM_BODY {
#pragma GCC unroll 8
          for (int i = 0; i < kHeld; ++i) v[i] ^= odd_lanes;
          SortHeld<kHeld>(v);
        });
      }
    }
  }
  MergeAcross<2, K>(block, count);
  for (int64_t lane = 0; lane * count < n; ++lane) {
    const int64_t size = std::min(count, n - lane * count);
#pragma GCC unroll 4
    for (int64_t i = 0; i < size; ++i) keys[lane * count + i] = block[i][lane];
  }
}

}  // namespace jprim
