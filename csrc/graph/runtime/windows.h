// Where the buffer cuts a *window*: some of a flush's nodes, which start to run while the rest are being recorded.
//
// The cuts depend on the nodes since the last flush and on nothing else, so plans and results repeat. Apart from
// images, sizes decide only where cutting stops, so a new length keeps its windows.
#pragma once

#include "graph/runtime/node.h"

namespace singa {

// What a variable or autograd holds at a cut must be stored as PyTorch lays it out. With a result larger than this,
// that costs more than the CPU can gain, because its kernels then take far longer than recording does.
constexpr int64_t kMostBytesAtCut = 4 << 20;

class WindowRule {
 public:
  // Whether a window ends before this node. Cheap, because it is asked for every node.
  bool is_due_before(const Node& next) const {
    if (has_stopped_ || nodes_ == 0 || nodes_ < length_) return false;
    if (nodes_ >= kOverrun * length_) return true;
    return !awaits_product_ && (is_heavy(next) ? !reads_large_image(next) : widens_weight(next));
  }
  void begin_next() {
    nodes_ = 0;
    has_started_ = true;
    awaits_product_ = false;
  }
  void add(const Node& node, bool has_gradients, bool is_short);
  void stop() { has_stopped_ = true; }
  bool has_stopped() const { return has_stopped_; }

 private:
  // A window ends before a heavy kernel, where fusion ends anyway, unless it has grown to this many times its length.
  static constexpr int kOverrun = 4;

  static bool is_heavy(const Node& node) { return !has(node.operation.op, kLight) && !is_host_call(node.operation.op); }
  bool reads_large_image(const Node& node) const;
  // Whether it turns bytes into floats. A product can read the bytes itself, if no cut comes between the two.
  static bool widens_weight(const Node& node);

  bool awaits_product_ = false;
  int nodes_ = 0;
  int length_ = 0;
  bool has_started_ = false, has_stopped_ = false;
};

}  // namespace singa
