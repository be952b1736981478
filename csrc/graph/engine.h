// What the planner needs from the code that runs kernels.
#pragma once

#include <functional>

#include "graph/graph.h"

namespace singa {

struct Arguments {
  char* const* inputs;  // the first element of each view
  char* const* outputs;
  const Scalar* scalars;  // of the whole batch
  int threads;
};

// A task, prepared once for its shapes and strides. It throws Error before it writes anything.
using Kernel = std::function<void(const Arguments&)>;

// `overwritten[i]` says that input i shares its memory with an output.
using Engine = Kernel (*)(const Task& task, const std::vector<bool>& overwritten);

}  // namespace singa
