// Tasks that run on Triton kernels. Python chooses and compiles those, and they are launched from here.
#pragma once

#include <optional>

#include "cuda/graph_replay.h"
#include "cuda/kernels/check.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda {

// Kernels load this many bytes at once from the operands whose addresses allow it.
constexpr int kVectorBytes = 16;

// Launches with gaps in their parameters, for what is known only at run time.
struct Lowered {
  struct Gap {
    enum class Kind { Address, Scalar, ScalarAsFloat, FailedChecks, GuardingChecks, StepField };

    Kind kind;
    int position;          // in bytes
    int index;             // of the operand (inputs, outputs, then scratch), the task's scalar, or a step's field
    int64_t displacement;  // of an address
  };

  struct Part {
    Launch launch;
    std::vector<Gap> gaps{};
    // If it is not zero, the launch is made for each step of a recurrence, with a grid that has this many members of
    // the batch in each of its rows.
    int members_in_row = 0;
  };

  // What a recurrence's launch is told: the first row and the number of rows of its step, and then of the one before.
  using Step = std::array<int64_t, 4>;

  // `scalars` are the task's own.
  void run(std::vector<char*> operands, const std::vector<Scalar>& scalars, Guard guard = {},
           std::span<const Step> steps = {}) const;

  // A call of PyTorch's own kernel for the task, before the parts. It puts the product in one of the operands.
  struct VendorCall {
    Task task;
    int operand;
    DType dtype;
  };

  std::optional<VendorCall> vendor;
  std::vector<Part> parts;
  std::vector<int64_t> scratch_bytes;
};

// What the user's settings allow, as they are when a task runs.
struct Policy {
  bool is_deterministic = false;
  bool allows_vendor = false;

  auto operator<=>(const Policy&) const = default;
};

// The task's scalars are numbered from zero. `misaligned` are the operands that vector loads cannot take.
struct Request {
  Task task;
  InputAliases aliases;
  std::vector<int64_t> misaligned;
  Policy policy{};
};

// The first request is needed now, and its failure is thrown. The others are expected soon, and may go unanswered.
using Lower = std::function<std::vector<std::optional<Lowered>>(const std::vector<Request>&)>;
inline Lower& lower = never_destroyed<Lower>();
inline Policy (*current_policy)() = nullptr;
inline void (*call_vendor)(const Task& task, std::span<char* const> operands, std::span<const Scalar> scalars,
                           char* result, DType dtype) = nullptr;

// Nothing is lowered until some kernel first runs. All that have been prepared by then are compiled side by side.
Kernel triton_kernel(const Task& task, const InputAliases& aliases);

// The mean time of a run.
double seconds_of(const Lowered& lowered, const std::vector<char*>& operands, const std::vector<Scalar>& scalars);

}  // namespace singa::cuda
