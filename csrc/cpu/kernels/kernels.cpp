#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {

Kernel prepare(const Task& task, const InputAliases& aliases) {
#define SINGA_FUNCTION(op, name, ...) name##_kernel,
  constexpr std::array kKernels{SINGA_PRIMITIVES(SINGA_FUNCTION)};
#undef SINGA_FUNCTION
  return kKernels.at(static_cast<int>(task.op()))(task, aliases);
}

WeightFormat weight_format(const Task& task) {
  if (task.op() == Op::MatMul) return matmul_weight_format(task);
  return task.op() == Op::Conv ? conv_weight_format(task) : WeightFormat();
}

}  // namespace singa::cpu::SINGA_ISA
