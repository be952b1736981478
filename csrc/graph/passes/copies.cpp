// A kernel without a program reads the source of a copy instead of the copy, if the source is not
// overwritten in between and lies as the kernel needs it. That is most of the `contiguous` and
// `reshape` calls before a matrix product. Programs lose their copies and zero-fills to inlining.
//
// A product also reads its right operand through a cast that loses nothing, such as that of an int8 weight.
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

bool can_read(const Task& task, size_t input, const View& view) {
  View unmoved = view;
  unmoved.dtype = task.inputs[input].view.dtype;
  unmoved.offset = task.inputs[input].view.offset;
  if (unmoved == task.inputs[input].view) return true;
  const size_t last = view.rank() - 1;
  return info(task.op()).inputs[input].layout == Role::Layout::Matrix &&
         (view.strides[last] == 1 || view.strides[last - 1] == 1);
}

bool is_exact_widening(const Task& task, const Engine& engine) {
  using Kind = Instruction::Kind;
  const Program& program = task.operation.program;
  if (task.op() != Op::Map || task.inputs.size() != 1 || program[0].kind != Kind::Load) return false;
  const DType from = program[0].dtype;
  const auto holds_it = [&](const Instruction& instruction) {
    const bool is_wider_float =
        compute_type(instruction.dtype) == DType::F32 && item_size(instruction.dtype) > item_size(from);
    return (instruction.kind == Kind::Cast || instruction.kind == Kind::Store) && is_wider_float;
  };
  return engine.widens_weights(from) && std::all_of(program.begin() + 1, program.end(), holds_it);
}

}  // namespace

void forward_copies(Graph& graph, const Engine& engine) {
  const Usage usage(graph);
  for (int t = 0; t < std::ssize(graph.tasks); ++t) {
    Task& task = graph.tasks[t];
    if (runs_program(task.op()) || is_host_call(task.op())) continue;
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      Use& input = task.inputs[i];
      while (usage[input.value].written_once) {
        const Task& copy = graph.tasks[usage[input.value].producer];
        if (!is_copy(copy) && !(task.op() == Op::MatMul && i == 1 && is_exact_widening(copy, engine))) break;
        const std::optional<Use> source = through_copy(copy.inputs[0], copy.outputs[0].view, input.view);
        if (!source || usage[source->value].overwritten <= t || !can_read(task, i, source->view)) break;
        input = *source;
      }
    }
  }
}

}  // namespace singa::passes
