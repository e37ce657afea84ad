#include "parallel.h"

#include <mutex>
#include <vector>

namespace jprim {
namespace {

struct Job {
  Job(Phase first, Phase second, ffi::Promise promise, int64_t threads)
      : first(std::move(first)), second(std::move(second)), promise(promise), shares(threads) {}

  // Counts the tasks that have been taken, on a cache line of its own.
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };

  Phase first, second;
  ffi::Promise promise;
  // Each thread starts on its own run of the first tasks, and then helps with the others. So it
  // finds in its cache what neighbouring tasks share, and its part of the last kernel's result.
  std::vector<Share> shares;
  std::atomic<int64_t> second_taken{0}, completed{0};
  // Whichever of the caller and the last task leaves second completes the promise.
  std::atomic<bool> has_one_left{false};

  void Work(int64_t thread) {
    const int64_t threads = shares.size();
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t share = (thread + turn) % threads;
      const int64_t begin = share * first.count / threads,
                    end = (share + 1) * first.count / threads;
      for (int64_t i; (i = begin + shares[share].taken++) < end;) Run(first, i);
    }
    for (int64_t i; (i = second_taken++) < second.count;) {
      WaitUntil([&] { return completed >= first.count; });
      Run(second, i);
    }
  }

  void Run(const Phase& phase, int64_t i) {
    phase.task(i);
    if (++completed == first.count + second.count) Leave();
  }

  void Leave() {
    if (has_one_left.exchange(true)) promise.SetAvailable();
  }
};

// An idle thread of XLA's looks for work for a while, but the larger the pool, the sooner it
// sleeps. In one that is too large, every kernel would have to wake its helpers. There they wait
// here for the next kernel instead.
class Helpers {
 public:
  void Start(ffi::ThreadPool& pool, std::function<void()> work) {
    if (Threads(pool) == pool.num_threads()) return pool.Schedule(std::move(work));
    if (Offer(work)) return;
    pool.Schedule([this, work]() mutable {
      while (work) work(), work = Await();
    });
  }

 private:
  bool Offer(std::function<void()>& work) {
    const std::lock_guard lock(mutex_);
    if (offered_ >= waiting_) return false;
    offers_.push_back(std::move(work)), ++offered_;
    return true;
  }

  // The next work, unless none comes soon.
  std::function<void()> Await() {
    if (++waiting_ < usable_cores) {
      const auto end = Clock::now() + std::chrono::microseconds(100);
      while (offered_ == 0 && Clock::now() < end) std::this_thread::yield();
    }
    // Blocking on the lock would put the thread to sleep after all.
    while (!mutex_.try_lock()) std::this_thread::yield();
    const std::lock_guard lock(mutex_, std::adopt_lock);
    --waiting_;
    if (offers_.empty()) return nullptr;
    auto work = std::move(offers_.back());
    offers_.pop_back(), --offered_;
    return work;
  }

  std::mutex mutex_;
  std::vector<std::function<void()>> offers_;
  std::atomic<int64_t> offered_{0}, waiting_{0};
};

// Never destroyed, since a helper may still wait when the process exits.
Helpers& helpers = *new Helpers;

}  // namespace

__attribute__((noinline)) ffi::Future RunTasks(ffi::ThreadPool& pool, int64_t count,
                                               std::function<void(int64_t)> task, Phase finish) {
  ffi::Promise promise;
  ffi::Future future(promise);
  const int64_t threads = count > 1 ? std::min(count, Threads(pool)) : 1;
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    for (int64_t i = 0; i < finish.count; ++i) finish.task(i);
    promise.SetAvailable();
    return future;
  }

  const auto job =
      std::make_shared<Job>(Phase{count, std::move(task)}, std::move(finish), promise, threads);
  for (int64_t helper = 1; helper < threads; ++helper)
    helpers.Start(pool, [=] { job->Work(helper); });
  job->Work(0);
  // If the rest ends soon, XLA goes on in this thread, and need not be called back.
  SpinUntil([&] { return job->has_one_left.load(); }, std::chrono::microseconds(50));
  job->Leave();
  return future;
}

void RunAndWait(ffi::ThreadPool& pool, int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> left{count};
  RunTasks(pool, count, [&](int64_t i) { task(i), --left; });
  WaitUntil([&] { return left == 0; });
}

}  // namespace jprim
