// The memory planner. An allocation gets memory at its first write and gives it up after its last read.
#include "graph/plan/plan.h"

#include "graph/ir/cost.h"
#include "graph/ir/program.h"

namespace singa {
namespace {

// A dying input that the output can overwrite, because each element is read just where it is then written.
int reusable_allocation(const Graph& graph, const Task& task, size_t o, const Indices& dying) {
  const Use& output = task.outputs[o];
  if (!has(task.op(), kInPlace) || is_reduced(task, o)) return -1;
  if (graph.values[output.value].base >= 0 || !graph.allocation_of(output.value).fresh) return -1;
  for (int allocation : dying) {
    if (allocation < 0 || graph.allocations[allocation].bytes != graph.allocation_of(output.value).bytes) continue;
    const auto here = [&](const Use& use) { return graph.values[use.value].allocation == allocation; };
    const auto aligned = [&](const Use& input) { return !here(input) || input.view == output.view; };
    if (std::ranges::none_of(task.outputs, here) && std::ranges::all_of(task.inputs, aligned)) return allocation;
  }
  return -1;
}

// A task that cannot be prepared, as for want of memory, is prepared again when it runs. An error then reaches only
// what depends on it.
Kernel prepare(const Engine& engine, const Task& task, const InputAliases& aliases) try {
  return engine.prepare(task, aliases);
} catch (const std::exception&) {
  return [&engine, task, aliases](const Arguments& arguments) { engine.prepare(task, aliases)(arguments); };
}

// Whether the second input of a product has as many elements as a live block, which is no other operand of the task.
bool reads_whole_weight(const Graph& graph, const Task& task) {
  if (!has(task.op(), kEpilogue)) return false;
  View view = task.inputs[1].view;
  view.offset = 0;  // the executor checks it, because it can differ between batches
  const int allocation = graph.values[task.inputs[1].value].allocation;
  const auto is_there = [&](const Use& use) { return graph.values[use.value].allocation == allocation; };
  return graph.allocations[allocation].live && view.covers(graph.allocations[allocation].bytes) &&
         std::ranges::count_if(task.inputs, is_there) == 1 && std::ranges::none_of(task.outputs, is_there);
}

int last_update_in(const Task& task, const Batch& batch) {
  int last = batch.nodes[task.node].is_update ? task.node : -1;
  for (int node : task.fused) {
    if (batch.nodes[node].is_update) last = std::max(last, node);
  }
  return last;
}

}  // namespace

Plan::Step bare_step(const Graph& graph, const Task& task) {
  Plan::Step step;
  for (const Use& use : task.inputs)
    step.inputs.push_back({use.view.byte_offset(), graph.values[use.value].allocation, false, -1});
  for (const Use& use : task.outputs) {
    const Value& value = graph.values[use.value];
    step.outputs.push_back({use.view.byte_offset(), value.allocation, value.base >= 0, -1});
  }
  return step;
}

Plan make_plan(Graph optimized, const Batch& batch, const Settings& settings, const Engine& engine) {
  Plan plan{std::move(optimized)};
  const Graph& graph = plan.graph;
  plan.steps.resize(graph.tasks.size());
  std::vector<bool> used_later(graph.allocations.size());
  for (size_t t = graph.tasks.size(); t-- > 0;) {
    const Task& task = graph.tasks[t];
    Plan::Step& step = plan.steps[t] = bare_step(graph, task);
    const auto use = [&](const Plan::Access& access) {
      if (!used_later[access.allocation] && !graph.allocations[access.allocation].live)
        step.frees.push_back(access.allocation);
      used_later[access.allocation] = true;
    };
    std::ranges::for_each(step.inputs, use);
    std::ranges::for_each(step.outputs, use);
    prepare_step(plan, t, true, settings, engine);
    // A collective that is left out would leave the other processes waiting.
    if (task.op() != Op::Collective && task.op() != Op::Wait) step.last_update = last_update_in(task, batch);
    if (step.last_update >= 0) plan.end_of_updates = std::max(plan.end_of_updates, t + 1);
  }
  for (size_t slot = 0; slot < batch.slots.size(); ++slot) {
    if (!used_later[slot] && !graph.allocations[slot].live && !graph.allocations[slot].fresh)
      plan.unused.push_back(slot);
  }
  plan.checks_guard_bytes = settings.guard_bytes;
  lay_out(plan, settings, engine);
  return plan;
}

void prepare_step(Plan& plan, size_t t, bool changed, const Settings& settings, const Engine& engine) {
  const Task& task = plan.graph.tasks[t];
  Plan::Step& step = plan.steps[t];
  Indices dying;
  for (int allocation : step.frees) {
    if (std::ranges::count(step.inputs, allocation, &Plan::Access::allocation) > 0) dying.push_back(allocation);
  }
  for (size_t o = 0; o < step.outputs.size() && settings.enables(Pass::InPlace); ++o) {
    const int reused = reusable_allocation(plan.graph, task, o, dying);
    changed |= std::exchange(step.outputs[o].reuses, reused) != reused;
    std::ranges::replace(dying, reused, -1);
  }
  if (!changed) return;

  InputAliases aliases(task.inputs.size(), -1);
  for (size_t i = 0; i < step.inputs.size(); ++i) step.inputs[i].offset = task.inputs[i].view.byte_offset();
  for (size_t o = 0; o < step.outputs.size(); ++o) {
    Plan::Access& output = step.outputs[o];
    output.offset = task.outputs[o].view.byte_offset();
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      if (step.inputs[i].allocation == output.allocation || step.inputs[i].allocation == output.reuses) aliases[i] = o;
    }
  }
  step.moves_memory = is_copy(task) && step.outputs[0].reuses >= 0;
  step.takes_spaced_rows = has(task.op(), kSpaced) && settings.enables(Pass::Append);
  step.nanoseconds = estimated_nanoseconds(task);
  const bool packs = settings.enables(Pass::PackWeights) && step.nanoseconds > kLargestStepOfWave;
  step.weight_format = packs && reads_whole_weight(plan.graph, task) ? engine.weight_format(task) : WeightFormat();
  if (!is_host_call(task.op())) step.kernel = prepare(engine, task, aliases);
}

void lay_out(Plan& plan, const Settings& settings, const Engine& engine) {
  plan.lacks_scratch = true;  // so that a layout which throws is made again
  plan.arena_offsets.assign(plan.graph.allocations.size(), -1);
  plan.arena_bytes = plan.total_bytes = 0;
  for (const Allocation& allocation : plan.graph.allocations) plan.total_bytes += allocation.bytes;
  for (Plan::Step& step : plan.steps) {
    step.wave_length = 1;
    step.scratch_bytes = step.scratch_needed;
    step.scratch_offset = -1;
  }
  if (settings.enables(Pass::SideBySide) && engine.uses_host_memory() && !settings.guard_bytes)
    find_waves(plan, settings);
  if (settings.enables(Pass::Arena) && !settings.guard_bytes) lay_out_arena(plan, settings.enables(Pass::Scratch));
  if (settings.verify) verify_plan(plan);
  plan.lacks_scratch = false;
}

}  // namespace singa
