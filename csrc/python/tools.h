#pragma once

#include <pybind11/pybind11.h>

namespace singa {

// What `run`, `explain` and the timer need.
void bind_tools(pybind11::module_& module);

}  // namespace singa
