// The program that follows a matrix product or convolution. The kernel calls it on each rectangle
// of its result as soon as that is complete, from the thread that has it in cache.
#pragma once

#include <optional>

#include "cpu/kernels/elementwise/machine.h"
#include "cpu/kernels/elementwise/usual_epilogue.h"

namespace singa::cpu::SINGA_ISA {

struct EpilogueProgram {
  // Null for a task without one.
  static std::shared_ptr<const EpilogueProgram> of(const Task& task, const InputAliases& aliases);

  CompiledProgram program;
  OperandStrides byte_strides;
  int64_t columns;
  std::optional<UsualEpilogue> usual;
  SmallVector<int, 2> sums{};  // the steps that sum each column
  SmallVector<int, 4> far{};   // the operands of floats that are as large as the result, and not in cache
};

// For one launch.
class Epilogue {
 public:
  Epilogue(const EpilogueProgram* compiled, const Arguments& arguments);

  void operator()(int part, Range rows, Range columns) {
    if (compiled_) run(part, rows, columns);
  }

  // Asks for what it will read and write beside this part of the result.
  SINGA_INLINE void prefetch(Range rows, Range columns) const {
    if (!compiled_) return;
    for (int operand : compiled_->far) {
      const int64_t pitch = compiled_->byte_strides[operand].row;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float* const data = floats(arguments_.inputs[operand] + row * pitch);
        for (int64_t i = columns.begin; i < columns.end; i += kLineFloats) prefetch_far(data + i);
      }
    }
  }

  // For a kernel that could not call it piece by piece. The threads share the work.
  void run_on_all(Range rows, Range columns);
  // Once it has run on all of the result.
  void store_sums();

 private:
  void run(int part, Range rows, Range columns);
  double* sums_of(int part, size_t sum) const;

  const EpilogueProgram* compiled_;
  const Arguments& arguments_;
  std::optional<Workspace> workspace_;
  Scratch sums_;
  SmallVector<Machine*, kUsualThreads> machines_;  // each part's, in its workspace, once it has run
};

// A kernel that calls body(arguments, epilogue).
template <class Body>
Kernel with_epilogue(const Task& task, const InputAliases& aliases, Body body) {
  return [body = std::move(body), compiled = EpilogueProgram::of(task, aliases)](const Arguments& arguments) {
    Epilogue epilogue(compiled.get(), arguments);
    body(arguments, epilogue);
    epilogue.store_sums();
  };
}

}  // namespace singa::cpu::SINGA_ISA
