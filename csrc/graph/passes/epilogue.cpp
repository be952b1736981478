// Attaches a Map to the matrix product or convolution whose result it reads, so that it runs on each
// part of that result while it is in cache: bias, activation, residual, batch norm in eval mode.
//
// It is legal when the Map reads all of the result through one view, its operands can be seen as
// matrices of the result's rows and columns, and it writes nothing that the product reads.
#include "graph/ir/usage.h"
#include "graph/passes/pairing.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"
#include "graph/runtime/engine.h"

namespace singa::passes {
namespace {

bool takes_epilogue(const Task& task, const Engine& engine) {
  if (!has(task.op(), kEpilogue) || !task.operation.program.empty()) return false;
  is_depthwise(task);  // which guards the only sizes that an engine may decide by
  return engine.takes_epilogue(example_of(task));
}

std::optional<Task> attach(const Graph& graph, const std::vector<bool>& read_once, const Task& anchor,
                           const Task& reader, size_t input) {
  if (reader.op() != Op::Map) return {};
  const Use& result = anchor.outputs[0];
  const Size bytes = graph.allocation_of(result.value).bytes;
  const auto allocation = [&](const Use& use) { return graph.values[use.value].allocation; };
  const auto touches = [&](const std::vector<Use>& uses, const Use& use) {
    return std::ranges::count(uses, allocation(use), allocation);
  };
  if (!reader.inputs[input].view.covers(bytes) || touches(reader.inputs, result) > 1) return {};
  for (const Use& output : reader.outputs) {
    if (touches(anchor.inputs, output) || allocation(output) == allocation(result)) return {};
  }
  // After an error in the product, all outputs are skipped.
  Flags from_anchor(reader.inputs.size());
  from_anchor[input] = true;
  if (std::ranges::count(outputs_reached(reader, from_anchor), false) > 0) return {};

  const View matrix = result_matrix(anchor);
  Task map = reader, shape{{}, {{result.value, matrix}}, {}};
  if (!align(map, reader.inputs[input].view, shape, 0) || shape.inputs[0].view.rank() != 2) return {};

  // If nothing else needs the product, it is made where the Map's result goes.
  const Use& first = map.outputs[0];
  const bool shares = read_once[result.value] && map.outputs.size() == 1 && first.view == matrix &&
                      graph.values[first.value].base < 0 && !touches(map.inputs, first);
  Task task = anchor;
  task.keeps_result = !read_once[result.value];
  if (shares) task.outputs[0].value = first.value;
  if (!shares) task.outputs.insert(task.outputs.end(), map.outputs.begin(), map.outputs.end());
  for (size_t i = 0; i < map.inputs.size(); ++i) {
    if (i != input) task.inputs.push_back(std::move(map.inputs[i]));
  }
  task.epilogue_inputs = map.inputs.size() - 1;
  task.operation.program = std::move(map.operation.program);
  for (Instruction& instruction : task.operation.program) {
    const size_t index = instruction.index;
    if (instruction.kind == Instruction::Kind::Store) instruction.index += !shares;
    if (instruction.reads())
      instruction.index = index == input ? kAnchorResult : anchor.inputs.size() + index - (index > input);
  }
  task.fused = std::move(map.fused);
  task.fused.push_back(map.node);
  return task;
}

}  // namespace

void attach_epilogues(Graph& graph, const Engine& engine) {
  const Usage usage(graph);
  std::vector<bool> read_once(graph.values.size());
  std::vector<int> readers;
  bool any = false;
  for (const Task& task : graph.tasks) {
    if (!takes_epilogue(task, engine)) continue;
    usage.readers(task.outputs[0].value, readers);
    read_once[task.outputs[0].value] = usage[task.outputs[0].value].written_once && readers.size() == 1;
    any = true;
  }
  if (!any) return;
  join_pairs(graph, [&](const Task& anchor, const Task& reader, size_t input) {
    return takes_epilogue(anchor, engine) ? attach(graph, read_once, anchor, reader, input) : std::nullopt;
  });
}

}  // namespace singa::passes
