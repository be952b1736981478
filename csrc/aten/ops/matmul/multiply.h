#pragma once

#include "aten/native.h"

namespace singa::aten {

// Records a product that the engine supports. It has the factors' compute type, or int32 for int8. `b` may be a vector.
Tensor multiply(const char* name, const Tensor& a, const Tensor& b, const Tensor& bias = {});

}  // namespace singa::aten
