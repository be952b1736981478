// A graph made ready to run: kernels in order, and where and for how long each allocation has memory.
#pragma once

#include "graph/runtime/batch.h"
#include "graph/runtime/engine.h"
#include "graph/runtime/settings.h"

namespace singa {

// A wave frees nothing until its end.
constexpr int kLongestWave = 64;
// In estimated nanoseconds. Only a longer step packs its weight, which moves memory that a wave might be using.
constexpr int64_t kLargestStepOfWave = 8'000;

struct Plan {
  struct Access {
    int64_t offset;  // in bytes
    int allocation;
    bool partial;  // an output that leaves some of the allocation as it was
    int reuses;    // an allocation that dies at this step, whose memory this output takes over; or -1
  };

  // One for each task of the graph.
  struct Step {
    Kernel kernel;  // empty for a host call
    SmallVector<Access, 3> inputs;
    SmallVector<Access, 1> outputs;
    WeightFormat weight_format{};  // in which the kernel can also take its second input
    Indices frees;                 // allocations last used here
    bool moves_memory = false;     // a copy that has nothing to do once its output has the input's memory
    bool takes_spaced_rows = false;
    int last_update = -1;         // the latest of its nodes that updates a parameter, if any
    int wave_length = 1;          // how many steps, from this one on, may run side by side
    int64_t nanoseconds = 0;      // estimated
    int64_t scratch_needed = 0;   // the most that the kernel has used, which the executor notes
    int64_t scratch_bytes = 0;    // as it was at the last layout
    int64_t scratch_offset = -1;  // in the arena, or -1 if it comes from the pool
  };

  Graph graph;
  std::vector<Step> steps{};
  std::vector<int> unused{};             // temporary blocks that no step reads, to be freed at the start
  std::vector<int64_t> arena_offsets{};  // for each allocation; -1 if it is allocated by itself
  int64_t arena_bytes = 0;
  int64_t total_bytes = 0;    // of all allocations, which is more than the plan can ever allocate for them
  size_t end_of_updates = 0;  // just past the last step that updates a parameter
  bool checks_guard_bytes = false;

  // Set for each batch; see room.h.
  bool skips_arena = false;
  std::string shortage{};  // for its OutOfMemory errors, if no plan fits

  // The executor notes these as it runs the plan.
  bool lacks_scratch = false;                      // a step's scratch memory has grown since the last layout
  size_t first_parallel = 0, end_of_parallel = 0;  // the steps among which some used several threads
};

// For the batch's graph, after the passes.
Plan make_plan(Graph graph, const Batch& batch, const Settings& settings, const Engine& engine);

// These two are the parts of that which depend on sizes. A step whose views have not `changed` keeps its kernel, if it
// can.
void prepare_step(Plan& plan, size_t step, bool changed, const Settings& settings, const Engine& engine);
void lay_out(Plan& plan, const Settings& settings, const Engine& engine);

// The task's operands, with no kernel and nothing freed or reused.
Plan::Step bare_step(const Graph& graph, const Task& task);

// Fills in the lengths of the waves.
void find_waves(Plan& plan, const Settings& settings);

// Fills in the arena's offsets and size.
void lay_out_arena(Plan& plan, bool with_scratch);

// Throws an Error if memory is used after it is freed, or by two values at once.
void verify_plan(const Plan& plan);

}  // namespace singa
