#include "python/tools.h"

#include <pybind11/stl.h>

#include "aten/device_indices.h"
#include "aten/fallback/host_generator.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/observers.h"
#include "graph/support/never_destroyed.h"
#include "python/device_names.h"

namespace py = pybind11;

namespace singa {
namespace {

using namespace py::literals;

py::object& flush_observer = never_destroyed<py::object>();
py::object& call_sites = never_destroyed<py::object>();

std::string users_line() {
  const py::gil_scoped_acquire held;
  try {
    return call_sites.attr("line")().cast<std::string>();
  } catch (const py::error_already_set&) {
    return "";  // a flush that has taken its nodes must run them
  }
}

// `sites` gives a flush's `line()`, and the `number()` of an op's call site.
void start_trace(py::object sites, bool with_graphs) {
  buffer::start_trace(users_line, with_graphs);
  call_sites = std::move(sites);
  observers::call_site = [] {
    const py::gil_scoped_acquire held;
    return call_sites.attr("number")().cast<uint32_t>();
  };
}

py::list stop_trace() {
  observers::call_site = nullptr;
  py::list flushes;
  for (const FlushTrace& f : buffer::stop_trace()) {
    py::list kernels, largest;
    for (const KernelTrace& k : f.kernels) {
      py::list loops;
      for (const rehearsal::Loop& loop : k.loops) loops.append(py::make_tuple(loop.parts, loop.seconds));
      kernels.append(py::dict("name"_a = k.name, "ops"_a = k.ops, "call_site"_a = k.call_site,
                              "input_shapes"_a = k.input_shapes, "shapes"_a = k.shapes, "after"_a = k.after,
                              "bytes"_a = k.bytes, "flops"_a = k.flops, "moved_bytes"_a = k.moved_bytes,
                              "seconds"_a = k.seconds, "loops"_a = loops, "is_repeat"_a = k.is_repeat));
    }
    for (const ValueTrace& v : f.largest) {
      largest.append(py::dict("bytes"_a = v.bytes, "shape"_a = v.shape, "dtype"_a = v.dtype, "kernel"_a = v.kernel,
                              "is_older"_a = v.is_older));
    }
    flushes.append(py::dict("reason"_a = f.reason, "line"_a = f.line, "ops"_a = f.ops, "deferred"_a = f.deferred,
                            "plan_hit"_a = f.plan_hit, "planning_seconds"_a = f.planning_seconds,
                            "describing_seconds"_a = f.describing_seconds, "arena_bytes"_a = f.arena_bytes,
                            "untouched_bytes"_a = f.untouched_bytes, "unplanned_bytes"_a = f.unplanned_bytes,
                            "kernels"_a = kernels, "largest"_a = largest, "graphs"_a = f.graphs));
  }
  return flushes;
}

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
  module.def("start_trace", start_trace);
  module.def("stop_trace", stop_trace);
  module.def("rehearse", [](int threads) { rehearsal::threads = threads; });
  module.def("keep_results", [](bool keeps) { observers::result_keepers += keeps ? 1 : -1; });
  module.def("observe_flushes", observe_flushes);
  module.def("stand_in_for_cuda", stand_in_for_cuda);
}

}  // namespace singa
