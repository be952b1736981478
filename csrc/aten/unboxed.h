// Lets the dispatcher call a recorder with C++ arguments. A boxed call allocates a stack, and copies each tensor to it.
#pragma once

#include "aten/native.h"

namespace singa::aten {

// Empty unless the op has one of the common signatures that unboxed.cpp lists. `native` must outlive the kernel.
std::optional<torch::CppFunction> unboxed_kernel(const c10::OperatorName& name, const NativeOp& native);

}  // namespace singa::aten
