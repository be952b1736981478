// The memory planner. A place gets memory at its first write and gives it up after its last read.
#include "graph/plan.h"

#include "graph/passes/passes.h"

namespace singa {
namespace {

// A dying input of a Map that the output can overwrite, because each element is read just where
// it is then written.
int reusable_place(const Graph& graph, const Task& task, const Use& output, const std::vector<int>& dying) {
  for (int place : dying) {
    if (graph.places[place].bytes != graph.place_of(output.value).bytes) continue;
    const auto here = [&](const Use& use) { return graph.values[use.value].place == place; };
    const auto aligned = [&](const Use& input) { return !here(input) || input.view == output.view; };
    if (std::ranges::none_of(task.outputs, here) && std::ranges::all_of(task.inputs, aligned)) return place;
  }
  return -1;
}

}  // namespace

Plan make_plan(const Batch& batch, const Settings& settings, Engine engine) {
  Graph graph(batch);
  optimize(graph, settings);

  Plan plan{graph.places, std::vector<Plan::Step>(graph.tasks.size())};
  std::vector<bool> used_later(graph.places.size());
  for (size_t t = graph.tasks.size(); t-- > 0;) {
    const Task& task = graph.tasks[t];
    Plan::Step& step = plan.steps[t];
    step.node = task.node;
    const auto access = [&](const Use& use) {
      const int place = graph.values[use.value].place;
      if (!used_later[place] && !graph.places[place].live) step.frees.push_back(place);
      used_later[place] = true;
      return Plan::Access{place, use.view.byte_offset()};
    };
    for (const Use& input : task.inputs) step.inputs.push_back(access(input));
    std::vector<int> dying = step.frees;
    std::vector<bool> overwritten(task.inputs.size());
    for (const Use& use : task.outputs) {
      Plan::Access output = access(use);
      output.partial = graph.values[use.value].base >= 0;
      if (task.op() == Op::Map && !output.partial) output.reuses = reusable_place(graph, task, use, dying);
      std::erase(dying, output.reuses);
      for (size_t i = 0; i < step.inputs.size(); ++i) {
        if (step.inputs[i].place == output.place || step.inputs[i].place == output.reuses) overwritten[i] = true;
      }
      step.outputs.push_back(output);
    }
    if (task.op() != Op::Fallback) step.kernel = engine(task, overwritten);
  }
  return plan;
}

}  // namespace singa
