// Starts a run of launches. A run whose kernels have come before goes as one CUDA graph, in which only the nodes
// whose grids or parameters have changed are set again.
#pragma once

#include <vector>

#include "cuda/launch.h"

namespace singa::cuda {

struct Launch {
  Function function;
  Grid grid;
  int threads;
  std::vector<std::byte> parameters;

  bool operator==(const Launch&) const = default;
};

// Needs the context.
void start(std::span<Launch> launches);
int64_t launches_started();
int64_t graphs_replayed();

}  // namespace singa::cuda
