// Sums over rows, such as the gradient of a bias, in parallel and in a fixed order.
#pragma once

#include <array>

#include "loops.h"
#include "parallel.h"

namespace jprim {

struct RowGroups {
  int64_t groups;    // Each is summed on its own.
  int64_t rows;      // Per group.
  int64_t columns;   // The length of a sum.
  int64_t row_size;  // The elements read for one row.
};

inline void AddInto(float* total, const float* term, int64_t length) {
  ForEachVector(0, length,
                [&](auto at) JPRIM_BODY { at.Store(total, at.Load(total) + at.Load(term)); });
}

inline void AddInto(double* total, const double* term, int64_t length) {
  for (int64_t i = 0; i < length; ++i) total[i] += term[i];
}

// Adds `count` arrays of `size` elements, which lie one after the other, into `total`.
template <typename Real>
Phase AddingParts(Real* total, std::shared_ptr<float[]> parts, int64_t count, int64_t size) {
  return InRanges(count > 0 ? size : 0, count, [=](int64_t begin, int64_t end) {
    for (int64_t part = 0; part < count; ++part) {
      AddInto(total + begin, reinterpret_cast<Real*>(parts.get()) + part * size + begin,
              end - begin);
    }
  });
}

// Fills N results of shape [groups, columns]. `add_rows(group, begin, end, sums)` must add the
// terms of those rows, which are numbered through all groups, to the N arrays in `sums`.
//
// Rows are added into a block, blocks into their task's partial sum, and those into the result.
// The three levels keep rounding errors small over millions of rows.
template <size_t N, typename AddRows>
ffi::Future SumOverRows(ffi::ThreadPool& pool, RowGroups shape, std::array<float*, N> results,
                        AddRows add_rows) {
  constexpr int64_t kRowsPerBlock = 128, kMinRowsPerTask = 16;
  const int64_t rows = shape.rows, columns = shape.columns;
  const int64_t rows_per_task =
      std::max({CeilDiv(rows, kEnoughTasks), std::min(kMinRowsPerTask, CeilDiv(rows, 2)),
                ItemsPerTask(shape.groups * rows, shape.row_size)});
  const int64_t tasks_per_group = std::max<int64_t>(CeilDiv(rows, rows_per_task), 1);
  const int64_t tasks = shape.groups * tasks_per_group;

  // A group's first task sums straight into the result, and a task's first block into its sum.
  const int64_t partials = tasks - shape.groups;
  const int64_t blocks = std::min(rows, rows_per_task) > kRowsPerBlock ? tasks : 0;
  // The gap keeps two tasks' sums out of one cache line.
  const int64_t stride = columns + 16;
  const auto scratch = Allocate((partials + blocks) * N * stride);
  if (!scratch) return OutOfMemory();

  const auto scratch_slot = [=](int64_t slot) {
    std::array<float*, N> sums;
    for (size_t k = 0; k < N; ++k) sums[k] = scratch.get() + (slot * N + k) * stride;
    return sums;
  };
  const auto partial = [=](int64_t group, int64_t part) {
    if (part > 0) return scratch_slot(group * (tasks_per_group - 1) + part - 1);
    std::array<float*, N> sums = results;
    for (float*& sum : sums) sum += group * columns;
    return sums;
  };
  const auto merge = [=](std::array<float*, N> totals, std::array<float*, N> terms, Range piece) {
    for (size_t k = 0; k < N; ++k)
      AddInto(totals[k] + piece.begin, terms[k] + piece.begin, piece.size);
  };

  const auto task = [=](int64_t i) {
    const int64_t group = i / tasks_per_group, part = i % tasks_per_group;
    const int64_t first = group * rows + part * rows_per_task;
    const int64_t last = std::min(first + rows_per_task, (group + 1) * rows);
    const auto sum_block = [&](int64_t begin, std::array<float*, N> sums) {
      for (float* sum : sums) std::fill_n(sum, columns, 0.0f);
      add_rows(group, begin, std::min(begin + kRowsPerBlock, last), sums);
      return sums;
    };
    const auto totals = sum_block(first, partial(group, part));
    for (int64_t begin = first + kRowsPerBlock; begin < last; begin += kRowsPerBlock) {
      merge(totals, sum_block(begin, scratch_slot(partials + i)), {0, columns});
    }
  };
  const auto finish = [=](int64_t begin, int64_t end) {
    for (int64_t group = 0; group < shape.groups; ++group) {
      for (int64_t part = 1; part < tasks_per_group; ++part) {
        merge(partial(group, 0), partial(group, part), {begin, end - begin});
      }
    }
  };
  return RunTasks(pool, tasks, task, InRanges(partials > 0 ? columns : 0, N * partials, finish));
}

}  // namespace jprim
