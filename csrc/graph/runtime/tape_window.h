// A long tape of inference that leaves the buffer as one window. Its batch is kept from play to play, with its nodes,
// its temporaries and its plan's key. A play then takes time for each block that it is given, and none for each node.
#pragma once

#include "graph/runtime/tape.h"

namespace singa {

struct QueuedBatch;

class TapeWindow : public std::enable_shared_from_this<TapeWindow> {
 public:
  // One may be running while the next is bound.
  static constexpr int kMostKept = 2;

  // Null unless the tape is worth a window. Each play is given `given` blocks.
  static std::shared_ptr<TapeWindow> of(std::shared_ptr<const Tape> tape, size_t given);
  ~TapeWindow();

  // How the nodes use a given block. They are numbered from one, and zero stands for none.
  struct Use {
    int first_use = 0, last_use = 0, first_write = 0, last_write = 0;
    int slot = -1;
  };

  const Tape& tape() const { return *tape_; }
  std::span<const Use> uses() const { return uses_; }
  bool may_fail() const { return may_fail_; }

  // The batch for these blocks, of which only the slots' `first_write` is left to set. Needs the recording lock.
  std::unique_ptr<QueuedBatch> bind(const std::vector<Tape::Binding>& given, uint64_t first_sequence);
  // Takes back a batch that has run, and lets go of the blocks that it was given.
  void keep(std::unique_ptr<QueuedBatch> done) noexcept;

 private:
  explicit TapeWindow(std::shared_ptr<const Tape> tape) : tape_(std::move(tape)) {}

  bool fits(const QueuedBatch& kept, const std::vector<Tape::Binding>& given) const;
  std::unique_ptr<QueuedBatch> make_batch(const std::vector<Tape::Binding>& given) const;

  const std::shared_ptr<const Tape> tape_;
  std::vector<Use> uses_;
  bool may_fail_ = false;
  std::array<std::atomic<QueuedBatch*>, kMostKept> kept_{};
};

}  // namespace singa
