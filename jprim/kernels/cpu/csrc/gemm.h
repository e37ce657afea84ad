// The product of two float32 matrices as they lie, for dense layers, convolutions and attention.
#pragma once

#include <algorithm>
#include <optional>

#include "column_sums.h"
#include "tiles.h"

namespace jprim {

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
  Tasks(const ffi::ThreadPool& pool, int64_t count, int64_t m, int64_t n, int64_t k,
        std::optional<int64_t> terms = {});

  // Runs `body(task, results)`. That must set the task's block, in an array laid out like
  // `results`.
  template <typename Body>
  ffi::Future Run(float* results, Body body) {
    const int64_t size = count_ * m_ * n_, parts = Parts(), blocks = Blocks();
    const auto partials = Allocate((parts - 1) * size);
    if (!partials) return OutOfMemory();
    const auto task = [=, self = *this](int64_t i) {
      const int64_t part = i / blocks;
      body(self.At(i % blocks, part), part == 0 ? results : partials.get() + (part - 1) * size);
    };
    return RunTasks(pool_, parts * blocks, task, AddingParts(results, partials, parts - 1, size));
  }

 private:
  int64_t Blocks() const { return count_ * CeilDiv(m_, rows_) * CeilDiv(n_, columns_); }
  int64_t Parts() const { return std::max<int64_t>(CeilDiv(k_, depth_), 1); }
  Task At(int64_t block, int64_t part) const;

  ffi::ThreadPool pool_;
  int64_t count_, m_, n_, k_;
  int64_t rows_, columns_, depth_;
};

}  // namespace jprim
