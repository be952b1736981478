#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

using Kind = Instruction::Kind;

template <class Body>
void for_each_view(Task& task, const Body& body) {
  for (Use& input : task.inputs) body(input.view);
  for (Use& output : task.outputs) body(output.view);
}

// Dimensions of a task that all its views step through as one.
struct Axis {
  Size size, stride;  // in the view that the task is aligned by
  int64_t dim;        // the innermost of them
  Size start = 0, room = 0;
};

std::vector<Axis> axes_of(Task& task, const View& dense) {
  std::vector<Axis> axes;
  for (int64_t d : innermost_first(dense)) {
    if (dense.sizes[d] == 1) continue;
    bool continues = !axes.empty();
    for_each_view(task, [&](const View& view) {
      continues = continues && view.strides[d] == view.strides[axes.back().dim] * axes.back().size;
    });
    if (continues) {
      axes.back().size *= dense.sizes[d];
    } else {
      axes.push_back({dense.sizes[d], dense.strides[d], d});
    }
  }
  return axes;
}

// The dimension keeps `inner` indices, and a new last dimension takes the rest.
void split_dimension(Task& task, size_t d, Size inner) {
  for_each_view(task, [&](View& view) {
    view.sizes.push_back(view.sizes[d] / inner);
    view.strides.push_back(view.strides[d] * inner);
    view.sizes[d] = inner;
  });
}

class Builder {
 public:
  explicit Builder(Task& result) : result_(result), program_(result.operation.program) {}

  void append(const Task& task, bool keep_outputs) {
    SmallVector<int16_t, kMaxInstructions> terms;
    SmallVector<Stored, 4> stored;
    for (Instruction instruction : task.operation.program) {
      for (int a = 0; a < instruction.arity; ++a) instruction.arguments[a] = terms[instruction.arguments[a]];
      if (instruction.kind != Kind::Store) {
        terms.push_back(instruction.reads() ? read(instruction, task.inputs[instruction.index]) : add(instruction));
        continue;
      }
      const Use& output = task.outputs[instruction.index];
      if (!instruction.reduces()) stored.push_back({&output, instruction.arguments[0]});
      terms.push_back(0);
      if (!keep_outputs) continue;
      instruction.index = static_cast<int>(result_.outputs.size());
      result_.outputs.push_back(output);
      program_.push_back(instruction);
    }
    stored_ = std::move(stored);
  }

 private:
  struct Stored {
    const Use* output;
    int16_t term;
  };

  static bool same(const Use& a, const Use& b) { return a.value == b.value && a.view == b.view; }

  int16_t add(const Instruction& instruction) {
    const size_t position = std::ranges::find(program_, instruction) - program_.begin();
    if (position == program_.size()) program_.push_back(instruction);
    return static_cast<int16_t>(position);
  }

  int16_t read(Instruction instruction, const Use& input) {
    for (const auto& [output, term] : stored_) {
      if (!same(*output, input)) continue;
      // Memory would have rounded it.
      return program_[term].dtype == input.view.dtype ? term : add({Kind::Cast, input.view.dtype, 0, 1, 0, {term}});
    }
    std::vector<Use>& inputs = result_.inputs;
    instruction.index = std::ranges::find_if(inputs, [&](const Use& use) { return same(use, input); }) - inputs.begin();
    if (instruction.index == std::ssize(inputs)) inputs.push_back(input);
    return add(instruction);
  }

  Task& result_;
  Program& program_;
  SmallVector<Stored, 4> stored_;  // by the task appended before
};

}  // namespace

