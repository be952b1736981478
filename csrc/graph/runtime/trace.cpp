#include "graph/runtime/trace.h"

#include "graph/ir/cost.h"
#include "graph/ir/printer.h"
#include "graph/ir/program.h"
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/runtime/observers.h"

namespace singa {
namespace {

constexpr size_t kLargestValues = 5;

std::string kind_of(const Task& task) {
  const std::string name = info(task.op()).name;
  if (runs_program(task.op())) return gathers(task) ? "gather+" + name : name;
  return task.operation.program.empty() ? name : name + "+map";
}

Indices nodes_of(const Task& task) {
  Indices nodes = task.fused;
  nodes.push_back(task.node);
  nodes.sort_unique();
  return nodes;
}

double work_of(const Node& node) { return 1 + estimated_nanoseconds(node); }

std::vector<std::string> ops_of(const Task& task, const Batch& batch) {
  std::vector<std::string> names;
  for (int node : nodes_of(task)) {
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

int64_t untouched_bytes(const Graph& graph, const Batch& batch) {
  int64_t bytes = memory_stats().allocated;
  for (const Allocation& allocation : std::span(graph.allocations).first(batch.slots.size()))
    bytes -= allocation.fresh ? 0 : allocation.bytes;
  return std::max<int64_t>(bytes, 0);
}

Shape shape_of(const Use& use) { return {use.view.sizes.begin(), use.view.sizes.end()}; }

std::vector<ValueTrace> largest_during(const Graph& graph, int peak) {
  std::map<int, ValueTrace> firsts;  // by allocation
  std::vector<int> last(graph.allocations.size());
  for (int t = 0; t < std::ssize(graph.tasks); ++t) {
    for (const auto* uses : {&graph.tasks[t].inputs, &graph.tasks[t].outputs}) {
      for (const Use& use : *uses) {
        const int a = graph.values[use.value].allocation;
        const Allocation& allocation = graph.allocations[a];
        firsts.try_emplace(
            a, ValueTrace{allocation.bytes, shape_of(use), dtype_name(use.view.dtype), t, !allocation.fresh});
        last[a] = t;
      }
    }
  }
  std::vector<ValueTrace> held;
  for (const auto& [a, value] : firsts) {
    if ((value.is_older || value.kernel <= peak) && (graph.allocations[a].live || last[a] >= peak))
      held.push_back(value);
  }
  std::ranges::stable_sort(held, std::greater(), &ValueTrace::bytes);
  if (held.size() > kLargestValues) held.erase(held.begin() + kLargestValues, held.end());
  return held;
}

double flops_of(const Task& task) {
  const bool is_attention = task.op() == Op::Attention || task.op() == Op::AttentionGrad;
  return multiply_adds(task) * (is_attention && task.operation.attributes.as<AttentionOptions>().causal ? 1 : 2);
}

}  // namespace

std::string kernel_name(const Task& task, const Batch& batch) {
  std::vector<std::string> ops = ops_of(task, batch);
  ops.erase(std::unique(ops.begin(), ops.end()), ops.end());
  std::string name = "singa::" + kind_of(task);
  for (size_t i = 0; i < ops.size(); ++i) name += (i == 0 ? "(" : ", ") + ops[i];
  return name + ")";
}

void charge_nodes(const Task& task, const Batch& batch, double seconds) {
  const auto charge = observers::charge.load();
  if (!charge) return;
  const Indices nodes = nodes_of(task);
  double total = 0;
  for (int node : nodes) total += work_of(batch.nodes[node]);
  for (int node : nodes) charge(batch.nodes[node].origin.interval, seconds * work_of(batch.nodes[node]) / total);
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
    KernelTrace& kernel = trace.kernels.emplace_back();
    kernel.name = plan.steps[t].moves_memory ? "hand_over" : kind_of(task);
    kernel.ops = ops_of(task, batch);
    const int heaviest = std::ranges::max(nodes_of(task), {}, [&](int node) { return work_of(batch.nodes[node]); });
    kernel.call_site = batch.nodes[heaviest].origin.call_site;
    kernel.is_repeat = task.is_repeat || (task.node < batch.carried && !has(task.op(), kLight));
    kernel.bytes = bytes[t];
    kernel.flops = flops_of(task);
    const auto follow = [&](int value) {
      if (value >= 0 && usage[value].producer >= 0) kernel.after.push_back(usage[value].producer);
    };
    for (const Use& input : task.inputs) {
      follow(input.value);
      kernel.input_shapes.push_back(shape_of(input));
      kernel.moved_bytes += input.view.distinct_bytes();
    }
    for (size_t o = 0; o < task.outputs.size(); ++o) {
      const Use& output = task.outputs[o];
      follow(graph.values[output.value].base);
      kernel.shapes.push_back(shape_of(output));
      kernel.moved_bytes += output.view.distinct_bytes();
      if (plan.steps[t].outputs[o].reuses >= 0) kernel.bytes -= graph.allocation_of(output.value).bytes;
    }
  }
  trace.untouched_bytes = untouched_bytes(graph, batch);
  trace.largest =
      largest_during(graph, std::ranges::max_element(trace.kernels, {}, &KernelTrace::bytes) - trace.kernels.begin());
}

}  // namespace singa
