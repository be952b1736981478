// Cuts the index space of a Map or Reduce into two-dimensional tiles that fit the first-level cache.
#pragma once

#include "graph/graph.h"

namespace singa::cpu {

// How an operand is laid out within a tile, in elements.
struct TileStrides {
  int64_t row = 0;
  int64_t column = 0;
};

struct Tiling {
  // Operands are numbered inputs first, then outputs.
  Tiling(const Task& task, int64_t tile_elements);

  struct Loop {
    int64_t count;
    Dims steps;  // per operand, in bytes
  };

  int64_t rows, columns;  // the sizes of the two dimensions that tiles span
  int64_t tile_rows, tile_columns;
  std::vector<TileStrides> strides;
  // Innermost first. In a Reduce the folded loops come first, so that the tiles which add to the
  // same outputs are consecutive.
  std::vector<Loop> loops;
  size_t row_loop, column_loop;
  int64_t tile_count = 1;
  int64_t folded_tiles = 1;  // per tile of the output
  int64_t elements;
};

// Walks the tiles in order, from any one.
class TileCursor {
 public:
  TileCursor(const Tiling& tiling, int64_t tile);

  int64_t offset(size_t operand) const { return offsets_[operand]; }
  int64_t rows() const {
    return std::min(tiling_.tile_rows, tiling_.rows - position_[tiling_.row_loop] * tiling_.tile_rows);
  }
  int64_t columns() const {
    return std::min(tiling_.tile_columns, tiling_.columns - position_[tiling_.column_loop] * tiling_.tile_columns);
  }

  void advance() {
    for (size_t l = 0; l < position_.size(); ++l) {
      const Tiling::Loop& loop = tiling_.loops[l];
      if (loop.count == 1) continue;
      const int64_t move = ++position_[l] < loop.count ? 1 : 1 - loop.count;
      for (size_t i = 0; i < offsets_.size(); ++i) offsets_[i] += move * loop.steps[i];
      if (move == 1) return;
      position_[l] = 0;
    }
  }

 private:
  const Tiling& tiling_;
  Dims position_;
  Dims offsets_;
};

}  // namespace singa::cpu