bool align(Task& task, const View& from, Task& other, size_t input) {
  const View& to = other.inputs[input].view;
  if (to.indirect || from.dtype != to.dtype) return false;
  if (from == to) return true;
  const Size start = to.offset - from.offset;
  if (!from.is_dense() || start < 0 || start >= from.numel()) return false;

  std::vector<Axis> axes = axes_of(task, from);
  for (Axis& axis : axes) {
    axis.start = start / axis.stride % axis.size;
    axis.room = axis.size - 1 - axis.start;
  }
  // For each dimension of `other`: the task's that it moves along, and by how much.
  Dims dims;
  BasicDims<Size> steps;
  for (size_t d = 0; d < to.rank(); ++d) {
    dims.push_back(0);
    steps.push_back(0);
    if (to.sizes[d] == 1 || to.strides[d] == 0) continue;
    const auto axis =
        std::find_if(axes.rbegin(), axes.rend(), [&](const Axis& a) { return a.stride <= to.strides[d]; });
    if (axis == axes.rend() || to.strides[d] % axis->stride != 0) return false;
    const Size step = to.strides[d] / axis->stride;
    const Size fitting = axis->size / step;
    if (to.sizes[d] > fitting && axis->size % step == 0 && to.sizes[d] % fitting == 0 && fitting > 1)
      split_dimension(other, d, fitting);
    if ((axis->room -= (to.sizes[d] - 1) * step) < 0) return false;
    dims[d] = axis->dim;
    steps[d] = step;
  }
  for_each_view(task, [&](View& view) {
    BasicDims<Size> strides(to.rank());
    for (size_t d = 0; d < to.rank(); ++d) strides[d] = steps[d] == 0 ? 0 : steps[d] * view.strides[dims[d]];
    for (const Axis& axis : axes) view.offset += axis.start * view.strides[axis.dim];
    view.sizes = to.sizes;
    view.strides = std::move(strides);
  });
  return true;
}

std::optional<Use> through_copy(const Use& from, const View& to, const View& view) {
  if (view == to) return from;
  Task copy{{}, {from}, {{-1, to}}}, reader{{}, {{-1, view}}, {}};
  if (!align(copy, to, reader, 0) || copy.inputs[0].view.rank() != view.rank()) return {};
  return copy.inputs[0];
}

Task splice(const Task& first, const Task& second, bool keep_first_outputs) {
  const Op op = first.op() == Op::Reduce ? Op::Reduce : second.op();
  Task result{{op, second.operation.attributes}, {}, {}, second.node};
  result.operation.program.reserve(first.operation.program.size() + second.operation.program.size());
  result.inputs.reserve(first.inputs.size() + second.inputs.size());
  Builder builder(result);
  builder.append(first, keep_first_outputs);
  builder.append(second, true);
  result.fused = first.fused;
  result.fused.push_back(first.node);
  result.fused.append(second.fused.begin(), second.fused.end());
  result.fused.sort_unique();  // shared work is spliced in more than once
  return result;
}

bool clashes(const Graph& graph, const Task& task, const Use& input) {
  for (size_t o = 0; o < task.outputs.size(); ++o) {
    const Use& output = task.outputs[o];
    if (graph.values[output.value].allocation != graph.values[input.value].allocation) continue;
    if (output.view.indirect || !(output.view == input.view) || is_reduced(task, o)) return true;
  }
  return false;
}

bool is_exact_widening(const Task& task) {
  const Program& program = task.operation.program;
  if (task.op() != Op::Map || task.inputs.size() != 1 || program[0].kind != Kind::Load) return false;
  const DType from = program[0].dtype;
  const auto holds_it = [&](const Instruction& instruction) {
    const bool is_wider_float =
        compute_type(instruction.dtype) == DType::F32 && item_size(instruction.dtype) > item_size(from);
    return (instruction.kind == Kind::Cast || instruction.kind == Kind::Store) && is_wider_float;
  };
  return (from == DType::I8 || from == DType::U8 || from == DType::F16 || from == DType::BF16) &&
         std::all_of(program.begin() + 1, program.end(), holds_it);
}

int work_of(const Task& task) {
  constexpr int kCostlyFormula = 8, kGather = 2;
  Flags varies;
  int work = 0;
  for (const Instruction& instruction : task.operation.program) {
    bool any = instruction.reads();
    for (int a = 0; a < instruction.arity; ++a) any = any || varies[instruction.arguments[a]];
    varies.push_back(any);
    if (instruction.kind == Kind::Gather) work += kGather;
    if (any && instruction.kind == Kind::Cast) work += 1;
    if (any && instruction.kind == Kind::Apply)
      work += Formula{instruction.function} >= kFirstCostlyFormula ? kCostlyFormula : 1;
  }
  return work;
}

Program binary_program(Formula formula, DType dtype) {
  using Kind = Instruction::Kind;
  return {{Kind::Load, dtype, 0, 0, 0},
          {Kind::Load, dtype, 0, 0, 1},
          {Kind::Apply, compute_type(dtype), static_cast<uint8_t>(formula), 2, 0, {0, 1}},
          {Kind::Store, dtype, 0, 1, 0, {2}}};
}

}  // namespace singa::passes
