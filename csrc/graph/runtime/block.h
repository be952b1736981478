#pragma once

#include <atomic>
#include <memory>

#include "graph/runtime/failure.h"
#include "graph/runtime/memory.h"
#include "graph/runtime/packed_weight.h"
#include "graph/runtime/spaced_rows.h"

namespace singa {

// What a tensor's storage points to. It has no memory until an op that writes it runs.
struct Block {
  explicit Block(int64_t bytes) : bytes(bytes) {}

  // Before any use of its memory that does not know of packed weights and spaced rows. If it throws, nothing is lost.
  void make_plain() {
    if (weight) unpack_weight(*this);
    if (spacing.rows > 0) close_gaps(*this);
  }

  const int64_t bytes;
  // A storage still points here. Once none does, the block is a temporary of the buffered nodes.
  std::atomic<bool> live{true};
  // Its memory is a host tensor's, so it stays live, and no other value is ever put there.
  std::atomic<bool> borrowed{false};
  // How many arrays of other libraries lie on its memory. While there are any, a node that uses it runs at once.
  std::atomic<int> shares{0};
  // How many callers may be using its memory without the executing lock. While there are any, that never moves.
  std::atomic<int64_t> outside_users{0};
  // It has been given a value, in whole or in part.
  std::atomic<bool> written{false};
  // If the host gave it its first value: the first node that used it.
  std::atomic<uint64_t> first_use_of_upload{0};
  // A number that no other contents have had. It is given on request, and each write sets it back to zero.
  std::atomic<uint64_t> stamp{0};

  // Guarded by the recording lock. Nodes are numbered from one, in the order they were recorded.
  uint64_t first_write = 0;
  uint64_t last_write = 0;
  uint64_t last_use = 0;
  int slot = -1;  // its number in the batch that is being taken

  // Guarded by the executing lock.
  Memory memory;
  std::unique_ptr<WeightState> weight;  // once a product has read it as one
  Spacing spacing;
  bool deferred = false;  // a flush has left its last write for a later one
  FailureRef failure;     // set while reading the block must raise
};

using BlockRef = std::shared_ptr<Block>;

// The blocks that have kept their value because a write was skipped, with the reason. What the rest of the flush makes
// of them fails too.
using StaleBlocks = std::map<const Block*, std::pair<BlockRef, FailureRef>>;

}  // namespace singa
