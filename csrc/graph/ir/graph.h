// The graph of values that passes work on. It holds no blocks and no scalars, only their numbers,
// so a plan made from it serves every batch of the same structure and sizes.
#pragma once

#include "graph/ir/operation.h"
#include "graph/ir/view.h"

namespace singa {

// Of tasks, allocations or nodes.
using Indices = SmallVector<int, 6>;
// One for each operand or instruction of a task.
using Flags = SmallVector<bool, 64>;

// Somewhere to keep a value. All versions of a live block share the block's own memory. A
// temporary gets a new allocation at each write that replaces it whole.
template <class Int>
struct BasicAllocation {
  Int bytes = 0;
  int slot = -1;      // the block whose memory it is, if any
  bool live = false;  // it outlasts the batch
  bool fresh = true;  // it has no memory before the batch
};

// One version of a block: what it held at the flush, or after one write.
struct Value {
  int allocation = -1;
  int base = -1;  // the version that shows through a partial write
};

template <class Int>
struct BasicUse {
  int value = -1;
  BasicView<Int> view;
};

// A matrix product or convolution may have a program too, its epilogue. That runs over the rows and
// columns of the first output, which it loads as input number kAnchorResult.
constexpr int kAnchorResult = -1;

template <class Int>
struct BasicTask {
  Operation operation;
  std::vector<BasicUse<Int>> inputs;
  std::vector<BasicUse<Int>> outputs;
  int node = 0;              // the node that it came from, and that its errors name
  int first_scalar = 0;      // for ops without a program; a program indexes the batch's scalars
  int epilogue_inputs = 0;   // how many of the last inputs are the epilogue's
  Indices fused{};           // the other nodes that it does work of
  bool keeps_result = true;  // whether anything but the epilogue needs what it runs on
  bool is_repeat = false;    // it makes a value again, so that the graph fits the memory
  bool sizes_vary = false;   // its plan may be bound to other sizes

  Op op() const { return operation.op; }
  size_t anchor_inputs() const { return runs_program(op()) ? 0 : inputs.size() - epilogue_inputs; }
};

template <class Int>
struct BasicGraph {
  const BasicAllocation<Int>& allocation_of(int value) const { return allocations[values[value].allocation]; }
  // A new value in an allocation of its own.
  int add_temporary(Int bytes);
  // Takes out the tasks that have no outputs left.
  void drop_emptied();
  void reorder(const std::vector<int>& order);
  // Moves each task that is `late` down to just before the first other task that needs it, or to the end.
  void sink(const std::vector<bool>& late);
  // For each task, the earlier tasks that must run before it: read after write, write after read,
  // write after write, and a collective after every op that can fail. Sorted, without repeats.
  std::vector<Indices> dependencies() const;

  std::vector<BasicAllocation<Int>> allocations;
  std::vector<Value> values;
  std::vector<BasicTask<Int>> tasks;     // always in an order that can run
  std::vector<BasicTask<Int>> deferred;  // cheap tasks that go back into the buffer
  // Pairs of the batch's scalars that a pass took to be equal. The plan holds only while they are.
  std::vector<std::pair<int, int>> equal_scalars;
  // The same for the attributes of two nodes, where those hold sizes.
  std::vector<std::pair<int, int>> equal_attributes;
  // And for the scalars that it took to be zero.
  std::vector<int> zero_scalars;
};

using Allocation = BasicAllocation<int64_t>;
using Use = BasicUse<int64_t>;
using Task = BasicTask<int64_t>;
using Graph = BasicGraph<int64_t>;

namespace passes {

using View = BasicView<Size>;
using Allocation = BasicAllocation<Size>;
using Use = BasicUse<Size>;
using Task = BasicTask<Size>;
using Graph = BasicGraph<Size>;

}  // namespace passes

// With the sizes of the batch at hand.
Task example_of(passes::Task task);
Graph example_of(passes::Graph graph);

passes::Task copy_task(passes::Use from, passes::Use to, int node);
// A Map that only moves elements, without converting them.
template <class Int>
bool is_copy(const BasicTask<Int>& task);

}  // namespace singa
