// The register machine that runs a program tile by tile. Values stay in the first-level cache
// between instructions; contiguous operands of a compute type are read and written where they lie.
#pragma once

#include "cpu/kernels/elementwise/loops.h"
#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {

constexpr int64_t kMaxTileElements = 1024;
// Room for the widest compute type. The extra lines keep registers from sharing cache sets.
constexpr int64_t kRegisterBytes = kMaxTileElements * sizeof(double) + 320;

// Longer programs keep more registers in the cache at once. A reduction's tiles never vary, because
// they set the order of its sums.
inline int64_t tile_elements(const Task& task) {
  return task.op() != Op::Reduce && task.operation.program.size() <= 6 ? kMaxTileElements : kMaxTileElements / 2;
}

using LastUses = SmallVector<size_t, 32>;

struct CompiledProgram {
  // Tiles have at most `capacity` elements. `strides` has an entry for each operand.
  CompiledProgram(const Task& task, const InputAliases& aliases, const OperandStrides& strides, int64_t capacity);

  struct Step : Instruction {
    ApplyLoop apply = nullptr;
    LoadLoop load = nullptr;
    RowsLoop load_rows = nullptr;
    StoreLoop store = nullptr;
    int64_t register_offset = 0;
    int operand = -1;  // that it loads or stores, or that its result may be computed straight into
    TileStrides strides{};
    bool borrows = false;   // where the operand's tile is contiguous, it serves as the register
    bool constant = false;  // depends on scalars alone, so it is computed once
    bool reusable = false;  // a broadcast Load, whose tile often serves the next one too
  };

  inline int64_t workspace_bytes() const;

  std::vector<Step> steps;
  SmallVector<int16_t, 20> varying;  // the steps that run for each tile; the kernel itself sees to reductions
  int64_t capacity;
  int64_t register_count = 0;
  bool streams = false;  // some of its stores bypass the caches

 private:
  void assign_registers(LastUses last_use);
};

// One thread's state.
class Machine {
 public:
  Machine(const CompiledProgram& program, const Arguments& arguments, char* workspace);

  // There are prefetches for each of the program's varying steps, or none.
  void run(const Tile& tile, const Prefetches* prefetches = nullptr);
  // Asks for the rows that the program will gather for this tile.
  void prefetch_gathers(const Tile& tile) const;
  const void* result(int step) const { return states_[step].tile; }

  struct State {
    const void* tile;
    const char* source;  // what a reusable Load holds
    int64_t rows, columns;
  };

 private:
  void apply(const CompiledProgram::Step& step, void* out, int64_t count, const Prefetches* prefetches) const;
  int64_t find_starts(const CompiledProgram::Step& step, const Tile& tile) const;

  const CompiledProgram& program_;
  char* const* operands_;
  char* registers_;
  int64_t* starts_;
  State* states_;
};

int64_t CompiledProgram::workspace_bytes() const {
  return (register_count + 1) * kRegisterBytes + round_up(steps.size() * sizeof(Machine::State), kLineBytes);
}

}  // namespace singa::cpu::SINGA_ISA
