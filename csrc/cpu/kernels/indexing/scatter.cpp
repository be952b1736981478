// Scatters. A gather has no kernel of its own: it is an instruction of elementwise/machine.h.
#include <optional>

#include "cpu/kernels/elementwise/machine.h"
#include "cpu/kernels/reduction/reduce_run.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using ReduceRows = void (*)(char* table, const void* tile, const int64_t* starts, int64_t stride, int64_t rows,
                            int64_t columns);

template <ReduceOp F, class T>
void reduce_rows(char* table, const void* tile, const int64_t* starts, int64_t stride, int64_t rows, int64_t columns) {
  const T* from = static_cast<const T*>(tile);
  for (int64_t r = 0; r < rows; ++r, from += columns) {
    T* to = reinterpret_cast<T*>(table) + starts[r];
    if (stride == 1 && columns > 1) {
#pragma omp simd
      for (int64_t c = 0; c < columns; ++c) to[c] = combine<F>(to[c], from[c]);
    } else {
      for (int64_t c = 0; c < columns; ++c) to[c * stride] = combine<F>(to[c * stride], from[c]);
    }
  }
}

// The steps of `table[i] += source[j] * weight` on contiguous rows of floats, where the weight is optional. That is the
// message passing of a graph network, a sparse product, and a bag of embeddings.
struct WeightedRows {
  static std::optional<WeightedRows> of(const CompiledProgram& program) {
    using Kind = Instruction::Kind;
    const std::vector<CompiledProgram::Step>& steps = program.steps;
    const CompiledProgram::Step& store = steps.back();
    int gather = store.arguments[0], weight = -1;
    if (const auto& term = steps[gather]; term.kind == Kind::Apply && Formula{term.function} == Formula::Mul) {
      const int first = steps[term.arguments[0]].kind == Kind::Gather ? 0 : 1;
      gather = term.arguments[first];
      weight = term.arguments[1 - first];
    }
    const auto is = [&](int step, Kind kind, int64_t stride) {
      return steps[step].kind == kind && steps[step].dtype == DType::F32 && steps[step].strides.column == stride;
    };
    if (ReduceOp{store.function} != ReduceOp::Sum || !is(steps.size() - 1, Kind::Store, 1) ||
        !is(gather, Kind::Gather, 1) || steps[steps[gather].arguments[0]].strides.column != 0 ||
        (weight >= 0 && !is(weight, Kind::Load, 0)))
      return {};
    return WeightedRows{gather, steps[gather].arguments[0], weight};
  }

  int gather, offsets, weight;
};

// Each job owns a range of the offsets. It walks all rows, and runs the program on those that
// are its own, so no two threads write one element and reductions keep the index's order.
class Scatter {
 public:
  explicit Scatter(const Task& task)
      : tiling_(task, tile_elements(task)),
        batch_(std::min(tiling_.rows, tile_elements(task) / tiling_.tile_columns)),
        program_(task, {}, tiling_.strides, batch_ * tiling_.tile_columns),
        offsets_(scatter_offsets(task)),
        bound_(task.operation.attributes.as<ScatterOptions>().bound),
        weighted_(WeightedRows::of(program_)) {
    const ReduceOp reduce_op = static_cast<ReduceOp>(store().function);
    reduce_rows_ = with_compute_type(store().dtype, [&]<class T>(T) -> ReduceRows {
      return reduce_op == ReduceOp::Sum   ? reduce_rows<ReduceOp::Sum, T>
             : reduce_op == ReduceOp::Max ? reduce_rows<ReduceOp::Max, T>
             : reduce_op == ReduceOp::Min ? reduce_rows<ReduceOp::Min, T>
                                          : reduce_rows<ReduceOp::None, T>;
    });
  }

  void operator()(const Arguments& arguments) const {
    const int threads = threads_for(tiling_.elements, arguments.threads);
    const Workspace workspace(program_.workspace_bytes() + 4 * batch_ * sizeof(int64_t), threads);
    // A smaller range of the table stays in the last-level cache, but each range costs a walk over the rows.
    constexpr int64_t kRangeBytes = 2 << 20, kColumnsPerWalk = 16;
    const int64_t walks =
        std::min(bound_ * item_size(store().dtype) / kRangeBytes / threads, tiling_.columns / kColumnsPerWalk);
    share_range(bound_, threads * std::max<int64_t>(1, walks), threads, [&](int64_t low, int64_t high, int part) {
      Machine machine(program_, arguments, workspace[part]);
      auto* picked = reinterpret_cast<int64_t*>(workspace[part] + program_.workspace_bytes());
      TileCursor cursor(tiling_, 0);
      for (int64_t t = 0; t < tiling_.tile_count; ++t, cursor.advance())
        weighted_ ? add_weighted(arguments, *cursor, {low, high})
                  : run(machine, arguments, *cursor, {low, high}, picked);
    });
  }

