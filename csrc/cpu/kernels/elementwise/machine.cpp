#include "cpu/kernels/elementwise/machine.h"

#include "cpu/kernels/streaming.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using Kind = Instruction::Kind;

// Offsets are read where they lie, and never as a register.
bool takes_value(const Instruction& instruction, int argument) {
  return instruction.kind != Kind::Gather && (instruction.kind != Kind::Store || argument == 0);
}

// The last instruction that reads each one's register: zero for none, and past the end for a reduction.
LastUses last_uses(const Program& program) {
  LastUses last(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    const Instruction& instruction = program[i];
    const size_t use =
        instruction.reduces() || (instruction.kind == Kind::Store && instruction.arity == 2) ? program.size() : i;
    for (int a = 0; a < instruction.arity; ++a) {
      if (takes_value(instruction, a)) last[instruction.arguments[a]] = std::max(last[instruction.arguments[a]], use);
    }
  }
  return last;
}

// An output may be written while a later instruction still needs the input whose memory it shares.
// The Loads of such inputs move to the front. Returns how many there are; they must copy.
size_t load_early(Program& program, const InputAliases& aliases) {
  const LastUses last_use = last_uses(program);
  Flags early(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    if (program[i].kind != Kind::Load || program[i].index == kAnchorResult || aliases[program[i].index] < 0) continue;
    const auto overwrites = [&](const Instruction& other) {
      return other.kind == Kind::Store && other.index == aliases[program[i].index];
    };
    early[i] = std::any_of(program.begin(), program.begin() + last_use[i], overwrites);
  }
  const size_t count = std::ranges::count(early, true);
  if (count == 0) return 0;
  Program result;
  std::vector<int16_t> moved(program.size());
  for (const bool first : {true, false}) {
    for (size_t i = 0; i < program.size(); ++i) {
      if (early[i] != first) continue;
      moved[i] = static_cast<int16_t>(result.size());
      result.push_back(program[i]);
      for (int a = 0; a < program[i].arity; ++a) result.back().arguments[a] = moved[program[i].arguments[a]];
    }
  }
  program = std::move(result);
  return count;
}

}  // namespace

CompiledProgram::CompiledProgram(const Task& task, const InputAliases& aliases, const OperandStrides& strides,
                                 int64_t capacity)
    : capacity(capacity) {
  Program reordered;
  const size_t early = task.outputs.size() > 1 ? load_early(reordered = task.operation.program, aliases) : 0;
  const Program& program = early > 0 ? reordered : task.operation.program;
  LastUses last_use = last_uses(program);
  const int first_output = static_cast<int>(task.inputs.size());
  steps.reserve(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    Step step{program[i]};
    const bool in_memory = step.reads() || step.kind == Kind::Store;
    step.constant = !in_memory;
    for (int a = 0; a < kMaxArguments; ++a) {
      if (a >= step.arity) step.arguments[a] = step.arguments[0];
      if (a < step.arity) step.constant &= steps[step.arguments[a]].constant;
    }
    if (in_memory) {
      step.operand = step.kind == Kind::Store      ? first_output + step.index
                     : step.index == kAnchorResult ? first_output
                                                   : step.index;
      step.strides = strides[step.operand];
      step.borrows = step.dtype == compute_type(step.dtype) && step.strides.column == 1 && i >= early;
    }
    if (step.reads()) {
      step.load = load_loop(step.dtype);
      step.load_rows = rows_loop(step.dtype);
      step.reusable = step.kind == Kind::Load && (step.strides.column == 0 || step.strides.row == 0);
    }
    if (step.kind == Kind::Cast) step.apply = cast_loop(compute_type(steps[step.arguments[0]].dtype), step.dtype);
    if (step.kind == Kind::Apply) step.apply = formula_loop(static_cast<Formula>(step.function), step.dtype);
    if (step.kind == Kind::Store) step.store = store_loop(step.dtype);
    const bool stores = step.kind == Kind::Store && !step.reduces() && task.op() != Op::Scatter;
    // A line that has been read as an input is in the cache already.
    if (stores && runs_program(task.op()) && step.dtype == DType::F32 && step.strides.column == 1 &&
        is_worth_streaming(task.outputs[step.index].view.distinct_bytes()) &&
        std::ranges::count(aliases, step.index) == 0) {
      step.store = stream_tile;
      step.borrows = false;
      streams = true;
    }
    // Only the instruction just before may write early: an input could share the output's memory.
    if (stores && step.borrows && step.arguments[0] + size_t{1} == i && steps.back().apply && !steps.back().constant) {
      steps.back().operand = step.operand;
      steps.back().strides = step.strides;
      steps.back().borrows = true;
    }
    if (step.kind == Kind::Store ? stores : !step.constant && last_use[i] > 0) varying.push_back(i);
    steps.push_back(step);
  }
  assign_registers(std::move(last_use));
}

