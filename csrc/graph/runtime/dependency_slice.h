// The pending nodes on which one block depends, copied so that they can run ahead of the rest of the buffer.
//
// The copies write to new blocks, and the nodes themselves stay pending. So the slice must be cheap to run twice, and
// give the same bits however it is fused, which rules out sums of floats.
#pragma once

#include "graph/runtime/node.h"

namespace singa {

struct DependencySlice {
  std::vector<Node> nodes;  // empty if there is no such slice, or if it would be the whole buffer
  BlockRef result;          // stands for the wanted block
};

// The first pending node has the number `first_sequence`. Needs both locks, and every earlier node to have run.
DependencySlice slice_for(const Block& wanted, std::span<const Node> pending, uint64_t first_sequence);

}  // namespace singa
