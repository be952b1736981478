// One function for each primitive of graph/ir/ops.h, which prepares its kernel.
#pragma once

#include "cpu/kernels/vec.h"
#include "cpu/parallel.h"
#include "graph/runtime/engine.h"
#include "graph/runtime/memory.h"

namespace singa::cpu::SINGA_ISA {

// Hidden, so that one which nobody has defined fails to link.
#define SINGA_DECLARE(op, name, ...) \
  [[gnu::visibility("hidden")]] Kernel name##_kernel(const Task& task, const InputAliases& aliases);
SINGA_PRIMITIVES(SINGA_DECLARE)
#undef SINGA_DECLARE

WeightFormat matmul_weight_format(const Task& task);
WeightFormat conv_weight_format(const Task& task);

// A launch keeps a word for each of this many threads without allocating.
constexpr size_t kUsualThreads = 16;

inline float* floats(char* data) { return reinterpret_cast<float*>(data); }

}  // namespace singa::cpu::SINGA_ISA
