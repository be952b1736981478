#include "graph/runtime/windows.h"

#include "graph/ir/cost.h"
#include "graph/runtime/engine.h"

namespace singa {
namespace {

// In nodes. A GPU's are longer, because it replays runs of launches, and its values are large.
constexpr int kCpuLength = 32, kGpuLength = 128, kTestLength = 2;
// Without gradients, a kernel as long as this is a window by itself.
constexpr int64_t kLongNanoseconds = 1'000'000;

// What a variable or autograd holds at a cut must be stored as PyTorch lays it out. With results larger than these,
// that costs more than the CPU can gain, because its kernels then take far longer than recording does.
constexpr int64_t kMostBytesToStartTraining = 128 << 10;
constexpr int64_t kMostBytesInTrainingOrImages = 1 << 20;
constexpr int64_t kMostBytes = 4 << 20;

}  // namespace

void WindowRule::add(const Node& node, bool has_gradients, bool is_short) {
  if (has_stopped_) return;
  const Op op = node.operation.op;
  // A flush makes all updates or none, and a batch waits for its collectives, so both belong in the last one.
  if (node.is_update || op == Op::Collective) return stop();
  if (nodes_++ == 0) length_ = is_short ? kTestLength : engine().uses_host_memory() ? kCpuLength : kGpuLength;
  if (length_ != kCpuLength || is_host_call(op)) return;

  const bool is_image = info(op).inputs[0].layout == Role::Layout::Image;
  const int64_t most_bytes = has_gradients && !has_started_ ? kMostBytesToStartTraining
                             : has_gradients || is_image    ? kMostBytesInTrainingOrImages
                                                            : kMostBytes;
  const Operand& result = node.outputs[0];
  const bool is_large = result.block->bytes > most_bytes && result.block->first_write == result.block->last_write;
  if (is_large || (has_gradients && is_image)) return stop();
  if (!has_gradients && !is_image && !has(op, kLight) && estimated_nanoseconds(node) >= kLongNanoseconds)
    nodes_ = std::max(nodes_, length_);
}

}  // namespace singa
