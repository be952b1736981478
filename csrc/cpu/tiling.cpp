#include "cpu/tiling.h"

namespace singa::cpu {
namespace {

// Both sides of a transposing tile then touch whole cache lines.
constexpr int64_t kTransposeSide = 32;
constexpr int64_t kVectorElements = 16;

using Axis = SharedAxis;

// An axis along which some operand is contiguous although it is not along the first; else zero.
size_t transposed_axis(const std::vector<Axis>& axes) {
  for (size_t i = 0; i < axes[0].strides.size(); ++i) {
    for (size_t a = 1; a < axes.size(); ++a) {
      if (axes[0].strides[i] > 1 && axes[a].strides[i] == 1) return a;
    }
  }
  return 0;
}

// The operand whose order in memory the tiles follow.
const View& leader(const Task& task, const std::vector<const View*>& views) {
  if (task.op() != Op::Reduce) return task.outputs[0].view;
  return **std::ranges::max_element(views, {}, [](const View* view) {
    return view->indirect ? view->numel() * item_size(view->dtype) : view->distinct_bytes();
  });
}

void make_second(std::vector<Axis>& axes, size_t axis) {
  std::rotate(axes.begin() + 1, axes.begin() + axis, axes.begin() + axis + 1);
}

// The longest axis but the first.
size_t longest_axis(const std::vector<Axis>& axes) {
  return std::ranges::max_element(axes.begin() + 1, axes.end(), {}, &Axis::size) - axes.begin();
}

}  // namespace

size_t scatter_offsets(const Task& task) {
  const Program& program = task.operation.program;
  return program[program.back().arguments[1]].index;
}

Tiling::Tiling(const Task& task, int64_t tile_elements) : reduced(task.inputs.size()) {
  std::vector<const View*> views;
  views.reserve(task.inputs.size() + task.outputs.size());
  for (const Use& input : task.inputs) views.push_back(&input.view);
  for (const Use& output : task.outputs) views.push_back(&output.view);
  while (task.op() == Op::Reduce && !is_reduced(task, reduced - task.inputs.size())) ++reduced;
  elements = views[0]->numel();

  std::vector<Axis> axes = merged_axes(views, leader(task, views), 2);
  int64_t widest = tile_elements;
  if (task.op() == Op::Scatter) {
    // A row is worth its cost only if it is contiguous in the table.
    const Dims& first = axes[0].strides;
    if (first[scatter_offsets(task)] != 0 || first[reduced] != 1) axes.insert(axes.begin(), {1, Dims(views.size())});
    make_second(axes, longest_axis(axes));
  } else if (const size_t axis = transposed_axis(axes)) {
    make_second(axes, axis);
    widest = tile_elements / std::min(axes[1].size, kTransposeSide) / kVectorElements * kVectorElements;
  } else if (axes[0].size * axes[1].size < tile_elements / 4) {
    make_second(axes, longest_axis(axes));
  }
  columns = axes[0].size;
  rows = axes[1].size;
  tile_columns = std::min(columns, widest);
  tile_rows = task.op() == Op::Scatter ? rows : std::min(rows, tile_elements / tile_columns);
  loops.reserve(axes.size());
  for (size_t i = 0; i < views.size(); ++i) strides.push_back({axes[1].strides[i], axes[0].strides[i]});

  for (const bool reduces : {true, false}) {
    for (size_t a = 0; a < axes.size(); ++a) {
      if ((axes[a].strides[reduced] == 0) != reduces) continue;
      const int64_t extent = a == 0 ? tile_columns : a == 1 ? tile_rows : 1;
      if (a < 2) (a == 0 ? column_loop : row_loop) = loops.size();
      Loop loop{ceil_div(axes[a].size, extent), {}};
      for (size_t i = 0; i < views.size(); ++i)
        loop.steps.push_back(axes[a].strides[i] * extent * item_size(views[i]->dtype));
      tile_count *= loop.count;
      if (reduces) reduced_tiles *= loop.count;
      loops.push_back(std::move(loop));
    }
  }
}

TileCursor::TileCursor(const Tiling& tiling, int64_t tile)
    : tiling_(tiling), position_(tiling.loops.size()), offsets_(tiling.strides.size()) {
  for (size_t l = 0; tile > 0; ++l) {
    const Tiling::Loop& loop = tiling.loops[l];
    position_[l] = tile % loop.count;
    tile /= loop.count;
    for (size_t i = 0; i < offsets_.size(); ++i) offsets_[i] += position_[l] * loop.steps[i];
  }
}

}  // namespace singa::cpu
