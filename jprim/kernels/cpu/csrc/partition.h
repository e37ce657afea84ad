// Cuts products into tasks for the threads.
#pragma once

#include "column_sums.h"
#include "product.h"

namespace jprim {

// Cuts `count` products of one shape into tasks, each a block of one result.
class Tasks {
 public:
  static constexpr int64_t kMaxRows = 1008;

  // What a task spends on each element of its operands, beside the product, and its largest block.
  struct Operands {
    double left_cost, right_cost;
    int64_t rows, columns;
  };
  // Weights that each task has to copy, ones that it reads where they lie, packed ones, and packed
  // ones for rows that it has to round.
  static constexpr Operands kUnpacked{1, 4, kMaxRows, 768}, kStreamed{1, 1, kMaxRows, 1536},
      kPacked{1, 1, 144, 384}, kRounded{24, 1.5, 144, 1536};

  static Operands OfLayer(int64_t m, const Weights& b, int32_t bits = 0) {
    if (b.layout == Weights::kPanels) return bits ? kRounded : kPacked;
    return Streams(m, b) ? kStreamed : kUnpacked;
  }

  struct Task {
    int64_t product;
    Range rows, columns, depth;
  };

  // In floats streamed: the least work that is shared at all, and the least that is cut further.
  struct Grain {
    int64_t whole, task;
  };
  static constexpr Grain kWaking{kElementsPerTask, kElementsPerTask / 4}, kAwake{0, 1 << 12};

  // Where the results are too small to keep threads busy, as a weight's gradient may be, k is cut
  // into parts too, if it `may_cut_depth`. No other cut changes the bits.
  Tasks(int64_t threads, int64_t count, int64_t m, int64_t n, int64_t k,
        Operands operands = kUnpacked, bool may_cut_depth = false, Grain grain = kWaking)
      : count_(count), m_(m), n_(n), k_(k), depth_(std::max<int64_t>(k, 1)) {
    constexpr int64_t kStreamedColumns = 3072, kMinDepth = 384, kMaxPartials = 1 << 20;
    rows_ = EvenStep(m, operands.rows, kTileRows);
    columns_ = EvenStep(n, m <= kFewRows ? kStreamedColumns : operands.columns, kPanel);
    // Reading a weight takes as long as a few rows' products with it.
    const auto cost = [&] {
      const double rows = std::min(rows_, m), columns = std::min(columns_, n);
      return (rows + kFewRows * operands.right_cost) * columns * (depth_ + 16) / 16 + rows * depth_;
    };
    // Cutting k changes the bits, so the number of threads has no say in it.
    const int64_t most_blocks = count * CeilDiv(m, 96) * CeilDiv(n, 48);
    while (may_cut_depth && most_blocks * Parts() < kEnoughTasks && depth_ >= 2 * kMinDepth &&
           2 * Parts() * count * m * n <= kMaxPartials && cost() > kElementsPerTask / 2) {
      depth_ = CeilDiv(depth_, 2);
    }

    // More tasks even out the threads' work, as long as each repays its operands.
    constexpr double kNegligible = 1.0 / 90;
    const bool is_shared = threads > 1 && Count() * cost() > grain.whole;
    while (is_shared && Count() < 4 * threads && cost() > grain.task) {
      const double by_rows = rows_ >= 4 * kTileRows ? operands.right_cost / rows_ : kInfinity;
      const double by_columns = columns_ >= 2 * kPanel ? operands.left_cost / columns_ : kInfinity;
      // Streams of weights take equally long, so one for each thread will do.
      const bool is_free = m > kFewRows && std::min(by_rows, by_columns) <= kNegligible;
      if (std::min(by_rows, by_columns) == kInfinity || (Count() % threads == 0 && !is_free)) break;
      if (by_rows <= by_columns) {
        rows_ = RoundUp(CeilDiv(rows_, 2), kTileRows);
      } else {
        columns_ = RoundUp(CeilDiv(columns_, 2), kPanel);
      }
    }
  }

  // Runs `body(task, results)`. That must set the task's block, in an array laid out like
  // `results`.
  template <typename Real, typename Body>
  ffi::Future Run(ffi::ThreadPool& pool, Real* results, Body body) const {
    if (Parts() == 1)
      return RunTasks(pool, Count(), [=, self = *this](int64_t i) { body(self.At(i), results); });
    const int64_t size = count_ * m_ * n_, parts = Parts(), blocks = Blocks();
    const auto partials = Allocate((parts - 1) * size * kFloatsIn<Real>);
    if (!partials) return OutOfMemory();
    const auto task = [=, self = *this,
                       others = reinterpret_cast<Real*>(partials.get())](int64_t i) {
      const int64_t part = i / blocks;
      body(self.At(i), part == 0 ? results : others + (part - 1) * size);
    };
    return RunTasks(pool, Count(), task, AddingParts(results, partials, parts - 1, size));
  }

  int64_t Count() const { return Blocks() * Parts(); }

  // Consecutive tasks share the larger operand.
  Task At(int64_t number) const {
    const int64_t down = CeilDiv(m_, rows_), across = CeilDiv(n_, columns_);
    const int64_t i = number % (down * across), matrix = number / (down * across);
    return {matrix % count_, Piece(n_ > m_ ? i % down : i / across, rows_, m_),
            Piece(n_ > m_ ? i / down : i % across, columns_, n_),
            Piece(matrix / count_, depth_, k_)};
  }

 private:
  int64_t Blocks() const { return count_ * CeilDiv(m_, rows_) * CeilDiv(n_, columns_); }
  int64_t Parts() const { return std::max<int64_t>(CeilDiv(k_, depth_), 1); }

  int64_t count_, m_, n_, k_;
  int64_t depth_, rows_, columns_;
};

}  // namespace jprim
