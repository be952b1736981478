#pragma once

#include "aten/tensors.h"

namespace singa::aten {

// A tensor on the same memory, for other libraries: on the CPU with the CPU engine, and else a CUDA one. While its
// storage lives, each op that uses that memory runs at once, so either side may write at any time.
Tensor share_memory(const Tensor& tensor);

}  // namespace singa::aten
