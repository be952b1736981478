#pragma once

#include <functional>

#include "graph/ir/verifier.h"
#include "graph/runtime/batch.h"
#include "graph/runtime/engine.h"
#include "graph/runtime/settings.h"

namespace singa::passes {

// One task for each node. Slot n has allocation n, and its value before the batch is value n. `sizes` stand for the
// batch's own, if they are given.
Graph recorded_graph(const Batch& batch, std::span<const Size> sizes = {});
// For graphs that are made from this batch.
Verifier verifier_for(const Batch& batch);

// How a graph stands to the memory that its batch has.
struct MemoryNeed {
  bool is_short = false;     // given: the passes must spend time to save memory
  int64_t room = 0;          // given with that, and then the rise that they have planned for
  int64_t for_backward = 0;  // the room that deferring as usual would take
};

// Runs the passes, and leaves the tasks in the order of the schedule. `after_pass` is called with the name of each, and
// first with "recorded".
MemoryNeed optimize(Graph& graph, const Batch& batch, const Settings& settings, const Engine& engine,
                    const std::function<void(const char* pass)>& after_pass = {}, MemoryNeed need = {});

// Each file of this folder opens with what its pass does, and when it may.
void remove_dead_stores(Graph& graph, const Batch& batch);
void remove_dead_code(Graph& graph);
void add_slices_alone(Graph& graph, const Batch& batch);
void share_common_subexpressions(Graph& graph, const Batch& batch);
void sink_carried(Graph& graph, const Batch& batch);
size_t detach_deferrable(Graph& graph, const Batch& batch, const Settings& settings);
Size room_for_backward(const Graph& graph, size_t deferrable);
void defer_last(Graph& graph, size_t count, const Batch& batch, const Settings& settings, const Engine& engine,
                bool is_short);
void choose_layouts(Graph& graph, bool propagate, bool always);
void forbid_winograd(Graph& graph);
void recompute_across(Graph& graph, int cut, const Settings& settings, const Engine& engine);
void recompute_across_peaks(Graph& graph, const Settings& settings, const Engine& engine, bool is_short);
void forward_copies(Graph& graph, const Engine& engine);
void read_quantized_weights(Graph& graph, const Engine& engine);
void inline_producers(Graph& graph, bool through_indices);
void merge_programs(Graph& graph, const Engine& engine);
void split_rows(Graph& graph, const Batch& batch, const Settings& settings, const Engine& engine, bool is_short);
void attach_epilogues(Graph& graph, const Engine& engine);
void narrow_results(Graph& graph, const Engine& engine);
void pad_rows(Graph& graph, const Settings& settings, const Engine& engine);
void order_breadth_first(Graph& graph);
void order_for_memory(Graph& graph);
void postpone_what_waits(Graph& graph);
// Returns `room`, or the least that it could fit the graph into.
int64_t fit_memory(Graph& graph, const Batch& batch, const Engine& engine, int64_t room);
void insert_waits(Graph& graph);

// Whether the task is a product that has no epilogue yet, and can be given one.
bool takes_epilogue(const Task& task, const Engine& engine);

}  // namespace singa::passes
