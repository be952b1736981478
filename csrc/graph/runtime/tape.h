// The nodes that some code has recorded once, kept to be recorded again on other blocks without running that code.
#pragma once

#include <optional>
#include <unordered_map>

#include "graph/runtime/node.h"

namespace singa {

// Its blocks are numbered: first those that each play is given, and then its temporaries.
class Tape {
 public:
  struct Binding {
    BlockRef block;
    int64_t shift = 0;  // in bytes, from where the views lay when they were captured
  };

  std::vector<Node> play(std::vector<Binding> given) const;
  // Whether the block's views may shift: they lie within these bytes, and no host call has frozen their offsets.
  bool can_shift(int block, int64_t begin, int64_t end) const;
  const std::vector<Node>& nodes() const { return nodes_; }
  // Node by node: the numbers of the inputs' blocks, and then of the outputs'.
  const std::vector<int>& operand_blocks() const { return operand_blocks_; }
  size_t block_count() const { return blocks_.size(); }
  int64_t bytes_of(int block) const { return blocks_[block].bytes; }

 private:
  friend class Capture;

  struct Extent {
    int64_t bytes;  // of the whole block
    int64_t begin = INT64_MAX, end = 0;
    bool frozen = false;
  };

  std::vector<Node> nodes_;  // with no blocks
  std::vector<int> operand_blocks_;
  std::vector<Extent> blocks_;
};

// While it lives, it keeps a copy of each node that its thread records.
class Capture {
 public:
  Capture();
  ~Capture();

  // `given` are distinct, and the first `inputs` of them were there before. Empty if playing the nodes would not
  // do all that the code did.
  std::optional<Tape> finish(const std::vector<BlockRef>& given, size_t inputs);

  // Needs the recording lock.
  static void observe(std::span<const Node> nodes);
  static bool is_running();
  // The calling thread has done something that no node stands for, such as reading a value.
  static void note_host_effect();
  static uint64_t host_effects();

 private:
  Capture* const outer_;
  const uint64_t effects_before_;
  std::vector<Node> nodes_;
  std::unordered_map<const Block*, bool> had_value_;
};

}  // namespace singa
