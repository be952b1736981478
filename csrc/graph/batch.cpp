#include "graph/batch.h"

namespace singa {

Batch::Batch(std::vector<Node> taken, int carried, uint64_t first_sequence, Deferral deferral, const Block* wanted)
    : nodes(std::move(taken)), carried(carried), first_sequence(first_sequence), deferral(deferral) {
  const auto number = [&](const Operand& operand, bool writes) {
    Block& block = *operand.block;
    const int64_t offset = operand.view.byte_offset();
    if (block.slot < 0) {
      block.slot = static_cast<int>(slots.size());
      block.deferred = false;
      block.settled.store(true, std::memory_order_relaxed);
      slots.push_back({&block, block.live.load(), !block.written && !block.memory, block.failure != nullptr,
                       &block == wanted && deferral != Deferral::None, offset, block.first_write});
    }
    Slot& slot = slots[block.slot];
    if (writes || slot.origin % item_size(operand.view.dtype) != 0) slot.origin = 0;
    operand_slots.push_back(block.slot);
  };
  slots.reserve(2 * nodes.size()), operand_slots.reserve(4 * nodes.size());
  for (const Node& node : nodes) {
    for (const Operand& input : node.inputs) number(input, false);
    for (const Operand& output : node.outputs) number(output, true);
    scalars.insert(scalars.end(), node.scalars.begin(), node.scalars.end());
  }
  for (Slot& slot : slots) slot.block->slot = -1;
}

}  // namespace singa
