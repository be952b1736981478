// The gradient of a slice is a tensor of zeros with that slice filled in, and autograd adds those tensors up whole. A
// loop over n slices would take n times as long as it needs. This pass adds each slice alone, in the sum's own memory.
//
// The sum so far and the zeros must be temporaries that nothing else reads afterwards. Outside the slice, a negative
// zero then keeps its sign.
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

using Kind = Instruction::Kind;

// The number of the batch's scalar with which the task fills its result, or -1.
int filled_scalar(const Task& task) {
  const Program& program = task.operation.program;
  return task.op() == Op::Map && program.size() == 2 && program[0].kind == Kind::Scalar ? program[0].index : -1;
}

bool adds_whole_tensors(const Graph& graph, const Task& task) {
  if (task.op() != Op::Map || task.inputs.size() != 2 || task.outputs.size() != 1) return false;
  const View& view = task.outputs[0].view;
  const auto is_whole = [&](const Use& use) {
    const Allocation& allocation = graph.allocation_of(use.value);
    return !allocation.live && use.view == view && view.covers(allocation.bytes);
  };
  // The sizes come last, because each comparison of them may become a guard.
  const auto is_partial = [&](const Use& use) { return graph.values[use.value].base >= 0; };
  return std::ranges::any_of(task.inputs, is_partial) &&
         task.operation.program == binary_program(Formula::Add, view.dtype) && is_whole(task.outputs[0]) &&
         std::ranges::all_of(task.inputs, is_whole);
}

}  // namespace

void add_slices_alone(Graph& graph, const Batch& batch) {
  const Usage usage(graph);
  std::vector<int> readers;
  for (int t = 0; t < std::ssize(graph.tasks); ++t) {
    Task& add = graph.tasks[t];
    if (!adds_whole_tensors(graph, add)) continue;
    const int sum = add.inputs[0].value, padded = add.inputs[1].value, result = add.outputs[0].value;
    const int zeros = graph.values[padded].base;
    const auto ends_here = [&](int value) {
      return usage[value].producer >= 0 && usage[value].last_read == t && usage[value].overwritten == kNever;
    };
    if (zeros < 0 || sum == padded || !ends_here(sum) || !ends_here(padded) || !usage[result].written_once) continue;
    usage.readers(padded, readers);
    if (readers.size() > 1 || usage[zeros].producer < 0 || usage[zeros].last_read >= 0 || graph.values[zeros].base >= 0)
      continue;
    const Task& fill = graph.tasks[usage[zeros].producer];
    Task& write = graph.tasks[usage[padded].producer];
    const int scalar = filled_scalar(fill);
    const DType dtype = add.outputs[0].view.dtype;
    if (scalar < 0 || batch.scalars[scalar].bits() != 0 || write.op() != Op::Map || write.outputs.size() > 1 ||
        write.outputs[0].view.dtype != dtype)
      continue;

    graph.zero_scalars.push_back(scalar);
    const View slice = write.outputs[0].view;
    const Use alone{graph.add_temporary(slice.numel() * item_size(dtype)),
                    dense_view(dtype, slice.sizes, innermost_first(slice))};
    write.outputs[0] = alone;
    add.inputs = {{sum, slice}, alone};
    add.outputs[0].view = slice;
    graph.values[result] = {graph.values[sum].allocation, sum};
  }
}

}  // namespace singa::passes
