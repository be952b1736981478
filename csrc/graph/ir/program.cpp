#include "graph/ir/program.h"

namespace singa {
namespace {

using Kind = Instruction::Kind;

using Positions = SmallVector<int, kMaxInstructions>;

// Keeps the marked items, and returns the new position of each.
template <class T>
Positions compact(std::vector<T>& items, const Flags& kept) {
  Positions positions(items.size());
  int count = 0;
  for (int i = 0; i < std::ssize(items); ++i) {
    if (!kept[i]) continue;
    if (count != i) items[count] = std::move(items[i]);
    positions[i] = count++;
  }
  items.resize(count);
  return positions;
}

}  // namespace

template <class Int>
void keep_outputs(BasicTask<Int>& task, const Flags& kept) {
  Program& program = task.operation.program;
  const size_t anchor_inputs = task.anchor_inputs();
  Flags needed(program.size()), read(task.inputs.size());
  std::fill_n(read.begin(), anchor_inputs, true);
  for (size_t i = program.size(); i-- > 0;) {
    const Instruction& instruction = program[i];
    if (instruction.kind == Kind::Store) needed[i] = kept[instruction.index];
    if (!needed[i]) continue;
    if (instruction.reads() && instruction.index != kAnchorResult) read[instruction.index] = true;
    for (int a = 0; a < instruction.arity; ++a) needed[instruction.arguments[a]] = true;
  }
  const Positions terms = compact(program, needed);
  const Positions inputs = compact(task.inputs, read);
  const Positions outputs = compact(task.outputs, kept);
  for (Instruction& instruction : program) {
    for (int a = 0; a < instruction.arity; ++a) instruction.arguments[a] = terms[instruction.arguments[a]];
    if (instruction.kind == Kind::Store) instruction.index = outputs[instruction.index];
    if (instruction.reads() && instruction.index != kAnchorResult) instruction.index = inputs[instruction.index];
  }
  if (!runs_program(task.op())) task.epilogue_inputs = task.inputs.size() - anchor_inputs;
  if (task.op() == Op::Reduce && std::ranges::none_of(program, &Instruction::reduces)) task.operation.op = Op::Map;
}

template <class Int>
Flags outputs_reached(const BasicTask<Int>& task, const Flags& inputs) {
  const bool anchor = std::count(inputs.begin(), inputs.begin() + task.anchor_inputs(), true) > 0;
  Flags terms, outputs(task.outputs.size(), anchor);
  for (const Instruction& instruction : task.operation.program) {
    bool reached = anchor || (instruction.reads() && instruction.index != kAnchorResult && inputs[instruction.index]);
    for (int a = 0; a < instruction.arity; ++a) reached = reached || terms[instruction.arguments[a]];
    terms.push_back(reached);
    if (instruction.kind == Kind::Store) outputs[instruction.index] = reached;
  }
  return outputs;
}

template <class Int>
bool is_depthwise(const BasicTask<Int>& task) {
  if (!has(task.op(), kConvolution)) return false;
  const BasicDims<Int>& weight = (task.op() == Op::ConvWeightGrad ? task.outputs[0] : task.inputs[1]).view.sizes;
  return weight[0] > 1 && weight[0] == task.operation.attributes.template as<Window>().groups && weight[1] == 1;
}

template <class Int>
BasicView<Int> result_matrix(const BasicTask<Int>& task) {
  const BasicView<Int>& result = task.outputs[0].view;
  const Int columns = result.sizes[info(task.op()).outputs[0].layout == Role::Layout::Image ? 1 : result.rank() - 1];
  return {DType::F32, {result.numel() / columns, columns}, {columns, 1}};
}

template <class Int>
bool is_reduced(const BasicTask<Int>& task, size_t output) {
  return task.op() != Op::Map && std::ranges::any_of(task.operation.program, [&](const Instruction& instruction) {
           return instruction.reduces() && instruction.index == static_cast<int>(output);
         });
}

template <class Int>
bool gathers(const BasicTask<Int>& task) {
  return std::ranges::any_of(task.inputs, [](const auto& input) { return input.view.indirect; });
}

#define SINGA_INSTANTIATE(Int)                                         \
  template void keep_outputs(BasicTask<Int>&, const Flags&);           \
  template Flags outputs_reached(const BasicTask<Int>&, const Flags&); \
  template bool is_depthwise(const BasicTask<Int>&);                   \
  template BasicView<Int> result_matrix(const BasicTask<Int>&);        \
  template bool is_reduced(const BasicTask<Int>&, size_t);             \
  template bool gathers(const BasicTask<Int>&);
SINGA_INSTANTIATE(int64_t)
SINGA_INSTANTIATE(Size)
#undef SINGA_INSTANTIATE

}  // namespace singa
