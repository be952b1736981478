// Runs a product, a convolution or an attention on PyTorch's own kernel, which on a GPU is cuBLAS's or cuDNN's. The GPU
// engine does so where its tuner has found that faster than ours. Each call is counted as a fallback.
#pragma once

#include "graph/runtime/engine.h"

namespace singa::aten {

// Leaves out the task's epilogue. The first result goes to `result`, as the first output would lie if it had `dtype`.
// Throws Error.
void call_vendor(const Task& task, std::span<char* const> operands, std::span<const Scalar> scalars, char* result,
                 DType dtype);

}  // namespace singa::aten
