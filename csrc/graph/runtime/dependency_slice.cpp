#include "graph/runtime/dependency_slice.h"

#include <unordered_map>
#include <unordered_set>

namespace singa {
namespace {

// Summed over the slice's nodes. That is about a millisecond of work, which a flush would not have repeated.
constexpr int64_t kMostSliceElements = 1 << 22;

bool repeats_exactly(const Node& node) {
  const Op op = node.operation.op;
  if (op == Op::Scan) return node.inputs[0].view.dtype == DType::I64;
  if (!runs_program(op))
    return op == Op::Offsets || op == Op::Iota || op == Op::Uniform || op == Op::Nonzero || op == Op::Sort;
  return std::ranges::none_of(node.operation.program, [](const Instruction& store) {
    const ReduceOp how{store.function};
    return store.reduces() && (how == ReduceOp::Sum || how == ReduceOp::Squares) &&
           compute_type(store.dtype) != DType::I64;
  });
}

bool replaces_block(const Node& node, const Operand& output) {
  return node.operation.op == Op::Map && output.view.covers(output.block->bytes);
}

// The positions of the slice's nodes, the last first. Empty if one of them is unfit.
std::vector<size_t> find_writers(const Block& wanted, std::span<const Node> pending, uint64_t first_sequence) {
  std::unordered_set<const Block*> needed{&wanted};
  std::vector<size_t> writers;
  int64_t elements = 0;
  for (size_t i = pending.size(); i-- > 0 && !needed.empty();) {
    const Node& node = pending[i];
    if (std::ranges::none_of(node.outputs, [&](const Operand& output) { return needed.contains(output.block.get()); }))
      continue;
    elements += node.outputs[0].view.numel();
    if (!repeats_exactly(node) || elements > kMostSliceElements) return {};
    writers.push_back(i);
    for (const Operand& output : node.outputs) {
      if (output.block->first_write == first_sequence + i || replaces_block(node, output))
        needed.erase(output.block.get());
    }
    for (const Operand& input : node.inputs) {
      if (input.block->last_write >= first_sequence) needed.insert(input.block.get());
    }
  }
  return writers;
}

}  // namespace

DependencySlice slice_for(const Block& wanted, std::span<const Node> pending, uint64_t first_sequence) {
  const std::vector<size_t> writers = find_writers(wanted, pending, first_sequence);
  if (writers.empty() || writers.size() == pending.size()) return {};
  std::unordered_map<const Block*, BlockRef> copies;
  DependencySlice slice;
  for (auto writer = writers.rbegin(); writer != writers.rend(); ++writer) {
    Node& node = slice.nodes.emplace_back(pending[*writer]);
    node.is_update = false;
    for (Operand& input : node.inputs) {
      if (const auto copy = copies.find(input.block.get()); copy != copies.end()) {
        input.block = copy->second;
      } else if (!input.block->written || input.block->failure || input.block->deferred) {
        return {};
      }
    }
    for (Operand& output : node.outputs) {
      BlockRef& copy = copies[output.block.get()];
      if (!copy) {
        // A new block would lack what an earlier write has left in this one.
        if (output.block->first_write != first_sequence + *writer && !replaces_block(node, output)) return {};
        copy = std::make_shared<Block>(output.block->bytes);
        copy->live = false;
      }
      output.block = copy;
    }
  }
  slice.result = copies.at(&wanted);
  return slice;
}

}  // namespace singa
