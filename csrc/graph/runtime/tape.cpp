#include "graph/runtime/tape.h"

#include "graph/runtime/recycling.h"

namespace singa {
namespace {

thread_local Capture* capturing = nullptr;
thread_local uint64_t effects = 0;

void for_each_operand(auto& node, auto visit) {
  std::ranges::for_each(node.inputs, visit);
  std::ranges::for_each(node.outputs, visit);
}

}  // namespace

std::vector<Node> Tape::play(std::vector<Binding> blocks) const {
  for (const Extent& temporary : std::span(blocks_).subspan(blocks.size())) {
    blocks.push_back({make_block(temporary.bytes)});
    blocks.back().block->live.store(false, std::memory_order_relaxed);
  }
  std::vector<Node> played;
  played.reserve(nodes_.size());
  const int* next = operand_blocks_.data();
  for (const Node& node : nodes_) {
    for_each_operand(played.emplace_back(blank_node(node.name)) = node, [&](Operand& operand) {
      const auto& [block, shift] = blocks[*next++];
      operand.block = block;
      if (shift != 0) operand.view.offset += shift / item_size(operand.view.dtype);
    });
  }
  return played;
}

bool Tape::can_shift(int block, int64_t begin, int64_t end) const {
  const Extent& extent = blocks_[block];
  return !extent.frozen && extent.begin >= begin && extent.end <= end;
}

Capture::Capture() : outer_(std::exchange(capturing, this)), effects_before_(effects) {}

Capture::~Capture() {
  capturing = outer_;
  if (outer_) note_host_effect();  // it has missed these nodes
}

std::optional<Tape> Capture::finish(const std::vector<BlockRef>& given, size_t inputs) {
  if (effects != effects_before_) return {};
  Tape tape;
  std::unordered_map<const Block*, int> numbers;
  const auto number = [&](const Block* block) {
    const auto [entry, is_new] = numbers.try_emplace(block, tape.blocks_.size());
    if (is_new) tape.blocks_.push_back({block->bytes});
    return entry->second;
  };
  for (const BlockRef& block : given) number(block.get());
  for (const BlockRef& result : std::span(given).subspan(inputs)) had_value_.try_emplace(result.get(), result->written);
  for (const auto& [block, had_value] : had_value_) {
    if (had_value && number(block) >= static_cast<int>(inputs)) return {};
  }
  for (Node& node : nodes_) {
    for_each_operand(node, [&](const Operand& operand) {
      const View& view = operand.view;
      Tape::Extent& extent = tape.blocks_[tape.operand_blocks_.emplace_back(number(operand.block.get()))];
      extent.begin = std::min(extent.begin, view.byte_offset());
      extent.end = std::max(extent.end, view.byte_end());
      extent.frozen |= node.call != nullptr;
    });
  }
  tape.nodes_ = std::move(nodes_);
  for (Node& node : tape.nodes_) for_each_operand(node, [](Operand& operand) { operand.block.reset(); });
  return tape;
}

void Capture::observe(std::span<const Node> nodes) {
  Capture* const capture = capturing;
  if (!capture) return;
  for (const Node& node : nodes) {
    if (node.operation.op == Op::Collective) {
      note_host_effect();
      continue;
    }
    for_each_operand(capture->nodes_.emplace_back(node), [&](const Operand& operand) {
      capture->had_value_.try_emplace(operand.block.get(), operand.block->written || operand.block->last_write != 0);
    });
  }
}

bool Capture::is_running() { return capturing != nullptr; }

void Capture::note_host_effect() { ++effects; }
uint64_t Capture::host_effects() { return effects; }

}  // namespace singa
