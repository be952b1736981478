#include "graph/runtime/trace.h"

#include "graph/ir/printer.h"
#include "graph/ir/program.h"
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"

namespace singa {
namespace {

std::string kind_of(const Task& task) {
  const std::string name = info(task.op()).name;
  if (runs_program(task.op())) return gathers(task) ? "gather+" + name : name;
  return task.operation.program.empty() ? name : name + "+map";
}

std::vector<std::string> ops_of(const Task& task, const Batch& batch) {
  Indices nodes = task.fused;
  nodes.push_back(task.node);
  nodes.sort_unique();
  std::vector<std::string> names;
  for (int node : nodes) {
    const std::string_view name = batch.nodes[node].name;
    names.emplace_back(name.starts_with("aten::") ? name.substr(name.rfind(':') + 1) : name);
  }
  return names;
}

// Adds what the graph does not touch.
std::vector<int64_t> bytes_in_use(const Graph& graph, const Batch& batch) {
  std::vector<int64_t> profile = memory_profile(
      graph, [](const Allocation& allocation) { return allocation.fresh || allocation.slot < 0 || !allocation.live; });
  int64_t others = memory_stats().allocated;
  for (size_t slot = 0; slot < batch.slots.size(); ++slot) {
    if (!graph.allocations[slot].fresh && !graph.allocations[slot].live) others -= graph.allocations[slot].bytes;
  }
  for (int64_t& bytes : profile) bytes += others;
  return profile;
}

}  // namespace

std::string kernel_name(const Task& task, const Batch& batch) {
  std::vector<std::string> ops = ops_of(task, batch);
  ops.erase(std::unique(ops.begin(), ops.end()), ops.end());
  std::string name = "singa::" + kind_of(task);
  for (size_t i = 0; i < ops.size(); ++i) name += (i == 0 ? "(" : ", ") + ops[i];
  return name + ")";
}

void print_passes(const Batch& batch, const Settings& settings, const Engine& engine, FlushTrace& trace) {
  passes::Graph graph = passes::recorded_graph(batch);
  trace.graphs.clear();
  passes::optimize(graph, batch, settings, engine,
                   [&](const char* pass) { trace.graphs.emplace_back(pass, to_text(example_of(graph))); });
}

void describe(const Plan& plan, const Batch& batch, FlushTrace& trace) {
  const Graph& graph = plan.graph;
  trace.ops = std::ssize(batch.nodes) - batch.carried;
  trace.deferred = std::ssize(graph.deferred);
  trace.arena_bytes = plan.arena_bytes;
  trace.unplanned_bytes = bytes_in_use(example_of(passes::recorded_graph(batch)), batch);
  const std::vector<int64_t> bytes = bytes_in_use(graph, batch);
  const Usage usage(graph);
  for (size_t t = 0; t < graph.tasks.size(); ++t) {
    const Task& task = graph.tasks[t];
    KernelTrace kernel{plan.steps[t].moves_memory ? "hand_over" : kind_of(task), ops_of(task, batch), {}, {}, bytes[t]};
    const auto follow = [&](int value) {
      if (value >= 0 && usage[value].producer >= 0) kernel.after.push_back(usage[value].producer);
    };
    for (const Use& input : task.inputs) follow(input.value);
    for (size_t o = 0; o < task.outputs.size(); ++o) {
      const Use& output = task.outputs[o];
      follow(graph.values[output.value].base);
      kernel.shapes.emplace_back(output.view.sizes.begin(), output.view.sizes.end());
      if (plan.steps[t].outputs[o].reuses >= 0) kernel.bytes -= graph.allocation_of(output.value).bytes;
    }
    trace.kernels.push_back(std::move(kernel));
  }
}

}  // namespace singa
