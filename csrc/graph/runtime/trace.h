// What one flush did, for `explain` and the profiler.
#pragma once

#include <string>

#include "graph/plan/plan.h"
#include "graph/runtime/rehearsal.h"

namespace singa {

using Shape = std::vector<int64_t>;

struct KernelTrace {
  std::string name;
  std::vector<std::string> ops;  // the user's, in program order
  uint32_t call_site = 0;        // of the one that does the most work
  std::vector<Shape> input_shapes, shapes;
  std::vector<int> after;  // the kernels whose results it reads
  int64_t bytes = 0;       // in use while it runs
  double flops = 0;        // in products and convolutions
  int64_t moved_bytes = 0;
  bool is_repeat = false;
  double seconds = 0;
  std::vector<rehearsal::Loop> loops;
};

struct ValueTrace {
  int64_t bytes;
  Shape shape;
  const char* dtype;
  int kernel;     // the first that uses it
  bool is_older;  // than the flush
};

struct FlushTrace {
  bool with_graphs = false;
  std::string reason, line;
  int64_t ops = 0, deferred = 0;
  bool plan_hit = false;
  double planning_seconds = 0, describing_seconds = 0;
  int64_t arena_bytes = 0;
  int64_t untouched_bytes = 0;  // of the tensors that it does not use
  std::vector<KernelTrace> kernels;
  std::vector<ValueTrace> largest;  // of the values that it uses, and that are held at its peak
  // In use at each op, if each ran by itself in the program's order and values were freed after their last read.
  std::vector<int64_t> unplanned_bytes;
  // On request: the name of each pass that ran, and the graph's text after it.
  std::vector<std::pair<std::string, std::string>> graphs;
};

// Such as "singa::conv(convolution, native_batch_norm, relu_)".
std::string kernel_name(const Task& task, const Batch& batch);

// Shares a kernel's time among its nodes for the profiler, by their estimated work.
void charge_nodes(const Task& task, const Batch& batch, double seconds);

// Fills in what is known before the plan runs.
void describe(const Plan& plan, const Batch& batch, FlushTrace& trace);
// Fills in its graphs, by running the passes again.
void print_passes(const Batch& batch, const Settings& settings, const Engine& engine, FlushTrace& trace);

}  // namespace singa
