#pragma once

#include "graph/plan.h"

namespace singa {

struct Outcome {
  int64_t kernels_launched = 0;
  std::shared_ptr<const Failure> failure;  // the first in program order, if any
  std::vector<Node> deferred;              // for the start of the next batch
};

// Is given each step's number and the work of running it, which it must call once. May be empty.
using Watcher = std::function<void(size_t step, const std::function<void()>& run)>;

// Runs a plan on a batch's blocks. A step that fails takes only what depends on it along: tensors
// that had a value before the failed op keep it, and newer ones are marked to raise when read.
Outcome execute(const Plan& plan, const Batch& batch, Engine engine, int threads, const Watcher& watcher);

}  // namespace singa
