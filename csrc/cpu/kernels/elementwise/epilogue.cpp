#include "cpu/kernels/elementwise/epilogue.h"

#include "cpu/kernels/reduction/wide_sums.h"
#include "graph/ir/program.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Which thread gets which rectangle depends on timing. So that the sums do not, each is kept as a total and what its
// rounding has lost. A third row holds the sums of the rectangle at hand.
constexpr int64_t kRowsOfSums = 3;

void add_exactly(double* totals, double* lost, const double* terms, Range columns) {
#pragma omp simd
  for (int64_t c = columns.begin; c < columns.end; ++c) {
    const double total = totals[c] + terms[c], taken = total - totals[c];
    lost[c] += (totals[c] - (total - taken)) + (terms[c] - taken);
    totals[c] = total;
  }
}

}  // namespace

std::shared_ptr<const EpilogueProgram> EpilogueProgram::of(const Task& task, const InputAliases& aliases) {
  if (task.operation.program.empty()) return nullptr;
  const View result = result_matrix(task);
  OperandStrides strides(task.anchor_inputs()), byte_strides(strides);
  SmallVector<int, 4> far;
  const auto add = [&](const View& view) {
    if (&view != &result && view.dtype == DType::F32 && view.strides[0] != 0 && view.strides[1] == 1 &&
        view.distinct_bytes() > cache_budget_bytes() / 2)
      far.push_back(strides.size());
    const TileStrides own{view.strides[0], view.strides[1]};
    strides.push_back(own);
    byte_strides.push_back({own.row * item_size(view.dtype), own.column * item_size(view.dtype)});
  };
  for (const Use& input : std::span(task.inputs).last(task.epilogue_inputs)) add(input.view);
  add(result);
  for (const Use& output : std::span(task.outputs).subspan(1)) add(output.view);
  const int64_t capacity = std::min(tile_elements(task), result.numel());
  EpilogueProgram made{
      {task, aliases, strides, capacity}, std::move(byte_strides), result.sizes[1], UsualEpilogue::of(task)};
  made.far = far;
  for (int i = 0; i < std::ssize(made.program.steps); ++i) {
    if (made.program.steps[i].reduces()) made.sums.push_back(i);
  }
  return std::make_shared<EpilogueProgram>(std::move(made));
}

Epilogue::Epilogue(const EpilogueProgram* compiled, const Arguments& arguments)
    : compiled_(compiled),
      arguments_(arguments),
      sums_(compiled ? arguments.threads * compiled->sums.size() * kRowsOfSums * compiled->columns * sizeof(double)
                     : 0) {
  if (!compiled || compiled->usual) return;
  workspace_.emplace(compiled->program.workspace_bytes() + sizeof(Machine), arguments.threads, Workspace::kSecond);
  machines_.resize(arguments.threads);
}

void Epilogue::run_on_all(Range rows, Range columns) {
  if (!compiled_) return;
  const int threads = threads_for(rows.size() * columns.size(), arguments_.threads);
  const bool by_rows = rows.size() >= std::min<int64_t>(4 * threads, columns.size());
  const Range shared = by_rows ? rows : columns;
  parallel(shared.size(), threads, [&](int64_t begin, int64_t end, int part) {
    const Range mine{shared.begin + begin, shared.begin + end};
    run(part, by_rows ? mine : rows, by_rows ? columns : mine);
  });
}

void Epilogue::run(int part, Range rows, Range columns) {
  // Rows as long as this are taken one at a time where they lie, rather than copied together.
  constexpr int64_t kLongRow = 128;
  if (compiled_->usual) return compiled_->usual->run(arguments_, rows, columns);
  const int64_t all = compiled_->columns;
  const size_t sum_count = compiled_->sums.size();
  Machine*& machine = machines_[part];
  if (!machine) {
    if (sums_) std::fill_n(sums_of(part, 0), sum_count * kRowsOfSums * all, 0.);
    char* const memory = (*workspace_)[part];
    machine = new (memory + compiled_->program.workspace_bytes()) Machine(compiled_->program, arguments_, memory);
  }
  const OperandStrides& strides = compiled_->byte_strides;
  const int64_t width = std::min(columns.size(), compiled_->program.capacity);
  const bool whole_rows = strides[arguments_.outputs - arguments_.inputs].row == width * int64_t{sizeof(float)};
  const int64_t height = whole_rows || width < kLongRow ? compiled_->program.capacity / width : 1;
  int64_t offsets[2 * kMaxOperands];
  for (int64_t column = columns.begin; column < columns.end; column += width) {
    for (int64_t row = rows.begin; row < rows.end; row += height) {
      for (size_t i = 0; i < strides.size(); ++i) offsets[i] = row * strides[i].row + column * strides[i].column;
      const Tile tile{offsets, std::min(height, rows.end - row), std::min(width, columns.end - column)};
      machine->run(tile);
      for (size_t s = 0; s < sum_count; ++s) {
        const CompiledProgram::Step& step = compiled_->program.steps[compiled_->sums[s]];
        const auto add = ReduceOp{step.function} == ReduceOp::Squares ? add_rows_wide<true> : add_rows_wide<false>;
        add(sums_of(part, s) + 2 * all + column, static_cast<const float*>(machine->result(step.arguments[0])),
            tile.rows, tile.columns);
      }
    }
  }
  for (size_t s = 0; s < sum_count; ++s) {
    double* const totals = sums_of(part, s);
    add_exactly(totals, totals + all, totals + 2 * all, columns);
    std::fill_n(totals + 2 * all + columns.begin, columns.size(), 0.);
  }
}

double* Epilogue::sums_of(int part, size_t sum) const {
  return reinterpret_cast<double*>(sums_.data()) +
         (part * compiled_->sums.size() + sum) * kRowsOfSums * compiled_->columns;
}

void Epilogue::store_sums() {
  if (!sums_) return;
  const int64_t all = compiled_->columns;
  const int first = std::ranges::find_if(machines_, std::identity()) - machines_.begin();
  const int threads = threads_for(all * arguments_.threads, arguments_.threads, kGrain / 4);
  parallel(all, threads, [&](int64_t begin, int64_t end, int) {
    for (size_t s = 0; s < compiled_->sums.size(); ++s) {
      double *const totals = sums_of(first, s), *const lost = totals + all;
      for (int part = first + 1; part < arguments_.threads; ++part) {
        if (!machines_[part]) continue;
        add_exactly(totals, lost, sums_of(part, s), {begin, end});
        for (int64_t c = begin; c < end; ++c) lost[c] += sums_of(part, s)[all + c];
      }
      for (int64_t c = begin; c < end; ++c) totals[c] += std::isfinite(totals[c]) ? lost[c] : 0;
      const CompiledProgram::Step& step = compiled_->program.steps[compiled_->sums[s]];
      cast_loop(DType::F64, step.dtype)(lost + begin, totals + begin, totals, totals, totals, end - begin, nullptr);
      step.store(arguments_.inputs[step.operand] + begin * item_size(step.dtype), lost + begin, {0, 1}, 1, end - begin);
    }
  });
}

}  // namespace singa::cpu::SINGA_ISA
