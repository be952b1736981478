// Attaches a Map to the matrix product or convolution whose result it reads, so that it runs on each
// part of that result while it is in cache: bias, activation, residual, batch norm in eval mode. A Reduce
// is attached too if it sums each column, as batch norm does in training.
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

bool sums_columns(const Task& map) {
  const Program& program = map.operation.program;
  return std::ranges::all_of(program, [&](const Instruction& store) {
    if (!store.reduces()) return true;
    const View& sums = map.outputs[store.index].view;
    const ReduceOp how{store.function};
    return (how == ReduceOp::Sum || how == ReduceOp::Squares) &&
           compute_type(program[store.arguments[0]].dtype) == DType::F32 && sums.strides[0] == 0 &&
           sums.strides[1] == 1;
  });
}

// The output that can overwrite the product, if nothing else needs that; else -1.
int overwriting_output(const Task& map, size_t input) {
  const Program& program = map.operation.program;
  int found = -1;
  for (const Instruction& instruction : program) {
    const bool reads_product =
        std::ranges::any_of(std::span(instruction.arguments).first(instruction.arity),
                            [&](int a) { return program[a].reads() && program[a].index == static_cast<int>(input); });
    if (reads_product && (found >= 0 || instruction.reduces())) return -1;
    if (instruction.kind != Instruction::Kind::Store || instruction.reduces()) continue;
    if (std::exchange(found, instruction.index) >= 0) return -1;
  }
  return found;
}

std::optional<Task> attach(const Graph& graph, const std::vector<bool>& read_once, const Task& anchor,
                           const Task& reader, size_t input) {
  if (reader.op() == Op::Scatter) return {};
  const Use& result = anchor.outputs[0];
  const Size bytes = graph.allocation_of(result.value).bytes;
  const auto allocation = [&](const Use& use) { return graph.values[use.value].allocation; };
  const auto touches = [&](const std::vector<Use>& uses, const Use& use) {
    return std::ranges::count(uses, allocation(use), allocation);
  };
  if (!result.view.covers(bytes) || !reader.inputs[input].view.covers(bytes) || touches(reader.inputs, result) > 1)
    return {};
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
  if (!sums_columns(map)) return {};

  // If nothing else needs the product, it is made where the Map's result goes.
  int shared = read_once[result.value] ? overwriting_output(map, input) : -1;
  if (shared >= 0) {
    const Use& output = map.outputs[shared];
    if (!(output.view == matrix) || graph.values[output.value].base >= 0 || touches(map.inputs, output)) shared = -1;
  }
  Task task = anchor;
  task.keeps_result = !read_once[result.value];
  for (int o = 0; o < std::ssize(map.outputs); ++o)
    o == shared ? void(task.outputs[0].value = map.outputs[o].value) : task.outputs.push_back(map.outputs[o]);
  for (size_t i = 0; i < map.inputs.size(); ++i) {
    if (i != input) task.inputs.push_back(std::move(map.inputs[i]));
  }
  task.epilogue_inputs = map.inputs.size() - 1;
  task.operation.program = std::move(map.operation.program);
  for (Instruction& instruction : task.operation.program) {
    const size_t index = instruction.index;
    if (instruction.kind == Instruction::Kind::Store)
      instruction.index =
          instruction.index == shared ? 0 : instruction.index + (shared < 0 || instruction.index < shared);
    if (instruction.reads())
      instruction.index = index == input ? kAnchorResult : anchor.inputs.size() + index - (index > input);
  }
  task.fused = std::move(map.fused);
  task.fused.push_back(map.node);
  return task;
}

}  // namespace

bool takes_epilogue(const Task& task, const Engine& engine) {
  if (!has(task.op(), kEpilogue) || !task.operation.program.empty()) return false;
  is_depthwise(task);  // which guards the only sizes that an engine may decide by
  return engine.takes_epilogue(example_of(task));
}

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
    const bool can_run = takes_epilogue(anchor, engine) && engine.runs_as_epilogue(reader.operation.program);
    return can_run ? attach(graph, read_once, anchor, reader, input) : std::nullopt;
  });
}

}  // namespace singa::passes
