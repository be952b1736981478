// Shows how a plan would share out its work among more threads than the machine has. While a rehearsal is on, kernels
// cut their loops for that many, and the jobs run one after the other, each timed.
#pragma once

#include <atomic>
#include <vector>

#include "graph/support/function_ref.h"

namespace singa::rehearsal {

struct Loop {
  int parts;                    // each starts on an equal range of the jobs, and then takes over others'
  std::vector<double> seconds;  // of each job
};

// Zero when none is on. It is for traced flushes, whose steps run on one thread, one at a time.
inline constinit std::atomic<int> threads{0};

// Calls body(job, part) for each job.
void run(int64_t jobs, int parts, FunctionRef<void(int64_t, int)> body);
// The loops since the last call.
std::vector<Loop> take_loops();

}  // namespace singa::rehearsal
