// Threads that serve requests take turns at the buffer, from a request's first node to its flush. Interleaved requests
// would make a new graph each time, which no plan fits. The next thread records while the last one's kernels run.
//
// Waiting only helps, and nothing relies on it. A thread goes ahead if the one before it has stopped recording.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <thread>

#include "graph/support/spin_lock.h"

namespace singa {

// All but `Flushing` need the recording lock.
class ThreadTurns {
 public:
  // False if it is another thread's turn.
  bool try_take() {
    const std::thread::id me = std::this_thread::get_id(), owner = owner_.load(std::memory_order_relaxed);
    if (owner == std::thread::id()) owner_.store(me, std::memory_order_relaxed);
    return owner == me || owner == std::thread::id() || is_shared_;
  }
  // `sequence` shows whether the owner is recording.
  void wait(std::unique_lock<SpinLock>& lock, const uint64_t& sequence);
  // The pending nodes have been flushed.
  void pass_on();

  // While it lives, the owner is not idle but waiting for earlier kernels.
  class Flushing {
   public:
    explicit Flushing(ThreadTurns& turns) : turns_(turns.owner_ == std::this_thread::get_id() ? &turns : nullptr) {
      if (turns_) turns_->flusher_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    Flushing(const Flushing&) = delete;
    ~Flushing() {
      std::thread::id me = std::this_thread::get_id();
      if (turns_) turns_->flusher_.compare_exchange_strong(me, {});
    }

   private:
    ThreadTurns* const turns_;
  };

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<std::thread::id> owner_{}, flusher_{};
  bool is_shared_ = false;  // until the next flush, nobody waits
  uint64_t turn_ = 0;
  std::list<std::thread::id> waiting_;
  std::condition_variable_any changed_;
  Clock::time_point repaid_{};  // when the time that has been lost to idle owners will have been made up for
};

}  // namespace singa
