#include "parallel.h"

#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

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

  // Returns whether it ran the last task, and must now leave.
  bool Work() {
    for (int64_t i; (i = started++) < Count();) {
      if (i < first.count) {
        first.task(i);
      } else {
        WaitUntil([&] { return completed >= first.count; });
        second.task(i - first.count);
      }
      if (++completed == Count()) return true;
    }
    return false;
  }

  void Leave() {
    if (has_one_left.exchange(true)) promise.SetAvailable();
  }
};

// A small model is hundreds of short kernels, and waking a thread takes as long as one of them. So
// after a short job a helper stays for a moment, in case the next one is near.
class Lobby {
 public:
  // Hands the job to helpers that are waiting, `wanted` at most, and says to how many.
  int64_t Offer(const std::shared_ptr<Job>& job, int64_t wanted) {
    const std::lock_guard<std::mutex> lock(mutex_);
    int64_t taken = 0;
    for (; taken < wanted && !waiting_.empty(); ++taken) {
      waiting_.back()->job = job;
      waiting_.back()->is_called = true;
      waiting_.pop_back();
    }
    return taken;
  }

  void Help(std::shared_ptr<Job> job) {
    static const auto kShortJob = std::chrono::microseconds(atoi(getenv("SHORT") ?: "1000"));
    while (job) {
      const auto start = Clock::now();
      if (job->Work()) job->Leave();
      job.reset();
      if (Clock::now() - start < kShortJob) job = Next();
    }
  }

 private:
  struct Seat {
    std::shared_ptr<Job> job;
    std::atomic<bool> is_called{false};
  };

  std::shared_ptr<Job> Next() {
    static const auto kStay = std::chrono::microseconds(atoi(getenv("STAY") ?: "100"));
    Seat seat;
    std::unique_lock<std::mutex> lock(mutex_);
    waiting_.push_back(&seat);
    lock.unlock();
    if (!SpinUntil([&] { return seat.is_called.load(); }, kStay)) {
      lock.lock();
      waiting_.erase(std::remove(waiting_.begin(), waiting_.end(), &seat), waiting_.end());
    }
    return std::move(seat.job);
  }

  std::mutex mutex_;
  std::vector<Seat*> waiting_;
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

  // It is never destroyed, since a helper may outlast the program's statics.
  static Lobby& lobby = *new Lobby;
  const std::shared_ptr<Job> job(new Job{{count, std::move(task)}, std::move(finish), promise});
  for (int64_t helpers = lobby.Offer(job, threads - 1); helpers < threads - 1; ++helpers) {
    pool.Schedule([job] { lobby.Help(job); });
  }
  if (job->Work()) job->Leave();
  // If the rest ends soon, XLA goes on in this thread, and need not be called back.
  static const auto kWait = std::chrono::microseconds(atoi(getenv("WAIT") ?: "100"));
  SpinUntil([&] { return job->has_one_left.load(); }, kWait);
  job->Leave();
  return future;
}

}  // namespace jprim
