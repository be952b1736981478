#include "python/tools.h"

#include "aten/device_indices.h"
#include "aten/fallback/host_generator.h"
#include "graph/runtime/observers.h"
#include "graph/support/never_destroyed.h"
#include "python/device_names.h"

namespace py = pybind11;

namespace singa {
namespace {

py::object& flush_observer = never_destroyed<py::object>();

void observe_flushes(py::object observer) {
  flush_observer = std::move(observer);
  observers::after_flush = [](const char* reason) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire held;
    flush_observer(reason);
  };
}

void stand_in_for_cuda() {
  aten::accepts_any_index = aten::cpu_device_count > 0;
  aten::accept_host_generators();
  read_cuda_as_singa();
}

}  // namespace

void bind_tools(py::module_& module) {
  module.def("observe_flushes", observe_flushes);
  module.def("stand_in_for_cuda", stand_in_for_cuda);
}

}  // namespace singa
