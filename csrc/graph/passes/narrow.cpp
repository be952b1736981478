// Under autocast, a product's result is rounded to 16 bits and often widened again. These keep it narrow in memory.
//
// narrow_results is legal when all readers of a product's result round it to the same dtype before any other use.
#include "graph/passes/narrow.h"

#include <numeric>

#include "graph/ir/program.h"
#include "graph/passes/passes.h"

namespace singa::passes {
namespace {

using InstructionKind = Instruction::Kind;

bool loads_value(const Task& task, const Instruction& instruction, int value) {
  return instruction.reads() && instruction.index != kAnchorResult && task.inputs[instruction.index].value == value;
}

// Notes in `rounded` what the task rounds the value to. False if it makes any other use of it.
bool only_rounds(const Task& task, int value, std::optional<DType>& rounded) {
  const Program& program = task.operation.program;
  if (std::ranges::count(std::span(task.inputs).first(task.anchor_inputs()), value, &Use::value) > 0) return false;
  for (const Instruction& use : program) {
    for (int argument : std::span(use.arguments).first(use.arity)) {
      if (!loads_value(task, program[argument], value)) continue;
      const bool converts = use.kind == InstructionKind::Cast || (use.kind == InstructionKind::Store && !use.reduces());
      if (!converts || (use.dtype != DType::BF16 && use.dtype != DType::F16)) return false;
      if (std::exchange(rounded, use.dtype).value_or(use.dtype) != use.dtype) return false;
    }
  }
  return true;
}

void read_instead(Task& task, int value, int narrow, DType dtype) {
  for (Instruction& instruction : task.operation.program) {
    if (loads_value(task, instruction, value)) instruction.dtype = dtype;
  }
  for (Use& input : task.inputs) {
    if (input.value != value) continue;
    input.value = narrow;
    input.view.dtype = dtype;
  }
}

}  // namespace

// For the products that got no epilogue, because fusion has put the rounding into readers that cannot be one.
void narrow_results(Graph& graph, const Engine& engine) {
  const Usage usage(graph);
  std::vector<int> readers;
  for (Task& task : graph.tasks) {
    if (!takes_epilogue(task, engine)) continue;
    const Use result = task.outputs[0];
    if (result.view.dtype != DType::F32 || !usage[result.value].written_once) continue;
    usage.readers(result.value, readers);
    std::optional<DType> dtype;
    const auto rounds = [&](int reader) { return only_rounds(graph.tasks[reader], result.value, dtype); };
    if (!std::ranges::all_of(readers, rounds) || !dtype) continue;

    Use narrow{graph.add_temporary(result.view.numel() * item_size(*dtype)), result_matrix(task)};
    narrow.view.dtype = *dtype;
    for (int reader : readers) read_instead(graph.tasks[reader], result.value, narrow.value, *dtype);
    task.outputs.push_back(std::move(narrow));
    task.keeps_result = false;
    task.operation.program = {{InstructionKind::Load, DType::F32, 0, 0, kAnchorResult},
                              {InstructionKind::Store, *dtype, 0, 1, 1}};
  }
}

std::vector<bool> narrowest_sources(const Graph& graph, const Usage& usage, int cut) {
  constexpr int64_t kSmallShare = 8;
  const auto bytes = [&](int value) { return graph.allocation_of(value).bytes.example(); };
  std::vector<int> narrowest(graph.values.size());  // of the values that each follows from alone, itself included
  std::iota(narrowest.begin(), narrowest.end(), 0);
  std::vector<bool> sources(graph.values.size());
  for (const Task& task : std::span(graph.tasks).first(cut)) {
    if (task.op() != Op::Map || task.outputs.size() != 1) continue;
    const int result = task.outputs[0].value;
    std::optional<int> source;
    for (const Use& input : task.inputs) {
      if (bytes(input.value) * kSmallShare <= bytes(result)) continue;
      source = source.value_or(narrowest[input.value]) == narrowest[input.value] ? narrowest[input.value] : result;
      if (source == result) break;
    }
    if (!source || bytes(*source) >= bytes(result) || usage[*source].overwritten != kNever) continue;
    narrowest[result] = *source;
    if (usage[result].last_read >= cut) sources[*source] = true;
  }
  return sources;
}

}  // namespace singa::passes
