#pragma once

#include <pybind11/pybind11.h>

namespace singa {

// Adds what torch_singa.compiler calls.
void bind_compiled(pybind11::module_& module);

}  // namespace singa
