#include "cpu/kernels/machine.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using Kind = Instruction::Kind;

// Longer programs keep more registers in the cache at once.
int64_t tile_elements(const Program& program) { return program.size() <= 6 ? kMaxTileElements : kMaxTileElements / 2; }

// With several outputs, one may be written while a later instruction still needs the input whose
// memory it shares. Such inputs are copied to registers before anything else runs.
Program with_early_loads(const Program& program, const std::vector<bool>& early) {
  Program result;
  std::vector<int16_t> moved(program.size());
  for (const bool first : {true, false}) {
    for (size_t i = 0; i < program.size(); ++i) {
      if ((program[i].kind == Kind::Load && early[program[i].index]) != first) continue;
      moved[i] = static_cast<int16_t>(result.size());
      result.push_back(program[i]);
      for (int a = 0; a < program[i].arity; ++a) result.back().arguments[a] = moved[program[i].arguments[a]];
    }
  }
  return result;
}

}  // namespace

CompiledProgram::CompiledProgram(const Task& task, const std::vector<bool>& overwritten)
    : tiling(task, tile_elements(task.operation.program)),
      input_count(task.inputs.size()),
      stores(task.op() == Op::Map) {
  const auto usable_in_place = [&](size_t operand, DType dtype) {
    const TileStrides strides = tiling.strides[operand];
    const bool whole_rows = tiling.tile_columns == tiling.columns && strides.row == tiling.columns;
    return dtype == lane_of(dtype) && (strides.column == 1 || tiling.columns == 1) &&
           (tiling.tile_rows == 1 || whole_rows);
  };

  const std::vector<bool> early = task.outputs.size() > 1 ? overwritten : std::vector<bool>(input_count);
  const Program program = with_early_loads(task.operation.program, early);
  std::vector<size_t> last_use(program.size());
  for (size_t i = 0; i < program.size(); ++i) {
    const Instruction& instruction = program[i];
    Step step{instruction};
    step.constant = step.kind != Kind::Load && step.kind != Kind::Store;
    for (int a = 0; a < kMaxArguments; ++a) {
      if (a >= step.arity) {
        step.arguments[a] = step.arguments[0];
        continue;
      }
      step.constant &= steps[step.arguments[a]].constant;
      last_use[step.arguments[a]] = step.kind == Kind::Store && !stores ? program.size() : i;
    }
    switch (step.kind) {
      case Kind::Load: {
        const TileStrides strides = tiling.strides[step.index];
        step.load = load_loop(step.dtype);
        step.in_place = usable_in_place(step.index, step.dtype) && !early[step.index];
        step.reusable = !step.in_place && (strides.column == 0 || (strides.row == 0 && tiling.tile_rows > 1));
        break;
      }
      case Kind::Scalar:
        break;
      case Kind::Cast:
        step.apply = cast_loop(lane_of(steps[step.arguments[0]].dtype), step.dtype);
        break;
      case Kind::Apply:
        step.apply = formula_loop(static_cast<Formula>(step.function), step.dtype);
        break;
      case Kind::Store: {
        step.store = store_loop(step.dtype);
        Step& source = steps[step.arguments[0]];
        // Only the instruction just before may write early: an input could share the output's memory.
        const bool direct = stores && step.arguments[0] + size_t{1} == i && !source.constant && !source.reusable;
        if (direct && !source.in_place && usable_in_place(input_count + step.index, step.dtype))
          source.output = step.index;
        break;
      }
    }
    steps.push_back(step);
  }

  std::vector<int64_t> spare;
  const auto is_transient = [](const Step& step) {
    return !step.constant && !step.reusable && !step.in_place && step.output < 0 && step.kind != Kind::Store;
  };
  for (size_t i = 0; i < steps.size(); ++i) {
    Step& step = steps[i];
    if (is_transient(step) && !spare.empty()) {
      step.register_offset = spare.back();
      spare.pop_back();
    } else if (is_transient(step) || step.constant || step.reusable) {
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

int64_t CompiledProgram::workspace_bytes() const {
  return register_count * kRegisterBytes + round_up(steps.size() * sizeof(Machine::State), 64);
}

Machine::Machine(const CompiledProgram& program, const Arguments& arguments, char* workspace)
    : program_(program),
      arguments_(arguments),
      registers_(workspace),
      states_(reinterpret_cast<State*>(workspace + program.register_count * kRegisterBytes)) {
  const int64_t count = program.tiling.tile_rows * program.tiling.tile_columns;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const CompiledProgram::Step& step = program.steps[i];
    void* tile = registers_ + step.register_offset;
    states_[i] = {tile, nullptr, 0, 0};
    if (step.kind == Kind::Scalar) {
      const Scalar scalar = arguments.scalars[step.index];
      with_lane(step.dtype, [&]<class T>(T) {
        std::fill_n(static_cast<T*>(tile), count, std::is_integral_v<T> ? T(scalar.integer) : T(scalar.real));
      });
    } else if (step.constant) {
      apply(step, tile, count);
    }
  }
}

inline void Machine::apply(const CompiledProgram::Step& step, void* out, int64_t count) const {
  const auto& [a, b, c, d] = step.arguments;
  step.apply(out, result(a), result(b), result(c), result(d), count);
}

void Machine::run(const TileCursor& tile) {
  const int64_t rows = tile.rows(), columns = tile.columns();
  const auto output = [&](int index) { return arguments_.outputs[index] + tile.offset(program_.input_count + index); };
  State* state = states_ - 1;
  for (const CompiledProgram::Step& step : program_.steps) {
    ++state;
    if (step.constant) continue;
    if (step.kind == Kind::Store) {
      if (!program_.stores) continue;
      char* memory = output(step.index);
      const void* value = result(step.arguments[0]);
      if (value != memory)
        step.store(memory, value, program_.tiling.strides[program_.input_count + step.index], rows, columns);
      continue;
    }
    void* out = step.output >= 0 ? output(step.output) : registers_ + step.register_offset;
    if (step.kind != Kind::Load) {
      apply(step, out, rows * columns);
      state->tile = out;
      continue;
    }
    const char* source = arguments_.inputs[step.index] + tile.offset(step.index);
    if (step.in_place) {
      state->tile = source;
    } else if (!step.reusable || state->source != source || state->columns != columns || state->rows < rows) {
      step.load(out, source, program_.tiling.strides[step.index], rows, columns);
      *state = {out, source, rows, columns};
    }
  }
}

Kernel map_kernel(const Task& task, const std::vector<bool>& overwritten) {
  return [program = CompiledProgram(task, overwritten)](const Arguments& arguments) {
    const int threads = threads_for(program.tiling.elements, arguments.threads);
    const Workspace workspace(program.workspace_bytes(), threads);
    parallel(program.tiling.tile_count, threads, [&](int64_t begin, int64_t end, int part) {
      Machine machine(program, arguments, workspace[part]);
      TileCursor tile(program.tiling, begin);
      for (; begin < end; ++begin, tile.advance()) machine.run(tile);
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
