#pragma once

#include "graph/ir/graph.h"
#include "graph/runtime/node.h"

namespace singa {

// The nodes that are planned and run as one graph, with their blocks numbered in order of first use.
struct Batch {
  struct Slot {
    Block* block;
    bool live;    // as it was when the batch was taken
    bool wanted;  // the flush is for reading it
    bool fresh;   // it has neither a value nor memory when the batch starts
    bool failed;
    // The offset of the block's first view, in bytes. Plans take the offsets into a block that is
    // only read as relative to this, so that a moving slice of a data set does not plan again.
    int64_t origin;
    uint64_t first_write;
  };

  // Which writes to live blocks a flush may leave for a later one (see passes/defer.cpp).
  // `All` is for a window, after which the program goes on to use what nothing has read yet.
  enum class Deferral : uint8_t { None, Carried, Any, All };

  // Takes the nodes that the last batch left, and then the new ones. If it throws, those are as they were. It must have
  // no nodes. Needs the recording lock.
  void take(std::vector<Node>& left, std::vector<Node>& recorded, uint64_t first_sequence, Deferral deferral,
            const Block* wanted);
  // Notes what the earlier batches, which must have run, have left in the blocks. Needs the executing lock.
  void start(const StaleBlocks& stale) noexcept;

  std::vector<BlockRef> slot_blocks() const;
  uint64_t sequence(int node) const { return first_sequence + std::max(0, node - carried); }

  std::vector<Node> nodes;
  int carried = 0;              // how many of the first nodes the last batch left
  uint64_t first_sequence = 0;  // of the first node that was not carried
  Deferral deferral = Deferral::None;
  int threads = 1;
  int64_t room = INT64_MAX;  // how far the memory in use may rise while it runs
  std::vector<Slot> slots;
  std::vector<BlockRef> blocks;    // of the slots, if the nodes do not hold them; see tape_window.h
  std::vector<int> operand_slots;  // node by node: inputs, then outputs
  std::vector<Scalar> scalars;     // of all nodes, in order

  // These three are the key of its plan. The first has all but the sizes, and ends with the slots' states.
  std::vector<int64_t> structure;
  // The bytes of each slot. Then, for each operand, its offset and each dimension's size and stride.
  std::vector<int64_t> sizes;
  std::vector<int64_t> sized_attributes;
};

}  // namespace singa
