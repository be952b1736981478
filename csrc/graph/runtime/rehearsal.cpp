#include "graph/runtime/rehearsal.h"

#include <chrono>

namespace singa::rehearsal {
namespace {

thread_local std::vector<Loop> timed_loops;

}  // namespace

void run(int64_t jobs, int parts, FunctionRef<void(int64_t, int)> body) {
  Loop loop{parts, {}};
  for (int64_t job = 0; job < jobs; ++job) {
    const auto start = std::chrono::steady_clock::now();
    body(job, static_cast<int>(job * parts / jobs));
    loop.seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  timed_loops.push_back(std::move(loop));
}

std::vector<Loop> take_loops() { return std::exchange(timed_loops, {}); }

}  // namespace singa::rehearsal
