#include "graph/passes/recipes.h"

#include "graph/ir/program.h"

namespace singa::passes {

std::vector<Recipe> recipes_of(const Graph& graph, std::span<const Task> tasks, const Batch& batch) {
  std::vector<Recipe> recipes(graph.allocations.size());
  std::vector<bool> is_read(recipes.size());
  for (size_t a = 0; a < recipes.size(); ++a)
    recipes[a].is_repeatable = graph.allocations[a].fresh && !graph.allocations[a].live;
  for (int t = 0; t < std::ssize(tasks); ++t) {
    const Task& task = tasks[t];
    const bool is_pure = !is_host_call(task.op()) && !can_fail(task.op()) && !batch.nodes[task.node].is_update;
    for (const Use& input : task.inputs) {
      is_read[graph.values[input.value].allocation] = true;
      recipes[graph.values[input.value].allocation].last_use = t;
    }
    for (const Use& output : task.outputs) {
      const int allocation = graph.values[output.value].allocation;
      Recipe& recipe = recipes[allocation];
      recipe.is_repeatable &= is_pure && !is_read[allocation] && recipe.last_use < t;
      recipe.writers.push_back(t);
      recipe.value = output.value;
      recipe.last_use = t;
    }
  }
  for (Recipe& recipe : recipes) recipe.is_repeatable &= !recipe.writers.empty();
  return recipes;
}

Task repeat_writer(Graph& graph, const Task& writer, int allocation, int& latest) {
  const auto is_wanted = [&](const Use& output) { return graph.values[output.value].allocation == allocation; };
  Task task = writer;
  task.is_repeat = true;
  if (!task.operation.program.empty()) {
    Flags kept;
    for (const Use& output : task.outputs) kept.push_back(is_wanted(output));
    if (!runs_program(task.op())) kept[0] = true;
    keep_outputs(task, kept);
  }
  for (Use& output : task.outputs) {
    if (!is_wanted(output) || latest < 0) {
      const bool wanted = is_wanted(output);
      output.value = graph.add_temporary(graph.allocation_of(output.value).bytes);
      if (wanted) latest = output.value;
      continue;
    }
    graph.values.push_back({graph.values[latest].allocation, latest});
    output.value = latest = static_cast<int>(graph.values.size()) - 1;
  }
  return task;
}

}  // namespace singa::passes
