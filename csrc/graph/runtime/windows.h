// Where the buffer cuts a *window*: some of a flush's nodes, which start to run while the rest are being recorded.
//
// The cuts depend on the nodes since the last flush and on nothing else, so plans and results repeat. Their places
// follow from the ops alone. Sizes decide only where cutting stops, so a new length keeps its windows.
#pragma once

#include "graph/runtime/node.h"

namespace singa {

class WindowRule {
 public:
  // Whether a window ends before this node. Cheap, because it is asked for every node.
  bool is_due_before(const Node& next) const {
    const bool is_heavy = !has(next.operation.op, kLight) && !is_host_call(next.operation.op);
    return !has_stopped_ && nodes_ > 0 && (is_heavy ? nodes_ >= length_ : nodes_ >= kOverrun * length_);
  }
  void begin_next() {
    nodes_ = 0;
    has_started_ = true;
  }
  void add(const Node& node, bool has_gradients, bool is_short);
  void stop() { has_stopped_ = true; }
  bool has_stopped() const { return has_stopped_; }

 private:
  // A window ends before a heavy kernel, where fusion ends anyway, unless it has grown to this many times its length.
  static constexpr int kOverrun = 4;

  int nodes_ = 0;
  int length_ = 0;
  bool has_started_ = false, has_stopped_ = false;
};

}  // namespace singa
