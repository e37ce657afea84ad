// Rows of a matrix, and their copy into panels. A product reads its right operand as panels, which
// are as wide as its tile of sums.
#pragma once

#include <utility>

#include "loops.h"
#include "parallel.h"

namespace jprim {

// A tile takes 24 of 32 vector registers, or 12 of 16.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileRows = 8, kTileVectors = 3;
#else
constexpr int kTileRows = 6, kTileVectors = 2;
#endif
constexpr int kPanel = kTileVectors * kLanes;

// A matrix with contiguous rows. `picks`, if there are any, say which rows of `data` it has.
template <typename T>
struct RowsOf {
  T* data;
  int64_t stride;
  const int64_t* picks = nullptr;

  T* operator[](int64_t row) const { return data + (picks ? picks[row] : row) * stride; }

  RowsOf From(int64_t row, int64_t column) const {
    if (picks) return {data + column, stride, picks + row};
    return {data + row * stride + column, stride};
  }
  operator RowsOf<const float>() const { return {data, stride, picks}; }
};

template <typename T>
constexpr int kFloatsIn = sizeof(T) / sizeof(float);

// For copying rows of another type.
template <typename T>
RowsOf<const float> AsFloats(RowsOf<const T> rows) {
  return {reinterpret_cast<const float*>(rows.data), rows.stride * kFloatsIn<T>, rows.picks};
}

// Sets each row to `values`, or else to zeros.
inline void FillRows(RowsOf<float> rows, int64_t count, int64_t width,
                     const float* values = nullptr) {
  for (int64_t i = 0; i < count; ++i) {
    ForEachVector(0, width, [row = rows[i], values](auto at) JPRIM_BODY {
      at.Store(row, values ? at.Load(values) : Vec{});
    });
  }
}

inline bool AreFinite(RowsOf<const float> rows, int64_t count, int64_t width) {
  Vec zeros{};
  for (int64_t i = 0; i < count; ++i) {
    ForEachVector(0, width, [&, row = rows[i]](auto at) JPRIM_BODY { zeros += at.Load(row) * 0; });
  }
  return AreAllZero(zeros);
}

// Exchanges the odd runs of kRun lanes in `low` with the even runs in `high`.
template <int kRun, size_t... kLane>
JPRIM_INLINE void Exchange(Vec& low, Vec& high, std::index_sequence<kLane...>) {
#if defined(__clang__)
#define JPRIM_SHUFFLE(...) __builtin_shufflevector(low, high, __VA_ARGS__)
#else
#define JPRIM_SHUFFLE(...) __builtin_shuffle(low, high, Ints{__VA_ARGS__})
#endif
  const Vec even = JPRIM_SHUFFLE((kLane & kRun ? kLanes + kLane - kRun : kLane)...);
  high = JPRIM_SHUFFLE((kLane & kRun ? kLanes + kLane : kLane + kRun)...);
  low = even;
#undef JPRIM_SHUFFLE
}

template <int kRun = kLanes / 2>
JPRIM_INLINE void Transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kRun))
      Exchange<kRun>(square[i], square[i + kRun], std::make_index_sequence<kLanes>());
  }
  if constexpr (kRun > 1) Transpose<kRun / 2>(square);
}

// Copies `count` rows of `width` elements into panels of shape [count, kWidth].
template <int kWidth, typename T>
void PackRows(RowsOf<const T> rows, int64_t count, int64_t width, float* panels) {
  constexpr int64_t kRowsAhead = 8;
  for (int64_t i = 0; i < count; ++i) {
    const T *row = rows[i], *later = rows[std::min(i + kRowsAhead, count - 1)];
    float* packed = panels + i * kWidth;
    int64_t column = 0;
    for (; column + kWidth <= width; column += kWidth, packed += count * kWidth) {
      for (int j = 0; j < kWidth; j += kLanes) {
        __builtin_prefetch(later + column + j);
        Full{j}.Store(packed, Full{j}.Load(row + column));
      }
    }
    ForEachVector(0, width - column, [=](auto at) JPRIM_BODY {
      Full{at.offset}.Store(packed, at.Load(row + column));
    });
  }
}

// The same panels, from the transposed matrix. Columns past the end repeat the last one.
template <typename T>
void PackColumns(RowsOf<const T> columns, int64_t count, int64_t width, float* panels) {
  for (int64_t first = 0; first < width; first += kLanes) {
    const T *sources[kLanes], *later[kLanes];
    for (int j = 0; j < kLanes; ++j) {
      sources[j] = columns[std::min(first + j, width - 1)];
      later[j] = columns[std::min(first + kLanes + j, width - 1)];
    }
    float* packed = panels + first / kPanel * count * kPanel + first % kPanel;
    ForEachVector(0, count, [&](auto at) JPRIM_BODY {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) {
        at.Prefetch(later[j]);
        square[j] = at.Load(sources[j]);
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (at.offset + i < count) Full{(at.offset + i) * kPanel}.Store(packed, square[i]);
      }
    });
  }
}

inline void PackColumns(RowsOf<const double> columns, int64_t count, int64_t width, float* panels) {
  constexpr int kWidth = kPanel / 2;
  for (int64_t j = 0; j < RoundUp(width, kLanes / 2); ++j) {
    const double* column = columns[std::min(j, width - 1)];
    float* packed = panels + j / kWidth * count * kPanel + j % kWidth * 2;
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(packed + i * kPanel, column + i, sizeof(double));
  }
}

}  // namespace jprim
