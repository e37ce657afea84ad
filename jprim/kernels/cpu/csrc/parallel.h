// The one parallel loop, on XLA's thread pool.
//
// Results do not depend on the number of threads: a sum is cut into tasks by its shape alone.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <limits>
#include <memory>
#include <new>
#include <thread>
#include <utility>

#include "handler.h"

namespace jprim {

// Streaming this many floats takes about as long as waking a thread.
constexpr int64_t kElementsPerTask = 1 << 16;
// For the largest machines.
constexpr int64_t kEnoughTasks = 64;

// How many threads can run at once. XLA sizes its pool for the host, even under a CPU quota, and
// work that is cut for more threads than cores only takes longer. library.py sets the limit.
inline std::atomic<int64_t> usable_cores{std::numeric_limits<int64_t>::max()};
inline int64_t Threads(const ffi::ThreadPool& pool) {
  return std::min<int64_t>(pool.num_threads(), usable_cores);
}

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t x, int64_t unit) { return CeilDiv(x, unit) * unit; }

// As many as are repaid by work that takes as long as streaming `cost` floats.
inline int64_t ThreadsFor(const ffi::ThreadPool& pool, int64_t cost) {
  return std::max<int64_t>(std::min(CeilDiv(cost, kElementsPerTask), Threads(pool)), 1);
}

// The step, a multiple of `unit`, that cuts `total` into the fewest and most even pieces.
constexpr int64_t EvenStep(int64_t total, int64_t limit, int64_t unit) {
  total = std::max<int64_t>(total, 1);
  return RoundUp(CeilDiv(total, CeilDiv(total, limit / unit * unit)), unit);
}

struct Range {
  int64_t begin, size;
};

// Piece `i` of a run that is cut every `step` elements.
constexpr Range Piece(int64_t i, int64_t step, int64_t total) {
  const int64_t begin = std::min(i * step, total);
  return {begin, std::min(step, total - begin)};
}

constexpr Range PieceOf(Range whole, int64_t i, int64_t step) {
  const Range piece = Piece(i, step, whole.size);
  return {whole.begin + piece.begin, piece.size};
}

// Work that is worth waking a thread for is cut finer than that, so that many can share it.
constexpr int64_t ItemsPerTask(int64_t count, int64_t item_size) {
  const int64_t total = count * item_size;
  const int64_t elements =
      total <= kElementsPerTask
          ? kElementsPerTask
          : std::clamp(total / kEnoughTasks, kElementsPerTask / 4, kElementsPerTask);
  return CeilDiv(elements, std::max<int64_t>(item_size, 1));
}

// Memory that tasks share, or null if there is not enough. It starts on a cache line.
inline std::shared_ptr<float[]> Allocate(int64_t floats) {
  constexpr int64_t kLine = 16;
  const std::shared_ptr<float[]> block(new (std::nothrow) float[floats + kLine]);
  if (!block) return block;
  return {block, block.get() + -(reinterpret_cast<uintptr_t>(block.get()) / sizeof(float)) % kLine};
}

inline ffi::Future OutOfMemory() {
  return Failure({ffi::ErrorCode::kResourceExhausted, "jprim: out of memory"});
}

using Clock = std::chrono::steady_clock;

// Spins until `is_over()`, or for at most `limit`.
template <typename Condition>
bool SpinUntil(Condition is_over, Clock::duration limit) {
  if (is_over()) return true;
  for (const auto end = Clock::now() + limit; !is_over();) {
    if (Clock::now() > end) return false;
  }
  return true;
}

template <typename Condition>
void WaitUntil(Condition is_over) {
  while (!SpinUntil(is_over, std::chrono::microseconds(20))) std::this_thread::yield();
}

// `task(i)` for each i below `count`.
struct Phase {
  int64_t count = 0;
  std::function<void(int64_t)> task;
};

// `body(begin, end)` over ranges that cover `count` items of `item_size` elements each.
template <typename Body>
Phase InRanges(int64_t count, int64_t item_size, Body body) {
  const int64_t step = ItemsPerTask(count, item_size);
  return {CeilDiv(count, step),
          [=](int64_t i) { body(i * step, std::min(count, (i + 1) * step)); }};
}

// Runs `task(i)` for each i below `count`, and when all are done the tasks of `finish`. Both must
// capture by value.
//
// The calling thread works too. It waits only for tasks that are running, because it may itself
// belong to the pool, which may have no other thread free.
//
// It is no template, so that a task is compiled once. Inlined copies for the calling thread and for
// the others could differ in which multiplies and adds are fused, and so in their last bits.
ffi::Future RunTasks(ffi::ThreadPool& pool, int64_t count, std::function<void(int64_t)> task,
                     Phase finish = {});

// Like `RunTasks`, but returns only when all are done. So `task` may capture by reference.
void RunAndWait(ffi::ThreadPool& pool, int64_t count, const std::function<void(int64_t)>& task);

// Runs `task(i, scratch)` for each i below `count`. Each thread has `floats` of scratch to itself.
// All the tasks together take about as long as streaming `cost` floats. They are taken in order.
template <typename Task>
ffi::Future RunWithScratch(ffi::ThreadPool& pool, int64_t count, int64_t cost, int64_t floats,
                           Task task, Phase finish = {}) {
  const int64_t threads = std::clamp<int64_t>(count, 1, ThreadsFor(pool, cost));
  const int64_t stride = RoundUp(floats, 16);
  const auto scratch = Allocate(threads * stride);
  if (!scratch) return OutOfMemory();
  const auto started = std::make_shared<std::atomic<int64_t>>(0);
  const auto work = [=](int64_t thread) {
    for (int64_t i; (i = (*started)++) < count;) task(i, scratch.get() + thread * stride);
  };
  return RunTasks(pool, threads, work, std::move(finish));
}

template <typename Body>
ffi::Future ParallelRanges(ffi::ThreadPool& pool, int64_t count, int64_t item_size, Body body) {
  Phase phase = InRanges(count, item_size, body);
  return RunTasks(pool, phase.count, std::move(phase.task));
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
