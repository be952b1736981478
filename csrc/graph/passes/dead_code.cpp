// Drops the tasks whose results nobody can see. A task that can fail stays, because eager would
// have raised. Every write to a live block stays too: if a later write is skipped after an error,
// the earlier one is what the block must hold.
#include "graph/passes/passes.h"

namespace singa {

void remove_dead_code(Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  std::vector<Task> kept;
  kept.reserve(graph.tasks.size());
  for (auto task = graph.tasks.rbegin(); task != graph.tasks.rend(); ++task) {
    const auto seen = [&](const Use& output) { return needed[output.value] || graph.place_of(output.value).live; };
    if (!can_fail(task->op()) && std::ranges::none_of(task->outputs, seen)) continue;
    for (const Use& input : task->inputs) needed[input.value] = true;
    for (const Use& output : task->outputs) {
      if (const int base = graph.values[output.value].base; base >= 0) needed[base] = true;
    }
    kept.push_back(std::move(*task));
  }
  std::ranges::reverse(kept);
  graph.tasks = std::move(kept);
}

}  // namespace singa
