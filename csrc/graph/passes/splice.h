// The editing of tasks' programs that fusion is made of.
#pragma once

#include <optional>

#include "graph/ir/program.h"

namespace singa::passes {

inline bool is_too_large(const Task& task) {
  return task.operation.program.size() > kMaxInstructions || task.inputs.size() + task.outputs.size() > kMaxOperands;
}

// Rewrites `task` to run over the indices of `other`, so that its view `from` becomes the view of
// other.inputs[input]. Dimensions of `other` are split where that takes it. False if the second view
// is no index map of the first; `task` is then as it was, and `other` still does what it did.
bool align(Task& task, const View& from, Task& other, size_t input);

// Given that `from` is copied to `to`, the use of its source that shows what `view` shows of the copy.
std::optional<Use> through_copy(const Use& from, const View& to, const View& view);

// One task for two that run over the same indices. What the second loads from the first's outputs,
// through the same view, it gets from a register.
Task splice(const Task& first, const Task& second, bool keep_first_outputs);

// Whether the task writes the allocation that the input lies in, anywhere but at the element just read.
bool clashes(const Graph& graph, const Task& task, const Use& input);

// A Map that only converts bytes or 16-bit floats to a float that holds every one of their values.
bool is_exact_widening(const Task& task);

// The arithmetic at each index, in additions.
int work_of(const Task& task);

// The program that stores the formula of its two inputs. All three operands have this dtype.
Program binary_program(Formula formula, DType dtype);

}  // namespace singa::passes
