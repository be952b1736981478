#include "graph/runtime/batch.h"

#include <numeric>

#include "graph/runtime/observers.h"

namespace singa {
namespace {

constexpr size_t kBitsPerState = 4, kStatesPerWord = 64 / kBitsPerState;

size_t state_words(const Batch& batch) { return (batch.slots.size() + kStatesPerWord - 1) / kStatesPerWord; }

// In words.
struct KeyLength {
  size_t structure = 0, sizes = 0;
};

KeyLength number_blocks(Batch& batch, std::span<const Node> nodes, const Block* wanted) {
  KeyLength length;
  const bool keeps_results = observers::result_keepers > 0;
  const auto number = [&](const Operand& operand, bool writes) {
    Block& block = *operand.block;
    if (block.slot < 0) {
      const bool is_live = block.live || (keeps_results && block.last_use == block.last_write);
      batch.slots.push_back(
          {&block, is_live, &block == wanted, false, false, operand.view.byte_offset(), block.first_write});
      block.slot = static_cast<int>(batch.slots.size()) - 1;
    }
    int64_t& origin = batch.slots[block.slot].origin;
    if (origin != 0 && (writes || origin % item_size(operand.view.dtype) != 0)) origin = 0;
    batch.operand_slots.push_back(block.slot);
    length.structure += 1;
    length.sizes += 1 + 2 * operand.view.rank();
  };
  for (const Node& node : nodes) {
    for (const Operand& input : node.inputs) number(input, false);
    for (const Operand& output : node.outputs) number(output, true);
    for (Scalar scalar : node.scalars) batch.scalars.push_back(scalar);
    const std::span<const int64_t> attributes = node.operation.attributes.words();
    if (has(node.operation.op, kSized)) {
      batch.sized_attributes.insert(batch.sized_attributes.end(), attributes.begin(), attributes.end());
    } else {
      length.structure += attributes.size();
    }
    length.structure += 2 + 2 * node.operation.program.size();
  }
  return length;
}

// It writes through plain pointers, because this is a large share of a small flush.
class KeyWriter {
 public:
  KeyWriter(Batch& batch, KeyLength length) : batch_(batch), next_slot_(batch.operand_slots.data()) {
    batch.structure.resize(2 + length.structure + state_words(batch));
    batch.sizes.resize(batch.slots.size() + length.sizes);
    word_ = batch.structure.data();
    size_ = batch.sizes.data();
    *word_++ = std::ssize(batch.slots);
    *word_++ = int64_t{batch.carried} << 8 | static_cast<int64_t>(batch.deferral);
    for (const Batch::Slot& slot : batch.slots) *size_++ = slot.block->bytes;
  }

  void write(const Node& node) {
    const Operation& operation = node.operation;
    *word_++ = static_cast<int64_t>(operation.op) | node.is_update << 8 | std::ssize(node.scalars) << 9 |
               std::ssize(operation.program) << 32;
    *word_++ = std::ssize(node.inputs) | std::ssize(node.outputs) << 32;
    if (!has(operation.op, kSized)) {
      for (int64_t word : operation.attributes.words()) *word_++ = word;
    }
    for (const Instruction& instruction : operation.program) {
      for (int64_t word : instruction.words()) *word_++ = word;
    }
    for (const Operand& input : node.inputs) write(input.view);
    for (const Operand& output : node.outputs) write(output.view);
  }

 private:
  void write(const View& view) {
    const int slot = *next_slot_++;
    const size_t rank = view.rank();
    const int64_t origin = batch_.slots[slot].origin;
    const int64_t *sizes = view.sizes.begin(), *strides = view.strides.begin();
    *word_++ = int64_t{slot} << 32 | rank << 9 | view.indirect << 8 | static_cast<int>(view.dtype);
    *size_++ = origin == 0 ? view.offset : view.offset - origin / item_size(view.dtype);
    for (size_t d = 0; d < rank; ++d) {
      *size_++ = sizes[d];
      *size_++ = strides[d];
    }
  }

  const Batch& batch_;
  const int* next_slot_;
  int64_t *word_, *size_;
};

}  // namespace

void Batch::take(std::vector<Node>& left, std::vector<Node>& recorded, uint64_t first, Deferral allowed,
                 const Block* wanted) {
  carried = static_cast<int>(left.size());
  first_sequence = first;
  deferral = allowed;
  slots.clear();
  operand_slots.clear();
  scalars.clear();
  sized_attributes.clear();
  if (deferral == Deferral::None) wanted = nullptr;
  const auto forget_numbers = [&] {
    for (const Slot& slot : slots) slot.block->slot = -1;
  };
  try {
    const KeyLength older = number_blocks(*this, left, wanted), newer = number_blocks(*this, recorded, wanted);
    KeyWriter key(*this, {older.structure + newer.structure, older.sizes + newer.sizes});
    for (const Node& node : left) key.write(node);
    for (const Node& node : recorded) key.write(node);
    nodes.reserve(recorded.size());  // for the buffer, which gets this vector in exchange
    recorded.reserve(recorded.size() + left.size());
  } catch (...) {
    forget_numbers();
    throw;
  }
  forget_numbers();
  nodes.swap(recorded);
  if (left.empty()) return;
  nodes.insert(nodes.begin(), std::make_move_iterator(left.begin()), std::make_move_iterator(left.end()));
  left.clear();
}

std::vector<BlockRef> Batch::slot_blocks() const {
  if (!blocks.empty()) return blocks;
  std::vector<BlockRef> found(slots.size());
  const int* slot = operand_slots.data();
  for (const Node& node : nodes) {
    for (const Operand& input : node.inputs) found[*slot++] = input.block;
    for (const Operand& output : node.outputs) found[*slot++] = output.block;
  }
  return found;
}

void Batch::start(const StaleBlocks& stale) noexcept {
  const std::span<int64_t> states = std::span(structure).last(state_words(*this));
  std::ranges::fill(states, 0);
  room = room_for(std::reduce(sizes.begin(), sizes.begin() + slots.size()));
  for (size_t s = 0; s < slots.size(); ++s) {
    Slot& slot = slots[s];
    Block& block = *slot.block;
    if (block.deferred) block.deferred = false;
    slot.fresh = !block.written && !block.memory;
    slot.failed = block.failure || (!stale.empty() && stale.contains(&block));
    const uint64_t state = slot.live << 3 | slot.fresh << 2 | slot.failed << 1 | int{slot.wanted};
    states[s / kStatesPerWord] |= state << s % kStatesPerWord * kBitsPerState;
  }
}

}  // namespace singa
