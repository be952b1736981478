// Convolution and pooling kernels take and give images channels-last. This pass inserts the
// conversions, and with `propagate` avoids most of them: a temporary stays in the layout in which
// it was made, and elementwise work on it follows, for as long as each view of it can be
// expressed by strides in that layout. Other views, fallbacks and live blocks get a conversion.
//
// The same goes for channels-last volumes, and for a temporary that is written in pieces, as by
// cat or padding, if a piece comes from a channels-last image.
#include <optional>

#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

bool is_image(const Role& role) { return role.layout == Role::Layout::Image; }

// The dense view of an image or a volume with the channels innermost.
View channels_innermost(DType dtype, const BasicDims<Size>& sizes) {
  return sizes.size() == 4 ? channels_last(dtype, sizes) : dense_view(dtype, sizes, {1, 4, 3, 2, 0});
}

bool has_channels_innermost(View view) {
  view.offset = 0;
  return (view.rank() == 4 || view.rank() == 5) && view == channels_innermost(view.dtype, view.sizes);
}

// The contiguous image or volume of this many bytes that the view is a piece of, if its strides are those of one.
std::optional<View> whole_around(const View& piece, Size bytes) {
  if ((piece.rank() != 4 && piece.rank() != 5) || piece.strides.back() != 1) return {};
  View whole{piece.dtype, {}, piece.strides};
  Size outer = bytes / item_size(piece.dtype);
  for (const Size& stride : piece.strides) {
    if (stride == 0 || outer % stride != 0) return {};
    whole.sizes.push_back(outer / stride);
    outer = stride;
  }
  return whole;
}

// How a value was written, if that was by a Map with no other output, in the recorded layout.
struct Piece {
  int task = -1;             // its position among the new tasks
  bool wants_image = false;  // it, or an earlier piece of the block, came from a channels-last image
};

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
      : graph_(graph),
        propagate_(propagate),
        usage_(graph),
        relayouts_(graph.values.size()),
        pieces_(graph.values.size()) {}

  void run() {
    std::vector<Task> tasks = std::exchange(graph_.tasks, {});
    graph_.tasks.reserve(tasks.size());
    for (Task& task : tasks) visit(std::move(task));
  }

 private:
  void visit(Task task) {
    const OpInfo& row = info(task.op());
    const bool takes_any_strides = runs_program(task.op());
    const View* leader = nullptr;  // a full-size input in a layout of our choosing, or a slice of one
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      Use& input = task.inputs[i];
      if (takes_any_strides) split_to_follow(task, i);
      const bool redirected = redirect(input, is_image(row.inputs[i]) || takes_any_strides);
      if (is_image(row.inputs[i]) && !input.view.is_channels_last()) convert_input(input, task.node);
      if (redirected && !leader && !is_broadcast(input.view)) leader = &input.view;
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
    const bool is_piece =
        propagate_ && task.op() == Op::Map && task.outputs.size() == 1 && task.outputs[0].value < std::ssize(pieces_);
    const bool follows_image = leader && leader->rank() >= 4 && leader->strides[1] == 1;
    graph_.tasks.push_back(std::move(task));
    if (is_piece) add_piece(follows_image);
    for (Task& conversion : after) graph_.tasks.push_back(std::move(conversion));
  }

  static bool is_broadcast(const View& view) {
    for (size_t d = 0; d < view.rank(); ++d) {
      if (view.strides[d] == 0 && view.sizes[d] != 1) return true;
    }
    return false;
  }

  // A program may see dimensions as one that lie apart in the other layout, as instance norm sees samples and channels.
  // Its dimension is then split.
  void split_to_follow(Task& task, size_t input) const {
    const std::optional<Relayout>& relayout = relayouts_[task.inputs[input].value];
    if (!relayout || task.inputs[input].view.rank() < 3 || task.inputs[input].view == relayout->original) return;
    Task copy{{}, {relayout->copy}, {{-1, relayout->original}}}, split = task;
    if (!align(copy, relayout->original, split, input)) return;
    // The views are changed where they are, because the caller points to one.
    for (size_t i = 0; i < task.inputs.size(); ++i) task.inputs[i].view = split.inputs[i].view;
    task.outputs = std::move(split.outputs);
  }

  // Notes the last task's write. If that completes a temporary, all its pieces may move.
  void add_piece(bool follows_image) {
    const int written = graph_.tasks.back().outputs[0].value;
    const int base = graph_.values[written].base;
    pieces_[written] = {static_cast<int>(graph_.tasks.size()) - 1,
                        follows_image || (base >= 0 && pieces_[base].wants_image)};
    if (base >= 0 && pieces_[written].wants_image && usage_[written].overwritten == kNever &&
        !graph_.allocation_of(written).live)
      move_pieces(written);
  }

  // The pieces are written channels-last in the same allocation. The value gets a new one, in case it must be restored.
  void move_pieces(int last) {
    const Allocation allocation = graph_.allocation_of(last);
    std::vector<Use*> writes;
    for (int value = last; value >= 0; value = graph_.values[value].base) {
      if (value != last && usage_[value].last_read >= 0) return;
      if (usage_[value].producer < 0 && allocation.fresh) break;
      if (pieces_[value].task < 0) return;
      writes.push_back(&graph_.tasks[pieces_[value].task].outputs[0]);
    }
    const std::optional<View> whole = whole_around(writes[0]->view, allocation.bytes);
    if (!whole) return;
    Use image{-1, channels_innermost(whole->dtype, whole->sizes)};
    std::vector<View> moved;
    for (const Use* write : writes) {
      const std::optional<Use> place = through_copy(image, *whole, write->view);
      if (!place) return;
      moved.push_back(place->view);
    }
    for (size_t i = 0; i < writes.size(); ++i) writes[i]->view = moved[i];
    writes[0]->value = image.value = graph_.add_temporary(allocation.bytes);
    std::swap(graph_.values[image.value], graph_.values[last]);
    relayouts_[last] = Relayout{*whole, image, false, graph_.tasks.back().node};
  }

  // A copy of a channels-last image is made only if some reader cannot do with the image itself.
  bool put_off_copy(const Task& task) {
    if (!is_copy(task)) return false;
    const Use &from = task.inputs[0], &to = task.outputs[0];
    const bool lasts = from.value >= std::ssize(relayouts_) || usage_[from.value].overwritten == kNever;
    if (!lasts || !usage_[to.value].written_once || !has_channels_innermost(from.view)) return false;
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
  std::vector<Piece> pieces_;                       // for the same
};

}  // namespace

void choose_layouts(Graph& graph, bool propagate, bool always) {
  const auto has_images = [](const Task& task) {
    return is_image(info(task.op()).inputs[0]) || is_image(info(task.op()).outputs[0]);
  };
  if (always || std::ranges::any_of(graph.tasks, has_images)) LayoutPass(graph, propagate).run();
}

}  // namespace singa::passes
