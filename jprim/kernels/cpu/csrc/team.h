// Threads that stay awake for the whole of a kernel, so that handing them work takes well under a
// microsecond.
#pragma once

#include <vector>

#include "parallel.h"

namespace jprim {

// The first thread to arrive leads, and the others help it. The leader never waits for one that has
// not come, since the pool may have no other thread free.
class Team {
 public:
  explicit Team(int64_t size) : shares_(size) {}

  int64_t Size() const { return shares_.size(); }

  // Each member calls this once. It returns when the leader's `lead()` has.
  template <typename Lead>
  void Join(Lead lead) {
    const int64_t member = arrived_++;
    if (member == 0) return lead(), void(is_over_ = true);
    while (!is_over_) {
      FetchUntil(member, [&] { return shares_[member].left > 0 || is_over_; });
      Work(member);
    }
  }

  // For the leader: runs `task(i)` for each i below `count`. A member gets the same ones each time,
  // unless it is late, and so finds their operands in its cache.
  template <typename Task>
  void Run(int64_t count, const Task& task) {
    if (count == 1 || Size() == 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    task_ = std::cref(task), count_ = count, pending_ = count;
    for (int64_t member = Size() - 1; member >= 0; --member)
      shares_[member].left.store(End(member) - End(member - 1), std::memory_order_release);
    Work(0);
    FetchUntil(0, [&] { return pending_ == 0; });
  }

  // For the leader: what the members will soon read, each its share. They fetch it while they wait.
  void Expect(const void* data, int64_t bytes) {
    expected_bytes_.store(bytes, std::memory_order_relaxed);
    expected_.store(static_cast<const char*>(data), std::memory_order_relaxed);
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> left{0};
  };

  int64_t End(int64_t member) const { return CeilDiv((member + 1) * count_, Size()); }

  template <typename Condition>
  void FetchUntil(int64_t member, Condition is_over) const {
    constexpr int64_t kAtOnce = 512, kMostBytes = 1 << 18;
    const int64_t bytes = expected_bytes_ / Size();
    const char* const share = expected_ + member * bytes;
    for (int64_t i = 0; i < std::min(bytes, kMostBytes) && !is_over(); i += kAtOnce) {
      for (int line = 0; line < kAtOnce; line += 64) __builtin_prefetch(share + i + line, 0, 2);
    }
    WaitUntil(is_over);
  }

  void Work(int64_t member) {
    for (int64_t turn = 0; turn < Size(); ++turn) {
      const int64_t owner = (member + turn) % Size();
      for (int64_t left = shares_[owner].left; left > 0;) {
        if (!shares_[owner].left.compare_exchange_weak(left, left - 1)) continue;
        // The leader changes neither the task nor the count while this one is pending.
        task_(End(owner) - left);
        --pending_, --left;
      }
    }
  }

  std::vector<Share> shares_;
  std::function<void(int64_t)> task_;
  int64_t count_ = 0;
  std::atomic<const char*> expected_{nullptr};
  std::atomic<int64_t> expected_bytes_{0};
  alignas(64) std::atomic<int64_t> pending_{0};
  alignas(64) std::atomic<int64_t> arrived_{0};
  std::atomic<bool> is_over_{false};
};

}  // namespace jprim
