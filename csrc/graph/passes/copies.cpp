// A kernel without a program reads the source of a copy instead of the copy, if the source is not
// overwritten in between and lies as the kernel needs it. That is most of the `contiguous` and
// `reshape` calls before a matrix product. Programs lose their copies and zero-fills to inlining.
//
// A product also reads its right operand through a cast that loses nothing, such as that of an int8 weight, and
// attention so reads its keys and values. It also reads heads that a copy only repeats for each group of queries.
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
  const Role::Layout layout = info(task.op()).inputs[input].layout;
  if (layout == Role::Layout::Rows) return view.strides[last] == 1;
  return layout == Role::Layout::Matrix && (view.strides[last] == 1 || view.strides[last - 1] == 1);
}

bool widens(const Task& task, size_t input) {
  return task.op() == Op::MatMul ? input == 1 : task.op() == Op::Attention && (input == 1 || input == 2);
}

// The source of keys or values that were copied from [batch, head, repeat, position, feature].
std::optional<Use> unrepeated(const Graph& graph, const Usage& usage, int reader, const Use& heads) {
  if (!usage[heads.value].written_once) return {};
  const Task& copy = graph.tasks[usage[heads.value].producer];
  if (!is_copy(copy) || copy.inputs[0].view.rank() != 5) return {};
  const auto& [value, from] = copy.inputs[0];
  const BasicDims<Size>&sizes = from.sizes, &strides = from.strides;
  const View merged = dense_view<Size>(from.dtype, {sizes[0], sizes[1] * sizes[2], sizes[3], sizes[4]}, {3, 2, 1, 0});
  if (strides[2] != 0 || strides[4] != 1 || !copy.outputs[0].view.is_contiguous() || !(heads.view == merged) ||
      usage[value].overwritten <= reader)
    return {};
  return Use{value,
             {from.dtype,
              {sizes[0], sizes[1], sizes[3], sizes[4]},
              {strides[0], strides[1], strides[3], strides[4]},
              from.offset}};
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
        if (!is_copy(copy) &&
            !(widens(task, i) && is_exact_widening(copy) && engine.widens_weights(copy.inputs[0].view.dtype)))
          break;
        const std::optional<Use> source = through_copy(copy.inputs[0], copy.outputs[0].view, input.view);
        if (!source || usage[source->value].overwritten <= t || !can_read(task, i, source->view)) break;
        input = *source;
      }
    }
    if (task.op() != Op::Attention) continue;
    const std::optional<Use> key = unrepeated(graph, usage, t, task.inputs[1]);
    const std::optional<Use> value = unrepeated(graph, usage, t, task.inputs[2]);
    if (!key || !value || key->view.sizes != value->view.sizes) continue;
    task.inputs[1] = *key;
    task.inputs[2] = *value;
  }
}

}  // namespace singa::passes
