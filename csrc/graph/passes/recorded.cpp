// The graph of a batch before any pass.
#include "graph/passes/passes.h"

namespace singa::passes {

Graph recorded_graph(const Batch& batch, std::span<const Size> sizes) {
  size_t position = 0;
  const auto next_size = [&]() -> Size { return sizes.empty() ? batch.sizes[position++] : sizes[position++]; };
  const auto next_view = [&](const Operand& operand) {
    View view{operand.view.dtype, {}, {}, next_size(), operand.view.indirect};
    for (size_t d = 0; d < operand.view.rank(); ++d) {
      view.sizes.push_back(next_size());
      view.strides.push_back(next_size());
    }
    return view;
  };

  Graph graph;
  std::vector<int> current;  // each slot's latest value
  for (const Batch::Slot& slot : batch.slots) {
    const int number = static_cast<int>(current.size());
    graph.allocations.push_back({next_size(), number, slot.live, slot.fresh});
    graph.values.push_back({number});
    current.push_back(number);
  }

  const int* next_slot = batch.operand_slots.data();
  int first_scalar = 0;
  graph.tasks.reserve(batch.nodes.size());
  for (const Node& node : batch.nodes) {
    Task task{node.operation, {}, {}, static_cast<int>(graph.tasks.size()), first_scalar};
    for (Instruction& instruction : task.operation.program) {
      if (instruction.kind == Instruction::Kind::Scalar) instruction.index += first_scalar;
    }
    first_scalar += static_cast<int>(node.scalars.size());

    task.inputs.reserve(node.inputs.size());
    const std::span<const int> input_slots(next_slot, node.inputs.size());
    for (const Operand& input : node.inputs) task.inputs.push_back({current[*next_slot++], next_view(input)});
    for (const Operand& output : node.outputs) {
      const int slot = *next_slot++;
      const int previous = current[slot];
      const Size bytes = graph.allocations[slot].bytes;
      View view = next_view(output);
      // A Map can put its result anywhere. Other ops that read their output update it where it is.
      const bool updates = has(task.op(), kUpdatesOutput) ||
                           (task.op() != Op::Map && std::ranges::find(input_slots, slot) != input_slots.end());
      const bool replaces = !updates && (task.op() == Op::Reduce ? view.distinct_bytes() == bytes : view.covers(bytes));
      if (replaces && !batch.slots[slot].live) {
        current[slot] = graph.add_temporary(bytes);
      } else {
        current[slot] = static_cast<int>(graph.values.size());
        graph.values.push_back({graph.values[previous].allocation, replaces ? -1 : previous});
      }
      task.outputs.push_back({current[slot], std::move(view)});
    }
    graph.tasks.push_back(std::move(task));
  }
  return graph;
}

}  // namespace singa::passes
