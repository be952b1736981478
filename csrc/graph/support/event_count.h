#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

namespace singa {

// Lets threads wait for news without a lock: read the count, look for work, and then wait for the count to change.
// std::atomic's own wait has no say in how long it spins, and loses wake-ups in GCC 11 and 12.
class alignas(64) EventCount {
 public:
  uint32_t count() const { return count_.load(); }

  void announce() {
    ++count_;
    if (sleepers_ > 0) syscall(SYS_futex, &count_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
  }

  // False if the count is still `seen` after this long.
  bool spin(uint32_t seen, std::chrono::microseconds longest) const {
    // After this long, a thread that waits for the core gets it.
    constexpr std::chrono::microseconds kUnyielding{30};
    constexpr int kPausesPerLook = 32;
    const auto start = std::chrono::steady_clock::now();
    for (auto now = start; now - start < longest; now = std::chrono::steady_clock::now()) {
      if (now - start > kUnyielding) sched_yield();
      for (int i = 0; i < kPausesPerLook; ++i) {
        if (count() != seen) return true;
        relax();
      }
    }
    return false;
  }

  void sleep(uint32_t seen) {
    ++sleepers_;
    while (count() == seen) syscall(SYS_futex, &count_, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
    --sleepers_;
  }

  void wait(uint32_t seen, std::chrono::microseconds longest_spin) {
    if (!spin(seen, longest_spin)) sleep(seen);
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<uint32_t> count_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace singa
