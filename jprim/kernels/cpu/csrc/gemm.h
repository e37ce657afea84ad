// The one matrix product, which serves dense layers, convolutions and attention.
#pragma once

#include <algorithm>
#include <optional>

#include "column_sums.h"

namespace jprim {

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

// Sets each row to `values`, or else to zeros.
inline void FillRows(RowsOf<float> rows, int64_t count, int64_t width,
                     const float* values = nullptr) {
  for (int64_t i = 0; i < count; ++i) {
    ForEachVector(0, width, [row = rows[i], values](auto at) JPRIM_BODY {
      at.Store(row, values ? at.Load(values) : Vec{});
    });
  }
}

struct Factor {
  RowsOf<const float> stored;
  bool transposed = false;

  Factor From(int64_t row, int64_t column) const {
    return {transposed ? stored.From(column, row) : stored.From(row, column), transposed};
  }
};

// c = a @ b + bias, or c += a @ b, where a is [m, k] and b is [k, n].
struct Product {
  int64_t m, n, k;
  Factor a, b;
  RowsOf<float> c;
  bool accumulates = false;
  const float* bias = nullptr;
};

// Runs on the calling thread. The bits of an element of c do not depend on m or n.
void Multiply(const Product& product);

struct Range {
  int64_t begin, size;
};

// Piece `i` of a run that is cut every `step` elements.
constexpr Range Piece(int64_t i, int64_t step, int64_t total) {
  const int64_t begin = std::min(i * step, total);
  return {begin, std::min(step, total - begin)};
}

// Cuts `count` products of one shape into tasks, each a block of one result. Where the results are
// too small to keep threads busy, as a weight's gradient may be, it cuts k into parts too.
class Tasks {
 public:
  static constexpr int64_t kMaxRows = 1008;

  struct Task {
    int64_t product;
    Range rows, columns, depth;
  };

  // A result may be the sum of several products, its `terms`. Then k is left whole.
  Tasks(int64_t count, int64_t m, int64_t n, int64_t k, std::optional<int64_t> terms = {});

  // Runs `body(task, results)`. That must set the task's block, in an array laid out like
  // `results`.
  template <typename Body>
  ffi::Future Run(ffi::ThreadPool& pool, float* results, Body body) const {
    const int64_t size = count_ * m_ * n_, parts = Parts(), blocks = Blocks();
    const auto partials = Allocate((parts - 1) * size);
    if (!partials) return OutOfMemory();
    const auto task = [=, self = *this](int64_t i) {
      const int64_t part = i / blocks;
      body(self.At(i % blocks, part), part == 0 ? results : partials.get() + (part - 1) * size);
    };
    return RunTasks(pool, parts * blocks, task, [=] {
      for (int64_t part = 0; part < parts - 1; ++part) {
        AddInto(results, partials.get() + part * size, size);
      }
    });
  }

 private:
  int64_t Blocks() const { return count_ * CeilDiv(m_, rows_) * CeilDiv(n_, columns_); }
  int64_t Parts() const { return std::max<int64_t>(CeilDiv(k_, depth_), 1); }
  Task At(int64_t block, int64_t part) const;

  int64_t count_, m_, n_, k_;
  int64_t rows_, columns_, depth_;
};

}  // namespace jprim
