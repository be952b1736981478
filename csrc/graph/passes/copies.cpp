// A kernel without a program reads the source of a copy instead of the copy, if the source is not
// overwritten in between and lies as the kernel needs it. That is most of the `contiguous` and
// `reshape` calls before a matrix product. Programs lose their copies and zero-fills to inlining.
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

bool can_read(const Task& task, size_t input, const View& view) {
  View unmoved = view;
  unmoved.offset = task.inputs[input].view.offset;
  if (unmoved == task.inputs[input].view) return true;
  const size_t last = view.rank() - 1;
  return info(task.op()).inputs[input].layout == Role::Layout::Matrix &&
         (view.strides[last] == 1 || view.strides[last - 1] == 1);
}

}  // namespace

void forward_copies(Graph& graph) {
  const Usage usage(graph);
  for (int t = 0; t < std::ssize(graph.tasks); ++t) {
    Task& task = graph.tasks[t];
    if (runs_program(task.op()) || is_host_call(task.op())) continue;
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      Use& input = task.inputs[i];
      while (usage[input.value].written_once && is_copy(graph.tasks[usage[input.value].producer])) {
        const Task& copy = graph.tasks[usage[input.value].producer];
        const std::optional<Use> source = through_copy(copy.inputs[0], copy.outputs[0].view, input.view);
        if (!source || usage[source->value].overwritten <= t || !can_read(task, i, source->view)) break;
        input = *source;
      }
    }
  }
}

}  // namespace singa::passes
