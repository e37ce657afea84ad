// The one matrix product, for dense layers, convolutions, attention and recurrent layers.
#pragma once

#include "arithmetic.h"
#include "epilogue.h"
#include "weights.h"

namespace jprim {

// Up to this many rows, a product takes as long as reading its weights.
constexpr int64_t kFewRows = 4;

// Whether a product of `m` rows is better off reading its weights where they lie than copying them.
inline bool Streams(int64_t m, const Weights& b) {
  // Narrower panels take too little of each row of the weights.
  constexpr int64_t kMostRows = kLanes == 16 ? 32 : kFewRows;
  return m <= (b.layout == Weights::kRows && b.type == ffi::F32 ? kMostRows : kFewRows);
}

// A matrix of float32 or float64, as it lies.
template <typename Real>
struct FactorOf {
  RowsOf<const Real> stored;
  bool transposed = false;

  // As the right operand.
  operator Weights() const {
    return {stored.data, sizeof(Real) == 8 ? ffi::F64 : ffi::F32,
            transposed ? Weights::kColumns : Weights::kRows, stored.stride, stored.picks};
  }

  FactorOf From(int64_t row, int64_t column) const {
    return {transposed ? stored.From(column, row) : stored.From(row, column), transposed};
  }
};

// c = a @ b, or c += a @ b, where a is [m, k] and b is [k, n].
template <typename Real, typename Unit = Real>
struct ProductOf {
  int64_t m, n, k;
  FactorOf<Unit> a;
  Weights b;
  RowsOf<Real> c;
  bool accumulates = false;
  // Whether the whole product `Streams`. This, and not m or n, decides the order of the sums.
  bool streams = false;
  // Unless this is 0, the rows of a are rounded to integers of 8 or 16 bits. b must then hold
  // words.
  int32_t bits = 0;
  // What follows, where c starts at `column` of the epilogue's y.
  const Epilogue* epilogue = nullptr;
  int64_t column = 0;
  // For each row of a, once it has been rounded.
  const RoundedRow* rounded_rows = nullptr;
};

using Factor = FactorOf<float>;
using Product = ProductOf<float>;

// Each runs on the calling thread.
void Multiply(const Product& product);
void Multiply(const ProductOf<double>& product);
// For operands that are in the cache already: b is float32 panels, and a is read where it lies.
void MultiplyPanels(const Product& product);

// The `Extension`s that products may use. library.py sets them.
inline std::atomic<int32_t> usable_extensions{0};

}  // namespace jprim
