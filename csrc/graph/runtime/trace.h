// What one flush did, for `explain` and the profiler.
#pragma once

#include <string>

#include "graph/plan/plan.h"

namespace singa {

struct KernelTrace {
  std::string name;
  std::vector<std::string> ops;              // the user's, in program order
  std::vector<std::vector<int64_t>> shapes;  // of its outputs
  std::vector<int> after;                    // the kernels whose results it reads
  int64_t bytes = 0;                         // in use while it runs
  double seconds = 0;
};

struct FlushTrace {
  bool with_graphs = false;
  std::string reason, line;
  int64_t ops = 0, deferred = 0;
  bool plan_hit = false;
  double planning_seconds = 0;
  int64_t arena_bytes = 0;
  std::vector<KernelTrace> kernels;
  // In use at each op, if each ran by itself in the program's order and values were freed after their last read.
  std::vector<int64_t> unplanned_bytes;
  // On request: the name of each pass that ran, and the graph's text after it.
  std::vector<std::pair<std::string, std::string>> graphs;
};

// Such as "singa::conv(convolution, native_batch_norm, relu_)".
std::string kernel_name(const Task& task, const Batch& batch);

// Fills in what is known before the plan runs.
void describe(const Plan& plan, const Batch& batch, FlushTrace& trace);
// Fills in its graphs, by running the passes again.
void print_passes(const Batch& batch, const Settings& settings, const Engine& engine, FlushTrace& trace);

}  // namespace singa
