// The program that follows a matrix product or convolution. The kernel calls it on each rectangle
// of its result as soon as that is complete, from the thread that has it in cache.
#pragma once

#include <optional>

#include "cpu/kernels/elementwise/machine.h"

namespace singa::cpu::SINGA_ISA {

struct EpilogueProgram {
  // Null for a task without one.
  static std::shared_ptr<const EpilogueProgram> of(const Task& task, const InputAliases& aliases);

  CompiledProgram program;
  OperandStrides byte_strides;
};

// For one launch.
class Epilogue {
 public:
  Epilogue(const EpilogueProgram* compiled, const Arguments& arguments);

  void operator()(int part, Range rows, Range columns) {
    if (compiled_) run(part, rows, columns);
  }

  // For a kernel that could not call it piece by piece. The threads share the work.
  void run_on_all(Range rows, Range columns);

 private:
  void run(int part, Range rows, Range columns);

  const EpilogueProgram* compiled_;
  const Arguments& arguments_;
  std::optional<Workspace> workspace_;
  SmallVector<Machine*, kUsualThreads> machines_;  // each part's, in its workspace, once it has run
};

}  // namespace singa::cpu::SINGA_ISA
