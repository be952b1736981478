#include "cpu/kernels/elementwise/epilogue.h"

#include "graph/ir/program.h"

namespace singa::cpu::SINGA_ISA {

std::shared_ptr<const EpilogueProgram> EpilogueProgram::of(const Task& task, const InputAliases& aliases) {
  if (task.operation.program.empty()) return nullptr;
  const View result = result_matrix(task);
  OperandStrides strides(task.anchor_inputs()), byte_strides(strides);
  const auto add = [&](const View& view) {
    const TileStrides own{view.strides[0], view.strides[1]};
    strides.push_back(own);
    byte_strides.push_back({own.row * item_size(view.dtype), own.column * item_size(view.dtype)});
  };
  for (const Use& input : std::span(task.inputs).last(task.epilogue_inputs)) add(input.view);
  add(result);
  for (const Use& output : std::span(task.outputs).subspan(1)) add(output.view);
  const int64_t capacity = std::min(tile_elements(task), result.numel());
  return std::make_shared<EpilogueProgram>(
      EpilogueProgram{{task, aliases, strides, capacity}, std::move(byte_strides)});
}

Epilogue::Epilogue(const EpilogueProgram* compiled, const Arguments& arguments)
    : compiled_(compiled), arguments_(arguments) {
  if (!compiled) return;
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
  Machine*& machine = machines_[part];
  if (!machine) {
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
      machine->run({offsets, std::min(height, rows.end - row), std::min(width, columns.end - column)});
    }
  }
}

}  // namespace singa::cpu::SINGA_ISA
