// Reductions. The program runs on each tile, and its results are reduced within the tile in their
// own type, then across tiles in double (or int64), so long sums do not drift. Threads take tiles
// of the output; when there are too few, they also split each one's input.
#include "cpu/kernels/elementwise/prefetcher.h"
#include "cpu/kernels/reduction/plain_sums.h"
#include "cpu/kernels/reduction/reduce_run.h"
#include "cpu/kernels/reduction/wide_sums.h"
#include "cpu/kernels/streaming.h"

namespace singa::cpu::SINGA_ISA {
namespace {

constexpr int64_t kTotalBytes = sizeof(double);
constexpr int64_t kTotalsBytes = kMaxTileElements * kTotalBytes;
// Partial results come from other cores' caches, so fewer of them than of other elements are worth a thread.
constexpr int64_t kMergeGrain = kGrain / 2;

struct Shape {
  int64_t rows, columns;
  bool reduces_rows, reduces_columns;

  int64_t kept_rows() const { return reduces_rows ? 1 : rows; }
  int64_t kept_columns() const { return reduces_columns ? 1 : columns; }
};

template <ReduceOp F, class T>
void clear(void* totals, int64_t count) {
  std::fill_n(static_cast<Total<T>*>(totals), count, identity<F, Total<T>>());
}

template <ReduceOp F, class T>
void accumulate(void* memory, const void* tile, Shape shape, void* scratch) {
  auto* totals = static_cast<Total<T>*>(memory);
  const T* values = static_cast<const T*>(tile);
  if (shape.reduces_columns) {
    const int64_t run = shape.reduces_rows ? shape.rows * shape.columns : shape.columns;
    for (int64_t r = 0; r < shape.kept_rows(); ++r)
      totals[r] = combine<F, Total<T>>(totals[r], reduce_run<F>(values + r * run, run));
    return;
  }
  // Halving keeps the loops long however few the columns are.
  while (shape.reduces_rows && shape.rows > 1) {
    T* halved = static_cast<T*>(scratch);
    const int64_t pairs = shape.rows / 2 * shape.columns;
    shape.rows -= shape.rows / 2;
    const int64_t kept = shape.rows * shape.columns;
#pragma omp simd
    for (int64_t i = 0; i < pairs; ++i) halved[i] = combine<F>(values[i], values[kept + i]);
    for (int64_t i = pairs; i < kept; ++i) halved[i] = values[i];
    values = halved;
  }
#pragma omp simd
  for (int64_t i = 0; i < shape.rows * shape.columns; ++i) totals[i] = combine<F, Total<T>>(totals[i], values[i]);
}

// Floats, or their squares, summed in double throughout.
template <bool squares>
void accumulate_wide(void* memory, const void* tile, Shape shape, void*) {
  auto* totals = static_cast<double*>(memory);
  const float* values = static_cast<const float*>(tile);
  const auto term = [](double x) { return squares ? x * x : x; };
  if (shape.reduces_columns) {
    constexpr int kChains = 2 * kWidth;
    const int64_t run = shape.reduces_rows ? shape.rows * shape.columns : shape.columns;
    for (int64_t r = 0; r < shape.kept_rows(); ++r, values += run) {
      double sums[kChains] = {};
      int64_t i = 0;
      for (; i + kChains <= run; i += kChains) {
#pragma omp simd
        for (int l = 0; l < kChains; ++l) sums[l] += term(values[i + l]);
      }
      double total = i > 0 ? reduce_run<ReduceOp::Sum>(sums, kChains) : 0;
      for (; i < run; ++i) total += term(values[i]);
      totals[r] += total;
    }
    return;
  }
  if (shape.reduces_rows) return add_rows_wide<squares>(totals, values, shape.rows, shape.columns);
  add_rows_wide<squares>(totals, values, 1, shape.rows * shape.columns);
}

// How one output is reduced and stored.
struct Output {
  int operand;
  DType dtype;
  int source;  // the step whose result it reduces
  void (*clear)(void*, int64_t);
  void (*add_tile)(void*, const void*, Shape, void*);
  void (*add_totals)(void*, const void*, Shape, void*);
  ApplyLoop narrow;
  StoreLoop store;
};

template <ReduceOp F>
Output make_output(const CompiledProgram::Step& step) {
  const DType computed = compute_type(step.dtype);
  return with_compute_type(computed, [&]<class T>(T) {
    const ApplyLoop narrow = cast_loop(computed == DType::I64 ? DType::I64 : DType::F64, step.dtype);
    return Output{step.operand, step.dtype, step.arguments[0], clear<F, T>, accumulate<F, T>, accumulate<F, Total<T>>,
                  narrow,       step.store};
  });
}

class Reduction {
 public:
  Reduction(const Task& task, const InputAliases& aliases)
      : tiling_(task, tile_elements(task)),
        program_(task, aliases, tiling_.strides, tiling_.tile_rows * tiling_.tile_columns),
        prefetcher_(task, tiling_, program_) {
    for (const CompiledProgram::Step& step : program_.steps) {
      if (!step.reduces()) continue;
      const ReduceOp reduce_op = static_cast<ReduceOp>(step.function);
      Output output = reduce_op == ReduceOp::Max   ? make_output<ReduceOp::Max>(step)
                      : reduce_op == ReduceOp::Min ? make_output<ReduceOp::Min>(step)
                                                   : make_output<ReduceOp::Sum>(step);
      if (compute_type(program_.steps[step.arguments[0]].dtype) != compute_type(step.dtype))
        output.add_tile = reduce_op == ReduceOp::Squares ? accumulate_wide<true> : accumulate_wide<false>;
      outputs_.push_back(output);
    }
  }

