// Fusion into tasks with several outputs, for results that must be stored and are also read on: an
// optimizer's state and its parameter, or a gradient and its sum.
//
// It is legal when the reader takes each element of the result once, at the index that made it,
// neither task writes what the other reads elsewhere, and all their reductions have one shape.
#include "graph/passes/pairing.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

bool reductions_agree(const Task& task) {
  const View* first = nullptr;
  for (size_t o = 0; o < task.outputs.size(); ++o) {
    const View& view = task.outputs[o].view;
    if (!is_reduced(task, o)) continue;
    if (!first) first = &view;
    for (size_t d = 0; d < view.rank(); ++d) {
      if (view.sizes[d] > 1 && (view.strides[d] == 0) != (first->strides[d] == 0)) return false;
    }
  }
  return true;
}

std::optional<Task> merge_aligned(const Graph& graph, const Task& producer, const Task& reader) {
  for (const Use& output : reader.outputs) {
    const auto here = [&](const Use& other) {
      return graph.values[other.value].allocation == graph.values[output.value].allocation;
    };
    if (std::ranges::any_of(producer.outputs, here)) return {};
  }
  Task merged = splice(producer, reader, true);
  const auto is_unsafe = [&](const Use& input) { return clashes(graph, merged, input); };
  if (is_too_large(merged) || std::ranges::any_of(merged.inputs, is_unsafe) || !reductions_agree(merged)) return {};
  return merged;
}

std::optional<Task> merge(const Graph& graph, const Task& producer, const Task& reader, size_t input) {
  if (!runs_program(producer.op()) || producer.op() == Op::Scatter || reader.op() == Op::Scatter) return {};
  const Use& read = reader.inputs[input];
  const size_t o = std::ranges::find(producer.outputs, read.value, &Use::value) - producer.outputs.begin();
  const View& written = producer.outputs[o].view;
  if (written.numel() != read.view.numel() || is_reduced(producer, o)) return {};
  if (written == read.view) return merge_aligned(graph, producer, reader);
  if (!read.view.is_dense()) return {};
  Task moved = producer, split = reader;
  return align(moved, written, split, input) ? merge_aligned(graph, moved, split) : std::nullopt;
}

}  // namespace

void merge_programs(Graph& graph, const Engine& engine) {
  const auto join = [&](const Task& producer, const Task& reader, size_t input) {
    return merge(graph, producer, reader, input);
  };
  join_pairs(graph, join, engine.is_bound_by_traffic());
}

}  // namespace singa::passes
