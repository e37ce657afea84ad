#include "parallel.h"

namespace jprim {

__attribute__((noinline)) ffi::Future RunTasks(ffi::ThreadPool& pool, int64_t count,
                                               std::function<void(int64_t)> task,
                                               std::function<void()> finish) {
  ffi::Promise promise;
  ffi::Future future(promise);
  const int64_t threads = count > 1 ? std::min(count, pool.num_threads()) : 1;
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    finish();
    promise.SetAvailable();
    return future;
  }

  struct Shared {
    std::function<void(int64_t)> task;
    std::function<void()> finish;
    ffi::Promise promise;
    std::atomic<int64_t> started{0}, completed{0};
  };
  const std::shared_ptr<Shared> shared(new Shared{std::move(task), std::move(finish), promise});
  const auto work = [shared, count] {
    for (int64_t i; (i = shared->started++) < count;) {
      shared->task(i);
      if (++shared->completed == count) {
        shared->finish();
        shared->promise.SetAvailable();
      }
    }
  };
  for (int64_t helper = 1; helper < threads; ++helper) pool.Schedule([work] { work(); });
  work();
  return future;
}

}  // namespace jprim
