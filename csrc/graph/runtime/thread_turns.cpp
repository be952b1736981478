#include "graph/runtime/thread_turns.h"

#include <algorithm>

namespace singa {
namespace {

using std::chrono::milliseconds;

// An owner is idle after this long without a node. It may have to wait 5 ms for Python's lock.
constexpr milliseconds kIdle{8};
constexpr milliseconds kLongestTurn{500};
// Threads that hand work to each other would wait in vain each time. That may take one part in this many of the time,
// after a few free tries.
constexpr int kRepayment = 64, kFreeTries = 4;

}  // namespace

void ThreadTurns::wait(std::unique_lock<SpinLock>& lock, const uint64_t& sequence) {
  if (try_take()) return;
  const auto share = [&] {
    is_shared_ = true;
    changed_.notify_all();
  };
  Clock::time_point start = Clock::now();
  if (repaid_ - start > kFreeTries * kRepayment * kIdle) return share();
  const std::thread::id me = std::this_thread::get_id();
  const auto place = waiting_.insert(waiting_.end(), me);
  for (uint64_t turn = turn_, seen = sequence; owner_ != me && !is_shared_; seen = sequence) {
    if (changed_.wait_for(lock, kIdle, [&] { return turn_ != turn || is_shared_; })) {
      turn = turn_;
      start = Clock::now();
    } else if (const Clock::time_point now = Clock::now();
               (sequence == seen && flusher_ != owner_.load()) || now - start > kLongestTurn) {
      repaid_ = std::max(repaid_, now) + kRepayment * kIdle;
      share();
    }
  }
  waiting_.erase(place);
}

void ThreadTurns::pass_on() {
  // The threads that have been told to go ahead may not have woken yet.
  if (is_shared_ && !waiting_.empty()) return;
  owner_.store(waiting_.empty() ? std::thread::id() : waiting_.front(), std::memory_order_relaxed);
  is_shared_ = false;
  ++turn_;
  if (!waiting_.empty()) changed_.notify_all();
}

}  // namespace singa
