// Only the last version of a live block must be stored. This pass moves the versions that a later
// write replaces whole into temporaries, which other passes can then fuse away or drop.
//
// If the later write is skipped after an error, the block keeps a still earlier value. That is what
// eager leaves only if the error comes before both writes, so otherwise the version stays.
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"

namespace singa::passes {
namespace {

// For each task, the last task that can fail among it and those it depends on, or -1.
std::vector<int> latest_risks(const Graph& graph, const Batch& batch) {
  std::vector<int> of_value(graph.values.size(), -1), of_task;
  for (size_t slot = 0; slot < batch.slots.size(); ++slot) of_value[slot] = batch.slots[slot].failed ? kNever : -1;
  int latest = -1;
  for (const Task& task : graph.tasks) {
    if (can_fail(task.op())) latest = static_cast<int>(of_task.size());
    // Any earlier failure cancels a parameter's update.
    int risk = can_fail(task.op()) || batch.nodes[task.node].is_update ? latest : -1;
    for (const Use& input : task.inputs) risk = std::max(risk, of_value[input.value]);
    of_task.push_back(risk);
    for (const Use& output : task.outputs) {
      const int base = graph.values[output.value].base;
      of_value[output.value] = std::max(risk, base >= 0 ? of_value[base] : -1);
    }
  }
  return of_task;
}

}  // namespace

void remove_dead_stores(Graph& graph, const Batch& batch) {
  const std::vector<int> risks = latest_risks(graph, batch);
  const Usage usage(graph);
  std::vector<int> replacer(graph.allocations.size(), -1);  // the next write that stays, if it is a whole one
  for (int t = static_cast<int>(graph.tasks.size()); t-- > 0;) {
    for (const Use& output : graph.tasks[t].outputs) {
      Value& value = graph.values[output.value];
      const Allocation allocation = graph.allocations[value.allocation];
      if (!allocation.live) continue;
      const int next = replacer[value.allocation];
      // Beside a block that already has memory, a temporary must be short-lived or unread.
      const bool cheap = next >= 0 && (allocation.fresh || usage[output.value].last_read < 0 ||
                                       (runs_program(graph.tasks[t].op()) && usage.region(t) == usage.region(next)));
      if (cheap && value.base < 0 && risks[next] < t) {
        value.allocation = static_cast<int>(graph.allocations.size());
        graph.allocations.push_back({allocation.bytes});
      } else {
        replacer[value.allocation] = value.base < 0 ? t : -1;
      }
    }
  }
}

}  // namespace singa::passes