  void operator()(const Arguments& arguments) const {
    const Tiling& tiling = tiling_;
    const int threads = threads_for(tiling.elements, arguments.threads);
    const int64_t groups = tiling.tile_count / tiling.reduced_tiles;
    const int64_t jobs = jobs_for(tiling.elements, threads);
    const int64_t splits = std::min(ceil_div(jobs, groups), tiling.reduced_tiles);
    const int64_t set_bytes = kTotalsBytes * std::ssize(outputs_);
    const Workspace workspace(program_.workspace_bytes() + kTotalsBytes + set_bytes, threads);
    const Scratch partials(splits > 1 ? groups * splits * set_bytes : 0);

    share_range(groups * splits, jobs, threads, [&](int64_t begin, int64_t end, int part) {
      Machine machine(program_, arguments, workspace[part]);
      char* scratch = workspace[part] + program_.workspace_bytes();
      for (int64_t job = begin; job < end; ++job) {
        const int64_t group = job % groups, split = job / groups;
        const int64_t first = split_point(tiling.reduced_tiles, splits, split);
        char* totals = splits > 1 ? partials.data() + job * set_bytes : scratch + kTotalsBytes;
        const TileCursor start(tiling, group * tiling.reduced_tiles + first);
        reduce_tiles(arguments, machine, start, split_point(tiling.reduced_tiles, splits, split + 1) - first, totals,
                     scratch);
        if (splits > 1) continue;
        const Shape shape = shape_of(start);
        store(arguments, start, {0, shape.kept_rows()}, {0, shape.kept_columns()}, totals, scratch);
      }
      if (program_.streams) end_streaming();
    });
    if (splits > 1) merge(arguments, partials.data(), splits, workspace, threads);
  }

 private:
  Shape shape_of(const TileCursor& cursor) const {
    const TileStrides strides = tiling_.strides[tiling_.reduced];
    const Tile tile = *cursor;
    return {tile.rows, tile.columns, strides.row == 0, strides.column == 0};
  }

  void reduce_tiles(const Arguments& arguments, Machine& machine, const TileCursor& start, int64_t count, char* totals,
                    char* scratch) const {
    const Shape first = shape_of(start);
    for (size_t o = 0; o < outputs_.size(); ++o)
      outputs_[o].clear(totals + o * kTotalsBytes, first.kept_rows() * first.kept_columns());
    prefetcher_.run(machine, arguments.inputs, start, count, [&](const TileCursor& tile) {
      for (size_t o = 0; o < outputs_.size(); ++o) {
        outputs_[o].add_tile(totals + o * kTotalsBytes, machine.result(outputs_[o].source), shape_of(tile), scratch);
      }
    });
  }

  // Threads take slices of the output's tiles, so each element's partial results are added in the splits' order.
  void merge(const Arguments& arguments, char* partials, int64_t splits, const Workspace& workspace,
             int threads) const {
    const int64_t groups = tiling_.tile_count / tiling_.reduced_tiles;
    const int64_t set_bytes = kTotalsBytes * std::ssize(outputs_);
    const Shape largest = shape_of(TileCursor(tiling_, 0));
    const int64_t totals_per_split = groups * largest.kept_rows() * largest.kept_columns() * std::ssize(outputs_);
    threads = threads_for(splits * totals_per_split, threads, kMergeGrain);
    const int64_t slices = ceil_div(threads, groups);
    parallel(groups * slices, threads, [&](int64_t begin, int64_t end, int part) {
      for (int64_t job = begin; job < end; ++job) {
        const int64_t group = job / slices, slice = job % slices;
        const TileCursor tile(tiling_, group * tiling_.reduced_tiles);
        const Shape shape = shape_of(tile);
        Range rows{0, shape.kept_rows()}, columns{0, shape.kept_columns()};
        Range& cut = rows.size() > 1 ? rows : columns;
        cut = {split_point(cut.end, slices, slice), split_point(cut.end, slices, slice + 1)};
        if (cut.size() == 0) continue;
        char* totals = partials + group * set_bytes + (rows.begin * shape.kept_columns() + columns.begin) * kTotalBytes;
        for (int64_t split = 1; split < splits; ++split) {
          for (size_t o = 0; o < outputs_.size(); ++o) {
            char* to = totals + o * kTotalsBytes;
            outputs_[o].add_totals(to, to + split * groups * set_bytes, {rows.size(), columns.size(), false, false},
                                   nullptr);
          }
        }
        store(arguments, tile, rows, columns, totals, workspace[part]);
      }
    });
  }

  // `totals` are those of these rows and columns of the tile's output.
  void store(const Arguments& arguments, const TileCursor& tile, Range rows, Range columns, const char* totals,
             char* scratch) const {
    for (const Output& output : outputs_) {
      const int operand = output.operand;
      const TileStrides strides = tiling_.strides[operand];
      const int64_t first = rows.begin * strides.row + columns.begin * strides.column;
      output.narrow(scratch, totals, totals, totals, totals, rows.size() * columns.size(), nullptr);
      output.store(arguments.inputs[operand] + (*tile).offsets[operand] + first * item_size(output.dtype), scratch,
                   strides, rows.size(), columns.size());
      totals += kTotalsBytes;
    }
  }

  Tiling tiling_;
  CompiledProgram program_;
  Prefetcher prefetcher_;
  SmallVector<Output, 2> outputs_;
};

}  // namespace

Kernel reduce_kernel(const Task& task, const InputAliases& aliases) {
  if (Kernel plain = plain_sums_kernel(task)) return plain;
  return Reduction(task, aliases);
}

}  // namespace singa::cpu::SINGA_ISA