void CompiledProgram::assign_registers(LastUses last_use) {
  SmallVector<int64_t, 16> spare;
  const auto is_transient = [](const Step& step) { return !step.constant && !step.reusable; };
  for (size_t i = 0; i < steps.size(); ++i) {
    Step& step = steps[i];
    if (step.kind != Kind::Store && is_transient(step) && !spare.empty()) {
      step.register_offset = spare.back();
      spare.resize(spare.size() - 1);
    } else if (step.kind != Kind::Store) {
      step.register_offset = register_count++ * kRegisterBytes;
    }
    for (int a = 0; a < step.arity; ++a) {
      const int argument = step.arguments[a];
      if (last_use[argument] != i || !is_transient(steps[argument])) continue;
      spare.push_back(steps[argument].register_offset);
      last_use[argument] = 0;
    }
  }
}

Machine::Machine(const CompiledProgram& program, const Arguments& arguments, char* workspace)
    : program_(program),
      operands_(arguments.inputs),
      registers_(workspace),
      starts_(reinterpret_cast<int64_t*>(workspace + program.register_count * kRegisterBytes)),
      states_(reinterpret_cast<State*>(workspace + (program.register_count + 1) * kRegisterBytes)) {
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const CompiledProgram::Step& step = program.steps[i];
    void* tile = registers_ + step.register_offset;
    states_[i] = {tile, nullptr, 0, 0};
    if (step.kind == Kind::Scalar) {
      const Scalar scalar = arguments.scalars[step.index];
      with_compute_type(step.dtype, [&]<class T>(T) {
        // A register has room for whole vectors.
        const Vector<T> value = broadcast(std::is_integral_v<T> ? T(scalar.integer) : T(scalar.real));
        for (int64_t at = 0, end = program.capacity; at < end; at += kWidthOf<T>)
          store(static_cast<T*>(tile) + at, value);
      });
    } else if (step.constant) {
      apply(step, tile, program.capacity, nullptr);
    }
  }
}

inline void Machine::apply(const CompiledProgram::Step& step, void* out, int64_t count,
                           const Prefetches* prefetches) const {
  const auto& [a, b, c, d] = step.arguments;
  step.apply(out, result(a), result(b), result(c), result(d), count, prefetches);
}

// For a Gather, or a Load of picked rows. Where the offset changes within a row, each element is a
// piece with a start of its own. Returns the pieces in a row.
int64_t Machine::find_starts(const CompiledProgram::Step& step, const Tile& tile) const {
  static constexpr int64_t kNoOffset = 0;
  const int64_t* offsets = &kNoOffset;
  TileStrides along;
  if (step.kind == Kind::Gather) {
    const CompiledProgram::Step& load = program_.steps[step.arguments[0]];
    offsets = reinterpret_cast<const int64_t*>(operands_[load.operand] + tile.offsets[load.operand]);
    along = load.strides;
  }
  const int64_t pieces = along.column == 0 ? 1 : tile.columns;
  int64_t* start = starts_;
  for (int64_t r = 0; r < tile.rows; ++r) {
    const int64_t row = tile.picked ? tile.picked[r] : r;
    for (int64_t c = 0; c < pieces; ++c) {
      const int64_t offset = offsets[row * along.row + c * along.column];
      *start++ = offset < 0 ? -1 : offset + row * step.strides.row + c * step.strides.column;
    }
  }
  return pieces;
}

void Machine::prefetch_gathers(const Tile& tile) const {
  for (int i : program_.varying) {
    const CompiledProgram::Step& step = program_.steps[i];
    if (step.kind != Kind::Gather || step.strides.column != 1 || find_starts(step, tile) > 1) continue;
    prefetch_rows(operands_[step.operand] + tile.offsets[step.operand], starts_, item_size(step.dtype), tile.rows,
                  tile.columns);
  }
}

void Machine::run(const Tile& tile, const Prefetches* prefetches) {
  const int64_t rows = tile.rows, columns = tile.columns;
  for (int i : program_.varying) {
    const Prefetches* const mine = prefetches ? prefetches++ : nullptr;
    const CompiledProgram::Step& step = program_.steps[i];
    State& state = states_[i];
    char* const memory = step.operand >= 0 ? operands_[step.operand] + tile.offsets[step.operand] : nullptr;
    const bool borrowed = step.borrows && !tile.picked && (rows == 1 || step.strides.row == columns);
    void* const own = registers_ + step.register_offset;
    if (step.apply) {
      apply(step, borrowed ? memory : own, rows * columns, mine);
      state.tile = borrowed ? memory : own;
    } else if (step.kind == Kind::Store) {
      const void* value = result(step.arguments[0]);
      if (value != memory) step.store(memory, value, step.strides, rows, columns);
    } else if (step.kind == Kind::Gather || (tile.picked && step.strides.row != 0)) {
      const int64_t pieces = find_starts(step, tile);
      if (!tile.picked && pieces == 1 && step.strides.column == 1)
        prefetch_rows(memory, starts_, item_size(step.dtype), rows, columns);
      step.load_rows(own, memory, starts_, step.strides.column, rows * pieces, columns / pieces);
    } else if (borrowed) {
      state = {memory, nullptr, 0, 0};
    } else if (!step.reusable || state.source != memory || state.columns != columns || state.rows < rows) {
      step.load(own, memory, step.strides, rows, columns);
      state = {own, memory, rows, columns};
    }
  }
}

}  // namespace singa::cpu::SINGA_ISA
