#include "graph/runtime/rehearsal.h"

#include <chrono>

namespace singa::rehearsal {
namespace {

thread_local std::vector<Loop> timed_loops;

}  // namespace

void run(int64_t jobs, int parts, FunctionRef<void(int64_t, int)> body) {
  Loop loop{parts, std::vector<double>(jobs)};
  // Each job ends where the next begins, or reading the clock would count as serial work.
  auto start = std::chrono::steady_clock::now();
  for (int64_t job = 0; job < jobs; ++job) {
    body(job, static_cast<int>(job * parts / jobs));
    const auto end = std::chrono::steady_clock::now();
    loop.seconds[job] = std::chrono::duration<double>(end - std::exchange(start, end)).count();
  }
  timed_loops.push_back(std::move(loop));
}

std::vector<Loop> take_loops() { return std::exchange(timed_loops, {}); }

}  // namespace singa::rehearsal
