#include "graph/runtime/windows.h"

#include "graph/ir/cost.h"
#include "graph/runtime/engine.h"

namespace singa {
namespace {

// In nodes. A GPU's are longer, because it replays runs of launches, and its values are large.
constexpr int kCpuLength = 32, kGpuLength = 128, kTestLength = 2;
// Without gradients, a kernel as long as this is a window by itself. Beside such a convolution, recording takes too
// little time to repay a cut.
constexpr int64_t kLongNanoseconds = 1'000'000;

// Training has lower bounds than kMostBytesAtCut, because autograd holds most results.
constexpr int64_t kMostBytesToStartTraining = 128 << 10;
constexpr int64_t kMostBytesInTraining = 1 << 20;
// An image is also transposed on each side of a cut, so a window goes on until it comes to a small one.
constexpr int64_t kMostBytesOfImageAtCut = 512 << 10;

}  // namespace

bool WindowRule::reads_large_image(const Node& node) const {
  return length_ == kCpuLength && info(node.operation.op).inputs[0].layout == Role::Layout::Image &&
         node.inputs[0].block->bytes > kMostBytesOfImageAtCut;
}

bool WindowRule::widens_weight(const Node& node) {
  if (node.inputs.size() != 1 || node.operation.op != Op::Map) return false;
  const DType from = node.inputs[0].view.dtype, to = node.outputs[0].view.dtype;
  return (from == DType::I8 || from == DType::U8) && to != DType::Bool && compute_type(to) == DType::F32 &&
         node.inputs[0].view.rank() >= 2 && node.inputs[0].view.rank() <= 3;
}

void WindowRule::add(const Node& node, bool has_gradients, bool is_short) {
  if (has_stopped_) return;
  const Op op = node.operation.op;
  // A flush makes all updates or none, and a batch waits for its collectives, so both belong in the last one.
  if (node.is_update || op == Op::Collective) return stop();
  if (nodes_++ == 0) length_ = is_short ? kTestLength : engine().uses_host_memory() ? kCpuLength : kGpuLength;
  awaits_product_ = widens_weight(node) || (awaits_product_ && !is_heavy(node));
  if (length_ != kCpuLength || is_host_call(op) || awaits_product_) return;

  const bool is_image = info(op).inputs[0].layout == Role::Layout::Image;
  const int64_t most_bytes = has_gradients && !has_started_ ? kMostBytesToStartTraining
                             : has_gradients                ? kMostBytesInTraining
                                                            : kMostBytesAtCut;
  const Operand& result = node.outputs[0];
  const bool is_large = result.block->bytes > most_bytes && result.block->first_write == result.block->last_write;
  if (is_large || (has_gradients && is_image)) return stop();
  if (has_gradients || has(op, kLight) || estimated_nanoseconds(node) < kLongNanoseconds) return;
  if (is_image) return stop();
  nodes_ = std::max(nodes_, length_);
}

}  // namespace singa
