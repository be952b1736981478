// Asks for a later tile's memory while a program computes on this one. Left to itself, the processor
// fetches during the few steps that touch memory, and not during the others.
#pragma once

#include "cpu/kernels/elementwise/machine.h"

namespace singa::cpu::SINGA_ISA {

class Prefetcher {
 public:
  Prefetcher(const Task& task, const Tiling& tiling, const CompiledProgram& program);

  // Runs the program on `count` tiles from this one, and calls after(tile) for each.
  template <class After>
  void run(Machine& machine, char* const* operands, TileCursor tile, int64_t count, const After& after) const {
    if (shares_.empty() && at_once_.empty()) {
      for (; count > 0; --count, tile.advance()) {
        machine.run(*tile);
        after(tile);
      }
      return;
    }
    SmallVector<Prefetches, 32> prefetches(shares_.size());
    TileCursor next = tile;
    for (int64_t i = 1; i < tiles_ahead_; ++i) next.advance();
    for (; count > 0; --count, tile.advance()) {
      next.advance();
      prepare(operands, *next, prefetches.begin());
      machine.run(*tile, shares_.empty() ? nullptr : prefetches.begin());
      after(tile);
    }
  }

 private:
  struct Stream {
    int operand;
    int64_t runs, stride, length;  // of a whole tile; the last two in bytes
  };

  // The part of a stream that one prefetch covers.
  struct Share {
    int operand;
    int64_t offset, pace;
  };

  void prepare(char* const* operands, const Tile& next, Prefetches* prefetches) const;

  std::vector<std::array<Share, 2>> shares_;  // for each varying step
  int64_t tiles_ahead_ = 1;
  std::vector<Stream> at_once_;  // those that no prefetch covers
};

}  // namespace singa::cpu::SINGA_ISA
