// A task that repeats an earlier one on the same values is dropped, if its results are temporaries
// and the earlier results are not overwritten. Scalars change from batch to batch, so the pairs
// that were found equal are noted in the graph, for the plan cache to check.
#include <unordered_map>

#include "graph/ir/usage.h"
#include "graph/passes/passes.h"

namespace singa::passes {
namespace {

using Kind = Instruction::Kind;

uint64_t hash_of(const Task& task, const Batch& batch) {
  uint64_t hash = static_cast<uint64_t>(task.op());
  const auto mix = [&](uint64_t word) { hash = (hash ^ word ^ hash >> 29) * 0x9E3779B97F4A7C15; };
  for (const Use& input : task.inputs) {
    mix(input.value);
    mix(input.view.offset.example());
  }
  for (const Instruction& step : task.operation.program)
    mix(step.kind == Kind::Scalar ? batch.scalars[step.index].bits() : step.function);
  for (int64_t attribute : task.operation.attributes.words()) mix(attribute);
  mix(task.outputs[0].view.numel().example());
  return hash;
}

bool repeats(const Task& a, const Task& b, const Batch& batch) {
  const auto same_step = [&](Instruction x, const Instruction& y) {
    if (x.kind == Kind::Scalar && y.kind == Kind::Scalar &&
        batch.scalars[x.index].bits() == batch.scalars[y.index].bits())
      x.index = y.index;
    return x == y;
  };
  return a.op() == b.op() && a.operation.attributes == b.operation.attributes &&
         std::ranges::equal(a.inputs, b.inputs, {}, &Use::value, &Use::value) &&
         std::ranges::equal(a.inputs, b.inputs, {}, &Use::view, &Use::view) &&
         std::ranges::equal(a.outputs, b.outputs, {}, &Use::view, &Use::view) &&
         std::ranges::equal(a.operation.program, b.operation.program, same_step);
}

// A boolean constant is likely to flip, as the flag of a stopping criterion does, and that would cost a new plan.
bool sets_flag(const Task& task) {
  return task.op() == Op::Map && task.inputs.empty() && task.outputs[0].view.dtype == DType::Bool;
}

}  // namespace

void share_common_subexpressions(Graph& graph, const Batch& batch) {
  const Usage usage(graph);
  std::vector<int> alias(graph.values.size(), -1);
  std::unordered_map<uint64_t, const Task*> seen(graph.tasks.size());
  const auto is_written_once = [&](const Use& output) { return usage[output.value].written_once; };
  const auto lasts = [&](const Use& output) {
    return graph.values[output.value].base < 0 && usage[output.value].overwritten == kNever;
  };
  for (Task& task : graph.tasks) {
    for (Use& input : task.inputs) {
      if (alias[input.value] >= 0) input.value = alias[input.value];
    }
    // Only a program's scalars can be compared.
    const bool opaque =
        is_host_call(task.op()) || (!runs_program(task.op()) && !batch.nodes[task.node].scalars.empty());
    if (opaque || sets_flag(task) || !std::ranges::all_of(task.outputs, lasts)) continue;
    const Task*& earlier = seen[hash_of(task, batch)];
    if (!earlier || !std::ranges::all_of(task.outputs, is_written_once) || !repeats(*earlier, task, batch)) {
      earlier = &task;
      continue;
    }
    for (size_t i = 0; i < task.operation.program.size(); ++i) {
      const Instruction& step = task.operation.program[i];
      if (step.kind == Kind::Scalar) graph.equal_scalars.emplace_back(earlier->operation.program[i].index, step.index);
    }
    if (has(task.op(), kSized)) graph.equal_attributes.emplace_back(earlier->node, task.node);
    for (size_t o = 0; o < task.outputs.size(); ++o) alias[task.outputs[o].value] = earlier->outputs[o].value;
    task.outputs.clear();
  }
  graph.drop_emptied();
}

}  // namespace singa::passes
