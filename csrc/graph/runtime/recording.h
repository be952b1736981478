// The buffer's pending nodes, and how some of them leave it as a window. Only buffer.cpp uses this.
#pragma once

#include "graph/runtime/batch_queue.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/windows.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"
#include "graph/support/spin_lock.h"

namespace singa::buffer {

// All but the first two and the sequence numbers are about the nodes since the last flush, with those that have left as
// windows.
struct Recording {
  std::vector<Node> nodes;
  Stats stats;
  std::shared_ptr<Flush> flush;  // from its first window on
  WindowRule windows;
  uint64_t sequence = 0;             // of the latest node
  uint64_t known_through = 0;        // the latest node that a read has found to have run, even if no flush has taken it
  Phase phase = Phase::WithoutGrad;  // the furthest that the nodes reach
  bool may_fail = false;             // one of them checks its data
  // The sequence numbers of the first and the last update of a parameter that follow such a node, or zeros.
  uint64_t first_update = 0;
  uint64_t last_update = 0;
};

inline Recording& recording = never_destroyed<Recording>();
inline SpinLock& recording_mutex() { return fork_safe_mutex<Recording, SpinLock>(); }

inline constinit std::atomic<uint64_t> flushed{0};  // the latest node that a flush has taken
inline constinit std::atomic<bool> is_tracing{false};
inline constinit thread_local bool in_optimizer_step = false;

// Does what `append` and a cut would, for the given blocks alone. Returns the count of pending nodes, or nothing if
// they must be recorded one by one.
std::optional<size_t> queue_tape(TapeWindow& window, const std::vector<Tape::Binding>& given);

// The rest need the recording lock.

inline size_t pending_count() { return recording.sequence - std::max<uint64_t>(flushed, recording.known_through); }

// Returns whether another library shares the block's memory.
inline bool note_use(Block& block, uint64_t sequence) {
  if (block.last_use == 0 && block.written) block.first_use_of_upload.store(sequence, std::memory_order_relaxed);
  block.last_use = sequence;
  return block.shares.load(std::memory_order_relaxed) > 0;
}

inline void note_write(Block& block, uint64_t first, uint64_t last) {
  if (block.last_write == 0 && !block.written) block.first_write = first;
  block.last_write = last;
  block.stamp.store(0, std::memory_order_relaxed);
}

// If it throws, the nodes stay pending.
std::unique_ptr<QueuedBatch> take_nodes(std::vector<Node>& carried, Batch::Deferral deferral, const Block* wanted);
Batch::Deferral usual_deferral();
// It may let go of the lock for a while.
void cut_window(std::unique_lock<SpinLock>& recording_lock);

}  // namespace singa::buffer
