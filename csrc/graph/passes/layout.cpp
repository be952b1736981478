// Convolution and pooling kernels take and give images channels-last. This pass inserts the
// conversions, and with `propagate` avoids most of them: a temporary stays in the layout in which
// it was made, and elementwise work on it follows, for as long as each view of it can be
// expressed by strides in that layout. Other views, fallbacks and live blocks get a conversion.
#include <optional>

#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

bool is_image(const Role& role) { return role.layout == Role::Layout::Image; }

// The elements of `original`, a dense view of a whole value, also lie in `copy`.
struct Relayout {
  View original;
  Use copy;
  bool original_exists;
  int node;
};

class LayoutPass {
 public:
  LayoutPass(Graph& graph, bool propagate)
      : graph_(graph), propagate_(propagate), usage_(graph), relayouts_(graph.values.size()) {}

  void run() {
    std::vector<Task> tasks = std::exchange(graph_.tasks, {});
    graph_.tasks.reserve(tasks.size());
    for (Task& task : tasks) visit(std::move(task));
  }

 private:
  void visit(Task task) {
    const OpInfo& row = info(task.op());
    const bool takes_any_strides = runs_program(task.op());
    const View* leader = nullptr;  // a full-size input in a layout of our choosing
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      Use& input = task.inputs[i];
      const bool redirected = redirect(input, is_image(row.inputs[i]) || takes_any_strides);
      if (is_image(row.inputs[i]) && !input.view.is_channels_last()) convert_input(input, task.node);
      if (redirected && !leader && input.view.is_dense()) leader = &input.view;
    }

    if (propagate_ && put_off_copy(task)) return;

    std::vector<Task> after;
    for (Use& output : task.outputs) {
      const Value value = graph_.values[output.value];
      if (value.base >= 0) restore(value.base);
      const bool movable = propagate_ && value.base < 0 && !graph_.allocations[value.allocation].live;
      View wanted;
      if (is_image(row.outputs[&output - task.outputs.data()])) {
        wanted = channels_last(output.view.dtype, output.view.sizes);
      } else if (task.op() == Op::Map && movable && leader) {
        wanted = dense_view(output.view.dtype, output.view.sizes, innermost_first(*leader));
      } else {
        continue;
      }
      if (wanted == output.view) continue;
      const Use copy{graph_.add_temporary(wanted.distinct_bytes()), wanted};
      if (movable) {
        relayouts_[output.value] = Relayout{output.view, copy, false, task.node};
      } else {
        after.push_back(copy_task(copy, output, task.node));
      }
      output = copy;
    }
    graph_.tasks.push_back(std::move(task));
    for (Task& conversion : after) graph_.tasks.push_back(std::move(conversion));
  }

  // A copy of a channels-last image is made only if some reader cannot do with the image itself.
  bool put_off_copy(const Task& task) {
    if (!is_copy(task)) return false;
    const Use &from = task.inputs[0], &to = task.outputs[0];
    const bool lasts = from.value >= std::ssize(relayouts_) || usage_[from.value].overwritten == kNever;
    if (!lasts || !usage_[to.value].written_once || !from.view.is_channels_last()) return false;
    relayouts_[to.value] = Relayout{to.view, from, false, task.node};
    return true;
  }

  // Points the input at the value's other layout if it may and can; else makes the original exist.
  bool redirect(Use& input, bool may) {
    const std::optional<Relayout>& relayout = relayouts_[input.value];
    if (!relayout) return false;
    if (std::optional<Use> translated =
            may ? through_copy(relayout->copy, relayout->original, input.view) : std::nullopt) {
      input = *translated;
      return true;
    }
    restore(input.value);
    return false;
  }

  void restore(int value) {
    std::optional<Relayout>& relayout = relayouts_[value];
    if (!relayout || std::exchange(relayout->original_exists, true)) return;
    graph_.tasks.push_back(copy_task(relayout->copy, {value, relayout->original}, relayout->node));
  }

  void convert_input(Use& input, int node) {
    const View wanted = channels_last(input.view.dtype, input.view.sizes);
    const Use copy{graph_.add_temporary(wanted.distinct_bytes()), wanted};
    graph_.tasks.push_back(copy_task(input, copy, node));
    // Later readers, such as the backward pass, can use the copy, and the original can be freed.
    const Allocation& allocation = graph_.allocation_of(input.value);
    if (propagate_ && input.value < std::ssize(relayouts_) && !allocation.live && input.view.covers(allocation.bytes)) {
      relayouts_[input.value] = Relayout{input.view, copy, true, node};
    }
    input = copy;
  }

  Graph& graph_;
  const bool propagate_;
  const Usage usage_;
  std::vector<std::optional<Relayout>> relayouts_;  // for the values that existed before the pass
};

}  // namespace

void choose_layouts(Graph& graph, bool propagate, bool always) {
  const auto has_images = [](const Task& task) {
    return is_image(info(task.op()).inputs[0]) || is_image(info(task.op()).outputs[0]);
  };
  if (always || std::ranges::any_of(graph.tasks, has_images)) LayoutPass(graph, propagate).run();
}

}  // namespace singa::passes