 private:
  const CompiledProgram::Step& store() const { return program_.steps.back(); }

  // Each row is asked for some rows ahead of its turn, and goes from the source to the table in one loop.
  void add_weighted(const Arguments& arguments, const Tile& tile, Range mine) const {
    constexpr int64_t kPicked = 1024, kAhead = 12, kMostBytesAsked = 512;
    static constexpr float kOne = 1;
    const auto data = [&](int operand) { return arguments.inputs[operand] + tile.offsets[operand]; };
    const CompiledProgram::Step &gather = program_.steps[weighted_->gather],
                                &index = program_.steps[weighted_->offsets];
    const CompiledProgram::Step* const scale = weighted_->weight >= 0 ? &program_.steps[weighted_->weight] : nullptr;
    const auto* const targets = reinterpret_cast<const int64_t*>(data(offsets_));
    const auto* const sources = reinterpret_cast<const int64_t*>(data(index.operand));
    const float* const weights = scale ? floats(data(scale->operand)) : &kOne;
    const int64_t step = tiling_.strides[offsets_].row, weight_step = scale ? scale->strides.row : 0;
    const int64_t columns = tile.columns, asked = std::min<int64_t>(columns, kMostBytesAsked / sizeof(float));
    float* const table = floats(data(store().operand));
    const float* const source = floats(data(gather.operand));
    struct Row {
      float* to;
      const float* from;  // null for zeros
      float weight;
    } rows[kPicked];
    int64_t picked[kPicked];
    for (int64_t row = 0; row < tile.rows;) {
      int64_t count = 0;
      for (; row < tile.rows && count < kPicked; ++row) {
        picked[count] = row;
        count += static_cast<uint64_t>(targets[row * step] - mine.begin) < static_cast<uint64_t>(mine.size());
      }
      for (int64_t i = 0; i < count; ++i) {
        const int64_t r = picked[i], from = sources[r * index.strides.row];
        rows[i] = {table + targets[r * step] + r * store().strides.row,
                   from < 0 ? nullptr : source + from + r * gather.strides.row, weights[r * weight_step]};
      }
      for (int64_t i = -kAhead; i < count; ++i) {
        for (int64_t c = 0; i + kAhead < count && c < asked; c += kLineFloats) {
          __builtin_prefetch(rows[i + kAhead].to + c, 1);
          if (rows[i + kAhead].from) __builtin_prefetch(rows[i + kAhead].from + c);
        }
        if (i < 0) continue;
        const auto [to, from, weight] = rows[i];
        for_vectors(columns, [to, from, weight](int64_t c, Lanes lanes) __attribute__((always_inline)) {
          lanes.store(to + c, lanes.load(to + c) + (from ? lanes.load(from + c) : Vec{}) * weight);
        });
      }
    }
  }

  void run(Machine& machine, const Arguments& arguments, const Tile& tile, Range mine, int64_t* picked) const {
    const auto* offsets = reinterpret_cast<const int64_t*>(arguments.inputs[offsets_] + tile.offsets[offsets_]);
    const int64_t step = tiling_.strides[offsets_].row;
    const int64_t item = item_size(store().dtype);
    const TileStrides strides = store().strides;
    char* table = arguments.outputs[0] + tile.offsets[store().operand];
    const int64_t rows = tile.rows, batch = batch_;
    // The next batch is picked, and its rows are asked for, before this one runs.
    struct Batch {
      int64_t *picked, *starts, count;
    } now{picked, picked + batch_, 0}, next{picked + 2 * batch_, picked + 3 * batch_, 0};
    for (int64_t row = 0; row < rows || now.count > 0; std::swap(now, next)) {
      int64_t count = 0;
      for (const int64_t* offset = offsets + row * step; row < rows && count < batch; ++row, offset += step) {
        next.picked[count] = row;
        count += static_cast<uint64_t>(*offset - mine.begin) < static_cast<uint64_t>(mine.size());
      }
      for (int64_t i = 0; i < count; ++i)
        next.starts[i] = offsets[next.picked[i] * step] + next.picked[i] * strides.row;
      next.count = count;
      if (tile.columns > 1) machine.prefetch_gathers({tile.offsets, count, tile.columns, next.picked});
      if (now.count > 0) machine.run({tile.offsets, now.count, tile.columns, now.picked});
      if (strides.column == 1) prefetch_rows(table, next.starts, item, count, tile.columns);
      reduce_rows_(table, machine.result(store().arguments[0]), now.starts, strides.column, now.count, tile.columns);
    }
  }

  Tiling tiling_;
  int64_t batch_;  // rows
  CompiledProgram program_;
  size_t offsets_;
  int64_t bound_;
  std::optional<WeightedRows> weighted_;
  ReduceRows reduce_rows_;
};

}  // namespace

Kernel scatter_kernel(const Task& task, const InputAliases&) { return Scatter(task); }

}  // namespace singa::cpu::SINGA_ISA
