// Leaves a gap after each row of a temporary that a product reads, so that the rows begin on the boundaries which its
// wide loads need. The product would otherwise copy it first, as for the gradient of 50,257 logits.
//
// It is legal when a Map makes the temporary, and each view of it takes whole rows or parts from their start.
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"

namespace singa::passes {
namespace {

// A product does not copy a smaller factor.
constexpr int64_t kLeastPaddedBytes = 1 << 20;

bool follows_rows(const View& view, Size length) {
  if (view.indirect || view.offset != 0) return false;
  int within_row = 0;
  for (size_t d = 0; d < view.rank(); ++d) {
    if (view.sizes[d] == 1 || view.strides[d] % length == 0) continue;
    if (view.strides[d] != 1 || view.sizes[d] > length || ++within_row > 1) return false;
  }
  return true;
}

// Empty if some task could not take the value with padded rows.
std::vector<View*> views_of(Graph& graph, const Usage& usage, int value) {
  std::vector<int> users;
  usage.readers(value, users);
  users.push_back(usage[value].producer);
  std::vector<View*> views;
  for (int user : users) {
    Task& task = graph.tasks[user];
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      if (task.inputs[i].value != value) continue;
      if (i < task.anchor_inputs() && info(task.op()).inputs[i].layout != Role::Layout::Matrix) return {};
      views.push_back(&task.inputs[i].view);
    }
    for (Use& output : task.outputs) {
      if (output.value == value) views.push_back(&output.view);
    }
  }
  return views;
}

void pad_factor(Graph& graph, const Usage& usage, const Use& factor, int64_t alignment, int64_t least_bytes) {
  const int producer = usage[factor.value].producer;
  if (!usage[factor.value].written_once || graph.tasks[producer].op() != Op::Map) return;
  const Allocation allocation = graph.allocation_of(factor.value);
  const DType dtype = factor.view.dtype;
  const Size length = std::ranges::max(std::span(factor.view.strides.end() - 2, 2), {}, &Size::example);
  const int64_t unit = alignment / item_size(dtype);
  if (allocation.bytes.example() < least_bytes || length.example() <= unit || length.example() % unit == 0) return;
  const std::vector<View*> views = views_of(graph, usage, factor.value);
  const auto fits = [&](const View* view) { return view->dtype == dtype && follows_rows(*view, length); };
  if (views.empty() || !std::ranges::all_of(views, fits)) return;

  const Size pitch = (length + (unit - 1)) / unit * unit;
  for (View* view : views) {
    for (size_t d = 0; d < view->rank(); ++d) {
      if (view->sizes[d] != 1 && view->strides[d] != 1) view->strides[d] = view->strides[d] / length * pitch;
    }
  }
  const Size rows = (allocation.bytes / item_size(dtype) + length - 1) / length;
  const int padded = graph.add_temporary(rows * pitch * item_size(dtype));
  std::swap(graph.values[factor.value].allocation, graph.values[padded].allocation);
}

}  // namespace

void pad_rows(Graph& graph, const Settings& settings, const Engine& engine) {
  const Usage usage(graph);
  for (const Task& task : graph.tasks) {
    if (task.op() != Op::MatMul) continue;
    for (const Use& factor : std::span(task.inputs).first(2))
      pad_factor(graph, usage, factor, engine.row_alignment(), settings.least(kLeastPaddedBytes));
  }
}

}  // namespace singa::passes
