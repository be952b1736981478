// The register machine that runs a program tile by tile. Values stay in the first-level cache
// between instructions; contiguous operands of a lane type are read and written where they lie.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/loops.h"

namespace singa::cpu::SINGA_ISA {

constexpr int64_t kMaxTileElements = 1024;
// Room for the widest lane. The extra lines keep registers from sharing cache sets.
constexpr int64_t kRegisterBytes = kMaxTileElements * sizeof(double) + 320;

struct CompiledProgram {
  CompiledProgram(const Task& task, const std::vector<bool>& overwritten);

  struct Step : Instruction {
    ApplyLoop apply = nullptr;
    LoadLoop load = nullptr;
    StoreLoop store = nullptr;
    int64_t register_offset = 0;
    int output = -1;        // the result may be computed straight into this output
    bool in_place = false;  // a Load that need not copy
    bool constant = false;  // depends on scalars alone, so it is computed once
    bool reusable = false;  // a broadcast Load, whose tile often serves the next one too
  };

  int64_t workspace_bytes() const;

  Tiling tiling;
  std::vector<Step> steps;
  size_t input_count;
  int64_t register_count = 0;
  bool stores;  // a Reduce folds the values of its Store steps itself
};

// One thread's state.
class Machine {
 public:
  Machine(const CompiledProgram& program, const Arguments& arguments, char* workspace);

  void run(const TileCursor& tile);
  const void* result(int step) const { return states_[step].tile; }

  struct State {
    const void* tile;
    const char* source;  // what a reusable Load holds
    int64_t rows, columns;
  };

 private:
  void apply(const CompiledProgram::Step& step, void* out, int64_t count) const;

  const CompiledProgram& program_;
  const Arguments& arguments_;
  char* registers_;
  State* states_;
};

}  // namespace singa::cpu::SINGA_ISA
