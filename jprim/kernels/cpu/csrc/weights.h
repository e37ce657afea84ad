// Products with a layer's weights, which may be narrow, and may have been packed beforehand.
#pragma once

#include "epilogue.h"
#include "tiles.h"

namespace jprim {

// A matrix [k, n] of float32, bfloat16, float16 or int8.
struct Weights {
  enum Layout : int32_t {
    // [k, n]
    kRows,
    // [n, k]
    kColumns,
    // [n / kPanel, k, kPanel], with the last panel filled up.
    kPanels
  };

  const void* data;
  ffi::DataType type;
  Layout layout;
  // From one row, column or panel to the next.
  int64_t stride;

  // Whether a buffer holds such a matrix.
  static bool Fit(const ffi::AnyBuffer& buffer, int32_t layout, int64_t k, int64_t n);
  static Weights In(const ffi::AnyBuffer& buffer, int32_t layout, int64_t k, int64_t n);

  // Runs `body` with the address of an element. In panels, `column` must be the first of one.
  template <typename Body>
  JPRIM_INLINE void At(int64_t row, int64_t column, Body body) const {
    const int64_t offset = layout == kRows      ? row * stride + column
                           : layout == kColumns ? column * stride + row
                                                : column / kPanel * stride + row * kPanel;
    switch (type) {
      case ffi::BF16:
        return body(static_cast<const BFloat16*>(data) + offset);
      case ffi::F16:
        return body(static_cast<const Float16*>(data) + offset);
      case ffi::S8:
        return body(static_cast<const Int8*>(data) + offset);
      default:
        return body(static_cast<const float*>(data) + offset);
    }
  }

  Weights From(int64_t row, int64_t column) const {
    Weights rest = *this;
    At(row, column, [&](const void* first) { rest.data = first; });
    return rest;
  }

  // The first `k` rows and `n` columns as float32 panels. If they are not that, `room` gets a copy.
  Weights AsPanels(int64_t k, int64_t n, float* room) const;
};

// Up to this many rows, a product takes as long as reading its weights.
constexpr int64_t kFewRows = 4;
// The depth that keeps a panel, and a block of the left operand, in the cache.
constexpr int64_t kBlockDepth = 256;

// c = a @ b, or c += a @ b, where a is [m, k] and b is [k, n]. Neither a nor c may have picks.
struct WeightProduct {
  int64_t m, n, k;
  RowsOf<const float> a;
  Weights b;
  RowsOf<float> c;
  bool accumulates = false;
  // Whether the whole product has few rows. This, and not m, decides the order of the sums.
  bool has_few_rows = false;
  // From one element of a row of a to the next.
  int64_t a_step = 1;
  // A short epilogue, for a product that has more than a few rows. c starts at `column` of its y.
  const Epilogue* epilogue = nullptr;
  int64_t column = 0;
};

// Runs on the calling thread.
void MultiplyWeights(const WeightProduct& product);
// The same, where b is float32 panels that are at most about kBlockDepth deep.
void MultiplyPanels(const WeightProduct& product);

}  // namespace jprim
