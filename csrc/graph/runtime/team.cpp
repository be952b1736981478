#include "graph/runtime/team.h"

#include <omp.h>
#include <pthread.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <thread>

#include "graph/runtime/rehearsal.h"
#include "graph/support/event_count.h"
#include "graph/support/float_mode.h"
#include "graph/support/fork.h"

namespace singa::team {
namespace {

using std::chrono::microseconds;

// A loop of more parts gives several to each seat.
constexpr int kSeats = 256;

// Waking a thread takes about 50 microseconds, so it spins through the gaps within a plan, and for about as long as
// Python takes to record the next window.
microseconds longest_spin(bool within_plan) {
  constexpr microseconds kWithinPlan{2000}, kAfterPlan{1000}, kPassive{5};
  static const char* const policy = std::getenv("OMP_WAIT_POLICY");
  static const bool is_passive = policy && strcasecmp(policy, "passive") == 0;
  return is_passive ? kPassive : within_plan ? kWithinPlan : kAfterPlan;
}

struct Loop {
  FunctionRef<void(int)> body;
  int parts;
  FloatMode mode{};
  std::atomic_flag failed{};
  std::exception_ptr error{};
};

thread_local int running_part = -1;

// A leader and its helpers.
class Team {
 public:
  void run(Loop& loop) {
    const int seats = std::min(loop.parts, kSeats);
    seats_in_use_ = seats;
    unfinished_ = seats;
    for (int seat = 1; seat < seats; ++seat) seats_[seat].open.store(&loop, std::memory_order_release);
    news.announce();
    run_seat(loop, 0);
    take_open_seats(1, true);
    for (uint32_t seen = finished_.count(); unfinished_ > 0; seen = finished_.count())
      finished_.wait(seen, longest_spin(true));
    if (loop.error) std::rethrow_exception(loop.error);
  }

  // A thread tries the same seat first in each loop, because its cache holds what that part wrote in the last one.
  void take_open_seats(int first, bool leads = false) {
    const int seats = seats_in_use_;
    for (int i = 0; i < seats; ++i) {
      const int seat = (first + i) % seats;
      std::atomic<Loop*>& open = seats_[seat].open;
      Loop* const loop = open.load(std::memory_order_relaxed) ? open.exchange(nullptr) : nullptr;
      if (!loop) continue;
      leads ? run_seat(*loop, seat) : FloatMode(loop->mode).run([&] { run_seat(*loop, seat); });
    }
  }

  void help_while(int seat, FunctionRef<bool()> goes_on) {
    for (uint32_t seen = news.count(); goes_on(); seen = news.count()) {
      take_open_seats(seat);
      news.wait(seen, longest_spin(true));
    }
  }

  EventCount news;
  std::atomic<bool> has_leader{false}, is_open{false};

 private:
  struct alignas(64) Seat {
    std::atomic<Loop*> open{nullptr};
  };

  // The loop may be gone once its last seat has been counted.
  void run_seat(Loop& loop, int seat) noexcept {
    for (running_part = seat; running_part < loop.parts; running_part += kSeats) {
      try {
        loop.body(running_part);
      } catch (...) {
        if (!loop.failed.test_and_set()) loop.error = std::current_exception();
      }
    }
    running_part = -1;
    if (--unfinished_ == 0) finished_.announce();
  }

  std::atomic<int> seats_in_use_{0};
  std::array<Seat, kSeats> seats_;
  EventCount finished_;
  std::atomic<int> unfinished_{0};
};

constinit Team openmp, pool;
thread_local Team* led = nullptr;
thread_local uint64_t posted = 0;

// A thread that finds the team taken leads one without helpers.
constinit thread_local bool is_alone = false;

class Leading {
 public:
  explicit Leading(Team& team) : team_(team.has_leader.exchange(true) ? nullptr : &team) {
    led = team_;
    is_alone = !team_;
  }
  Leading(const Leading&) = delete;
  ~Leading() {
    led = nullptr;
    is_alone = false;
    if (team_) team_->has_leader = false;
  }

 private:
  Team* const team_;
};

struct PoolThreads {
  int started = 0;  // guarded by its mutex
  std::atomic<int> wanted{0};
  EventCount resized;
  std::atomic<void (*)() noexcept> job{nullptr};
  std::atomic<bool> job_is_due{false};
};
constinit PoolThreads pool_threads;

// The first thread also helps, whenever the caller leads.
void serve_pool(int index) {
  pthread_setname_np(pthread_self(), "singa");
  while (true) {
    for (uint32_t seen = pool_threads.resized.count(); index >= pool_threads.wanted;
         seen = pool_threads.resized.count())
      pool_threads.resized.sleep(seen);
    const uint32_t seen = pool.news.count();
    if (index == 0 && pool_threads.job_is_due && pool_threads.job_is_due.exchange(false)) {
      pool_threads.job.load()();
      pool.news.announce();
      continue;
    }
    pool.take_open_seats(index == 0 ? pool_threads.wanted.load() : index);
    if (pool.news.spin(seen, longest_spin(false))) continue;
    pool.news.wait(seen, pool.has_leader ? longest_spin(true) : microseconds(0));
  }
}

}  // namespace

void run_parts(int parts, FunctionRef<void(int)> body) {
  if (running_part >= 0 || is_alone) {
    for (int part = 0; part < parts; ++part) body(part);
    return;
  }
  if (rehearsal::threads.load(std::memory_order_relaxed) > 0)
    return rehearsal::run(parts, parts, [&](int64_t, int part) { body(part); });
  if (!led) return lead_openmp([&] { run_parts(parts, body); });
  ++posted;
  Loop loop{body, parts};
  led->run(loop);
}

int current_part() { return std::max(running_part, 0); }
uint64_t loops_posted() { return posted; }

void lead_openmp(FunctionRef<void()> work) {
  const Leading leading(openmp);
  if (is_alone) return work();
  std::exception_ptr error;
  openmp.is_open = true;
#pragma omp parallel
  if (const int seat = omp_get_thread_num(); seat > 0) {
    openmp.help_while(seat, [] { return openmp.is_open.load(); });
  } else {
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    openmp.is_open = false;
    openmp.news.announce();
  }
  if (error) std::rethrow_exception(error);
}

void lead_pool(FunctionRef<void()> work) {
  const Leading leading(pool);
  work();
}

void size_pool(int threads, void (*job)() noexcept) noexcept {
  const int wanted = std::min(threads, kSeats) - 1;
  if (pool_threads.wanted == wanted) return;
  const std::lock_guard lock(fork_safe_mutex<PoolThreads>());
  pool_threads.job = job;
  pool_threads.wanted = wanted;
  pool_threads.resized.announce();
  // The threads inherit this mask, so that a signal goes to a thread of the program, and interrupts its wait.
  sigset_t all, before;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    for (; pool_threads.started < wanted; ++pool_threads.started)
      std::thread(serve_pool, pool_threads.started).detach();
  } catch (const std::exception&) {
    // Whoever needs a value does the work.
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void wake_background() {
  pool_threads.job_is_due = true;
  pool.news.announce();
}

void help_background(FunctionRef<bool()> is_running) { pool.help_while(pool_threads.wanted, is_running); }

}  // namespace singa::team
