#include "graph/runtime/tape_window.h"

#include "graph/runtime/batch_queue.h"
#include "graph/runtime/windows.h"

namespace singa {

std::shared_ptr<TapeWindow> TapeWindow::of(std::shared_ptr<const Tape> tape, size_t given) {
  std::shared_ptr<TapeWindow> window(new TapeWindow(tape));
  window->uses_.resize(given);
  const int* block = tape->operand_blocks().data();
  std::vector<bool> is_seen(tape->block_count());
  int number = 0, slots = 0;
  for (const Node& node : tape->nodes()) {
    // A draw needs new counters at each play.
    if (is_host_call(node.operation.op) || node.operation.op == Op::Uniform) return nullptr;
    window->may_fail_ |= can_fail(node.operation.op);
    ++number;
    for (size_t i = 0; i < node.inputs.size() + node.outputs.size(); ++i, ++block) {
      const bool is_first = !is_seen[*block];
      is_seen[*block] = true;
      slots += is_first;
      if (*block >= static_cast<int>(given)) continue;
      Use& use = window->uses_[*block];
      if (is_first) use = {.first_use = number, .slot = slots - 1};
      use.last_use = number;
      if (i < node.inputs.size()) continue;
      // The window must store its results, where a whole flush might fuse them into their readers.
      if (is_first && tape->bytes_of(*block) > kMostBytesAtCut) return nullptr;
      if (std::exchange(use.last_write, number) == 0) use.first_write = number;
    }
  }
  return number > 0 ? window : nullptr;
}

TapeWindow::~TapeWindow() {
  for (const std::atomic<QueuedBatch*>& kept : kept_) delete kept.load();
}

// The plan's key has the blocks' sizes, and the views' offsets into them.
bool TapeWindow::fits(const QueuedBatch& kept, const std::vector<Tape::Binding>& given) const {
  for (size_t b = 0; b < given.size(); ++b) {
    const int slot = uses_[b].slot;
    if (slot >= 0 && (kept.batch.sizes[slot] != given[b].block->bytes || kept.shifts[b] != given[b].shift))
      return false;
  }
  return true;
}

std::unique_ptr<QueuedBatch> TapeWindow::make_batch(const std::vector<Tape::Binding>& given) const {
  auto made = std::make_unique<QueuedBatch>();
  std::vector<Node> none, nodes = tape_->play(given);
  made->batch.take(none, nodes, 0, Batch::Deferral::None, nullptr);
  made->batch.blocks = made->batch.slot_blocks();
  for (Node& node : made->batch.nodes) {
    for (Operand& input : node.inputs) input.block.reset();
    for (Operand& output : node.outputs) output.block.reset();
  }
  for (const Tape::Binding& binding : given) made->shifts.push_back(binding.shift);
  return made;
}

std::unique_ptr<QueuedBatch> TapeWindow::bind(const std::vector<Tape::Binding>& given, uint64_t first_sequence) {
  std::unique_ptr<QueuedBatch> bound(kept_[0].exchange(nullptr));
  if (!bound) bound.reset(kept_[1].exchange(nullptr));
  if (!bound || !fits(*bound, given)) bound = make_batch(given);
  Batch& batch = bound->batch;
  batch.first_sequence = first_sequence;
  for (size_t b = 0; b < given.size(); ++b) {
    if (const int slot = uses_[b].slot; slot >= 0)
      batch.slots[slot].block = (batch.blocks[slot] = given[b].block).get();
  }
  if (const std::thread::id thread = std::this_thread::get_id(); batch.nodes[0].thread != thread) {
    for (Node& node : batch.nodes) node.thread = thread;
  }
  bound->passes_failed = false;
  bound->home = shared_from_this();
  return bound;
}

void TapeWindow::keep(std::unique_ptr<QueuedBatch> done) noexcept {
  for (const Use& use : uses_) {
    if (use.slot >= 0) done->batch.blocks[use.slot].reset();
  }
  done.reset(kept_[0].exchange(done.release()));
  if (done) delete kept_[1].exchange(done.release());
}

}  // namespace singa
