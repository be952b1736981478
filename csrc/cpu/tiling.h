// Cuts the index space of a program into two-dimensional tiles that fit the first-level cache.
#pragma once

#include "graph/ir/program.h"

namespace singa::cpu {

// How an operand is laid out within a tile, in elements.
struct TileStrides {
  int64_t row = 0;
  int64_t column = 0;
};

// Most tasks have no more operands than this, so their kernels are prepared with few allocations.
constexpr size_t kUsualOperands = 6;
using OperandStrides = SmallVector<TileStrides, kUsualOperands>;

struct Tile {
  const int64_t* offsets;  // of each operand's first element, in bytes
  int64_t rows, columns;
  const int64_t* picked = nullptr;  // if set, the numbers of its rows
};

// The input that holds a Scatter's offsets.
size_t scatter_offsets(const Task& task);

struct Tiling {
  // Operands are numbered inputs first, then outputs. A Scatter's tiles have one offset for each
  // row, and span all the rows, for the kernel to pick from.
  Tiling(const Task& task, int64_t tile_elements);

  struct Loop {
    int64_t count;
    Dims steps;  // per operand, in bytes
  };

  int64_t rows, columns;  // the sizes of the two dimensions that tiles span
  int64_t tile_rows, tile_columns;
  OperandStrides strides;
  size_t reduced;  // a Reduce's first reduced operand
  // Innermost first. In a Reduce the reduced loops come first, so that the tiles which add to the
  // same outputs are consecutive.
  std::vector<Loop> loops;
  size_t row_loop, column_loop;
  int64_t tile_count = 1;
  int64_t reduced_tiles = 1;  // per tile of the output
  int64_t elements;
};

// Walks the tiles in order, from any one.
class TileCursor {
 public:
  TileCursor(const Tiling& tiling, int64_t tile);

  Tile operator*() const {
    return {offsets_.begin(),
            std::min(tiling_.tile_rows, tiling_.rows - position_[tiling_.row_loop] * tiling_.tile_rows),
            std::min(tiling_.tile_columns, tiling_.columns - position_[tiling_.column_loop] * tiling_.tile_columns)};
  }

  void advance() {
    for (size_t l = 0; l < position_.size(); ++l) {
      const Tiling::Loop& loop = tiling_.loops[l];
      if (loop.count == 1) continue;
      const int64_t move = ++position_[l] < loop.count ? 1 : 1 - loop.count;
      int64_t* offset = offsets_.begin();
      for (int64_t step : loop.steps) *offset++ += move * step;
      if (move == 1) return;
      position_[l] = 0;
    }
  }

 private:
  const Tiling& tiling_;
  Dims position_;
  SmallVector<int64_t, kMaxOperands> offsets_;
};

}  // namespace singa::cpu
