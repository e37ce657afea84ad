// The one parallel loop, on XLA's thread pool.
//
// Work is cut into tasks by its shape alone, so results do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <new>
#include <utility>

#include "handler.h"

namespace jprim {

// Streaming this many floats takes about as long as waking a thread.
constexpr int64_t kElementsPerTask = 1 << 16;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Memory that tasks share, or null if there is not enough.
inline std::shared_ptr<float[]> Allocate(int64_t floats) {
  return std::shared_ptr<float[]>(new (std::nothrow) float[floats]);
}

inline ffi::Future OutOfMemory() {
  return Failure({ffi::ErrorCode::kResourceExhausted, "jprim: out of memory"});
}

// Runs `task(i)` for each i below `count`, and then `finish()`. Both must capture by value.
//
// The calling thread works too. It never waits, because it may itself belong to the pool: whoever
// completes the last task completes the future.
//
// It is no template, so that a task is compiled once. Inlined copies for the calling thread and for
// the others could differ in which multiplies and adds are fused, and so in their last bits.
ffi::Future RunTasks(
    ffi::ThreadPool& pool, int64_t count, std::function<void(int64_t)> task,
    std::function<void()> finish = [] {});

// Runs `task(i, scratch)` for each i below `count`. Each thread has `floats` of scratch to itself.
// All the tasks together take about as long as streaming `cost` floats.
template <typename Task>
ffi::Future RunWithScratch(ffi::ThreadPool& pool, int64_t count, int64_t cost, int64_t floats,
                           Task task) {
  const int64_t repaid = CeilDiv(cost, kElementsPerTask);
  const int64_t threads = std::max<int64_t>(std::min({count, repaid, pool.num_threads()}), 1);
  const auto scratch = Allocate(threads * floats);
  if (!scratch) return OutOfMemory();
  const auto started = std::make_shared<std::atomic<int64_t>>(0);
  const auto work = [=](int64_t thread) {
    for (int64_t i; (i = (*started)++) < count;) task(i, scratch.get() + thread * floats);
  };
  return RunTasks(pool, threads, work);
}

// Runs `body(begin, end)` over ranges that cover `count` items of `item_size` elements each.
template <typename Body>
ffi::Future ParallelRanges(ffi::ThreadPool& pool, int64_t count, int64_t item_size, Body body) {
  const int64_t step = CeilDiv(kElementsPerTask, std::max<int64_t>(item_size, 1));
  const auto task = [=](int64_t i) { body(i * step, std::min(count, (i + 1) * step)); };
  return RunTasks(pool, CeilDiv(count, step), task);
}

template <typename Body>
ffi::Future ParallelRows(ffi::ThreadPool& pool, int64_t rows, int64_t length, Body body) {
  return ParallelRanges(pool, rows, length, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

// Runs `body(row, begin, end)` over pieces of rows, for work that may cut a row anywhere.
template <typename Body>
ffi::Future ParallelPieces(ffi::ThreadPool& pool, int64_t rows, int64_t length, int64_t cost,
                           Body body) {
  return ParallelRanges(pool, rows * length, cost, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin / length; row * length < end; ++row) {
      const int64_t start = row * length;
      body(row, std::max<int64_t>(begin - start, 0), std::min(end - start, length));
    }
  });
}

}  // namespace jprim
