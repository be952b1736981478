// Lets kernels run while a collective is on the network. To every other pass a collective is one
// task. These two come last, so nothing can then move, free or recompute what it is still using.
#include "graph/passes/passes.h"

namespace singa::passes {
namespace {

bool touches(const Graph& graph, const std::vector<Use>& uses, const std::vector<Use>& others) {
  return std::ranges::any_of(uses, [&](const Use& use) {
    const auto same_allocation = [&](const Use& other) {
      return graph.values[other.value].allocation == graph.values[use.value].allocation;
    };
    return std::ranges::any_of(others, same_allocation);
  });
}

// It has the collective's operands, so that the planner keeps their memory.
Task wait_for(Graph& graph, const Task& collective) {
  Task wait = collective;
  wait.operation.op = Op::Wait;
  for (Use& output : wait.outputs) {
    wait.inputs.push_back(output);
    graph.values.push_back({graph.values[output.value].allocation, output.value});
    output.value = static_cast<int>(graph.values.size()) - 1;
  }
  return wait;
}

}  // namespace

// Work that needs a collective's result runs when a later collective needs it, or after all the rest.
void postpone_what_waits(Graph& graph) {
  const std::vector<Indices> before = graph.dependencies();
  const auto is_collective = [&](int t) { return graph.tasks[t].op() == Op::Collective; };
  std::vector<bool> waits(before.size());
  for (int t = 0; t < std::ssize(before); ++t) {
    const auto holds_up = [&](int other) { return waits[other] || is_collective(other); };
    waits[t] = !is_collective(t) && std::ranges::any_of(before[t], holds_up);
  }
  graph.sink(waits);
}

// Each wait goes just before the first task that reads what the collective writes, or writes what it uses.
void insert_waits(Graph& graph) {
  std::vector<Task> pending;
  for (Task& task : std::exchange(graph.tasks, {})) {
    std::erase_if(pending, [&](const Task& wait) {
      const bool due = touches(graph, task.inputs, wait.outputs) || touches(graph, task.outputs, wait.inputs);
      if (due) graph.tasks.push_back(wait);
      return due;
    });
    if (task.op() == Op::Collective) pending.push_back(wait_for(graph, task));
    graph.tasks.push_back(std::move(task));
  }
  std::ranges::move(pending, std::back_inserter(graph.tasks));
}

}  // namespace singa::passes
