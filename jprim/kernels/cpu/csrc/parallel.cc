#include "parallel.h"

#include <chrono>
#include <thread>

namespace jprim {
namespace {

using Clock = std::chrono::steady_clock;

// Spins until `is_over()`, or for at most `limit`.
template <typename Condition>
bool SpinUntil(Condition is_over, Clock::duration limit) {
  for (const auto end = Clock::now() + limit; !is_over();) {
    if (Clock::now() > end) return false;
  }
  return true;
}

template <typename Condition>
void WaitUntil(Condition is_over) {
  while (!SpinUntil(is_over, std::chrono::microseconds(20))) std::this_thread::yield();
}

struct Job {
  Phase first, second;
  ffi::Promise promise;
  std::atomic<int64_t> started{0}, completed{0};
  // Whichever of the caller and the last task leaves second completes the promise.
  std::atomic<bool> has_one_left{false};

  int64_t Count() const { return first.count + second.count; }

  void Work() {
    for (int64_t i; (i = started++) < Count();) {
      if (i < first.count) {
        first.task(i);
      } else {
        WaitUntil([&] { return completed >= first.count; });
        second.task(i - first.count);
      }
      if (++completed == Count()) Leave();
    }
  }

  void Leave() {
    if (has_one_left.exchange(true)) promise.SetAvailable();
  }
};

}  // namespace

__attribute__((noinline)) ffi::Future RunTasks(ffi::ThreadPool& pool, int64_t count,
                                               std::function<void(int64_t)> task, Phase finish) {
  ffi::Promise promise;
  ffi::Future future(promise);
  const int64_t threads = count > 1 ? std::min(count, pool.num_threads()) : 1;
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    for (int64_t i = 0; i < finish.count; ++i) finish.task(i);
    promise.SetAvailable();
    return future;
  }

  const std::shared_ptr<Job> job(new Job{{count, std::move(task)}, std::move(finish), promise});
  for (int64_t helper = 1; helper < threads; ++helper) pool.Schedule([job] { job->Work(); });
  job->Work();
  // If the rest ends soon, XLA goes on in this thread, and need not be called back.
  SpinUntil([&] { return job->has_one_left.load(); }, std::chrono::microseconds(50));
  job->Leave();
  return future;
}

}  // namespace jprim
