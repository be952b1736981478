// Drops the tasks, and the outputs of programs, that nobody can see. A task that can fail stays,
// because eager would have raised. Every write to a live allocation stays too (but see dead_stores.cpp).
#include "graph/ir/program.h"
#include "graph/passes/passes.h"

namespace singa::passes {

void remove_dead_code(Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  for (auto task = graph.tasks.rbegin(); task != graph.tasks.rend(); ++task) {
    Flags seen(task->outputs.size());
    // Backwards, because one output may be the base of the next.
    for (size_t o = seen.size(); o-- > 0;) {
      const int value = task->outputs[o].value;
      const int base = graph.values[value].base;
      seen[o] = needed[value] || graph.allocation_of(value).live;
      if (base >= 0 && (seen[o] || !runs_program(task->op()))) needed[base] = true;
    }
    const size_t count = std::ranges::count(seen, true);
    if (count == 0 && !can_fail(task->op())) {
      task->outputs.clear();
      continue;
    }
    if (count < seen.size() && runs_program(task->op())) keep_outputs(*task, seen);
    for (const Use& input : task->inputs) needed[input.value] = true;
  }
  graph.drop_emptied();
}

}  // namespace singa::passes
