// What the buffer records: an operation, with the blocks that it reads and writes.
#pragma once

#include <span>
#include <vector>

#include "graph/ir/operation.h"
#include "graph/ir/view.h"
#include "graph/runtime/block.h"

namespace singa {

// Work that the host framework does on our memory. It gets the whole block of each operand. An
// output that has no memory yet is left to the call to fill, so that it can hand over its own.
struct HostCall {
  virtual ~HostCall() = default;
  virtual void run(std::span<Memory* const> inputs, std::span<Memory* const> outputs) = 0;
  // A collective uses its operands from run() until this returns.
  virtual void wait() {}
};

struct Operand {
  BlockRef block;
  View view;
};

// Where a node was recorded, in the numbers of two tools; see observers.h.
struct Origin {
  uint32_t call_site = 0;  // for explain
  uint32_t interval = 0;   // for the profiler
};

// An in-place op lists its operand among both the inputs and the outputs.
struct Node {
  const char* name = "";  // of the user's op, for errors; it must outlive the node
  Operation operation;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::vector<Scalar> scalars;
  std::shared_ptr<HostCall> call;
  std::thread::id thread{};  // that recorded it
  // It is part of a step that updates a model's parameters. A flush makes all such updates or none.
  bool is_update = false;
  Origin origin{};
};

}  // namespace singa
