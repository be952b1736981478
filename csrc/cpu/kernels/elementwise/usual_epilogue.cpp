#include "cpu/kernels/elementwise/usual_epilogue.h"

#include "graph/ir/program.h"
#include "graph/math/reduce_ops.h"

namespace singa::cpu::SINGA_ISA {

// It gives the bits that the formulas give.
template <bool kNormalizes, bool kAdds, UsualEpilogue::Activation kActivation>
void UsualEpilogue::loop(const Arguments& arguments, Range rows, Range columns) const {
  const auto input = [&](int index, bool is_used) {
    return is_used ? floats(arguments.inputs[index]) + columns.begin : nullptr;
  };
  const float* const mean = input(norm_[0], kNormalizes);
  const float* const scale = input(norm_[1], kNormalizes);
  const float* const shift = input(norm_[2], kNormalizes);
  const auto bound = [&](int i) {
    return broadcast<float>(kActivation == Activation::Clamp ? arguments.scalars[bounds_[i]].real : 6 * i);
  };
  const Vec low = bound(0), high = bound(1);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* const out = floats(arguments.outputs[0]) + row * stride_ + columns.begin;
    const float* const residual = kAdds ? input(residual_, true) + row * residual_stride_ : nullptr;
    for_vectors(columns.size(), [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
      Vec x = lanes.load(out + i);
      if (kNormalizes) x = madd(x - lanes.load(mean + i), lanes.load(scale + i), lanes.load(shift + i));
      if (kAdds) x += lanes.load(residual + i);
      if (kActivation == Activation::Relu) x = x < 0 ? Vec{} : x;
      if (kActivation == Activation::Clamp) x = combine<ReduceOp::Min>(combine<ReduceOp::Max>(x, low), high);
      if (kActivation == Activation::Hardswish) {
        const Vec raised = x + 3 < low ? low : x + 3;
        x = x * (raised > high ? high : raised) / 6;
      }
      lanes.store(out + i, x);
    });
  }
}

std::optional<UsualEpilogue> UsualEpilogue::of(const Task& task) {
  using Kind = Instruction::Kind;
  const Program& program = task.operation.program;
  const auto is_float = [](const Instruction& instruction) { return instruction.dtype == DType::F32; };
  if (task.outputs.size() > 1 || program.back().kind != Kind::Store || !std::ranges::all_of(program, is_float))
    return {};
  // The program is read from its store backwards.
  const Instruction* at = &program[program.back().arguments[0]];
  const auto is = [&](Formula formula) { return at->kind == Kind::Apply && Formula{at->function} == formula; };
  const auto argument = [&](int a) { return &program[at->arguments[a]]; };
  const auto is_row = [&](const Instruction* load) {
    return load->kind == Kind::Load && load->index != kAnchorResult && task.inputs[load->index].view.strides[1] == 1;
  };
  UsualEpilogue made;
  const Activation activation = is(Formula::Relu)        ? Activation::Relu
                                : is(Formula::Clamp)     ? Activation::Clamp
                                : is(Formula::Hardswish) ? Activation::Hardswish
                                                         : Activation::None;
  for (int i = 0; activation == Activation::Clamp && i < 2; ++i) {
    if (argument(1 + i)->kind != Kind::Scalar) return {};
    made.bounds_[i] = argument(1 + i)->index;
  }
  if (activation != Activation::None) at = argument(0);
  if (is(Formula::Add) && (is_row(argument(0)) || is_row(argument(1)))) {
    const int other = is_row(argument(1));
    made.residual_ = argument(other)->index;
    made.residual_stride_ = task.inputs[made.residual_].view.strides[0];
    at = argument(1 - other);
  }
  if (is(Formula::Normalize)) {
    for (int i = 0; i < 3; ++i) {
      if (!is_row(argument(1 + i)) || task.inputs[argument(1 + i)->index].view.strides[0] != 0) return {};
      made.norm_[i] = argument(1 + i)->index;
    }
    at = argument(0);
  }
  if (at->kind != Kind::Load || at->index != kAnchorResult) return {};
  constexpr auto kLoops = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{&UsualEpilogue::loop<I % 2 != 0, I / 2 % 2 != 0, static_cast<Activation>(I / 4)>...};
  }(std::make_index_sequence<16>());
  made.loop_ = kLoops[(made.norm_[0] >= 0) + 2 * (made.residual_ >= 0) + 4 * static_cast<int>(activation)];
  made.stride_ = result_matrix(task).sizes[1];
  return made;
}

}  // namespace singa::cpu::SINGA_ISA
