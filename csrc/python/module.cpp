// torch_singa._C, whose types are in _C.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/collectives.h"
#include "aten/device.h"
#include "aten/device_indices.h"
#include "aten/generator.h"
#include "aten/shared_memory.h"
#include "aten/storage.h"
#include "aten/transfer.h"
#include "cpu/engine.h"
#include "graph/runtime/buffer.h"
#include "python/compiled.h"
#include "python/gpu.h"
#include "python/tools.h"

namespace py = pybind11;

namespace singa {
namespace {

void without_gil(const std::function<void()>& blocking) {
  if (!Py_IsInitialized() || !PyGILState_Check()) return blocking();
  const py::gil_scoped_release released;
  blocking();
}

bool clear_error() {
  const py::gil_scoped_acquire held;
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
  PyErr_Clear();
  return true;
}

void handle_signals() {
  if (gettid() != getpid() || !Py_IsInitialized()) return;  // only the main thread runs handlers
  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() < 0) throw py::error_already_set();
}

void register_device(Engine& engine) { aten::register_device(engine, {without_gil, clear_error, handle_signals}); }

// For a node to hold, since a flush drops its nodes without the GIL.
std::shared_ptr<py::object> shared(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

// `start` takes the host tensors, and returns a torch future.
void exchange(const std::vector<at::Tensor>& tensors, size_t written, py::object start) {
  const aten::Exchange call = [start = shared(std::move(start))](const std::vector<at::Tensor>& hosts) {
    const py::gil_scoped_acquire gil;
    return [future = shared((*start)(*py::cast(hosts)))] {
      const py::gil_scoped_acquire gil;
      future->attr("wait")();
    };
  };
  const py::gil_scoped_release released;
  aten::exchange("singa::exchange", tensors, written, call);
}

py::dict stats() {
  const Stats now = buffer::stats();
  using namespace py::literals;
  return py::dict("ops_recorded"_a = now.ops_recorded, "kernels_launched"_a = now.kernels_launched,
                  "plan_hits"_a = now.plan_hits, "plan_misses"_a = now.plan_misses, "flushes"_a = now.flushes,
                  "fallbacks"_a = now.fallbacks);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(
      [](std::exception_ptr error) { torch::translate_exception_to_python(error); });
  bind_compiled(module);
  bind_tools(module);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::CpuEngine& each : cpu::engines()) names.emplace_back(each.name);
    return names;
  });
  module.def("register_device", [](size_t instruction_set, int count) {
    aten::cpu_device_count = count;
    register_device(cpu::engines().at(instruction_set));
  });
#ifdef SINGA_CUDA
  bind_gpu(module, without_gil, register_device);
#endif
  module.def("current_device", [] { return int{aten::the_device.index()}; });
  module.def("set_device", aten::check_device_index);
  module.def("device_count", aten::device_count);
  module.def("accepts_any_index", [] { return aten::accepts_any_index; });
  module.def("measure_machine", [](size_t instruction_set, int threads, int64_t stream_floats) {
    const cpu::MachineRates rates = cpu::engines().at(instruction_set).measure(threads, stream_floats);
    return std::tuple(rates.flops, rates.read_bytes, rates.triad_bytes);
  });
  module.def("pass_names", [] { return std::vector<std::string>(std::begin(kPassNames), std::end(kPassNames)); });
  module.def("primitive_names", [] {
    std::vector<std::string> names;
    for (const OpInfo& row : kOps) {
      if (!(row.traits & kHostCall)) names.emplace_back(row.name);
    }
    return names;
  });
  module.def("configure", [](uint8_t schedule, bool strict, uint32_t disabled, bool any_size, bool guard_bytes,
                             bool verify, bool short_windows, bool least_memory) {
    buffer::configure({static_cast<Schedule>(schedule), strict, disabled, any_size, guard_bytes, verify, short_windows,
                       least_memory});
  });
  module.def("stats", stats);
  module.def("windows_cut", [] { return buffer::stats().windows; });
  module.def("reset_stats", buffer::reset_stats);
  module.def("before_fork", buffer::before_fork);
  module.def("after_fork", buffer::after_fork);
  module.def("stop_background", buffer::stop_background);
  module.def("begin_step", buffer::begin_step);
  module.def("end_of_step", buffer::end_of_step, py::call_guard<py::gil_scoped_release>());
  module.def(
      "flush", [](const std::string& reason) { buffer::synchronize(reason.c_str()); },
      py::call_guard<py::gil_scoped_release>());
  module.def("end_window", buffer::end_window);
  module.def("read_from_window", aten::read_from_window, py::call_guard<py::gil_scoped_release>());
  module.def("share_memory", aten::share_memory, py::call_guard<py::gil_scoped_release>());
  module.def("exchange", exchange);
  module.def("recorded_collectives_started", aten::recorded_collectives_started);
  module.def("default_generator",
             [] { return py::reinterpret_steal<py::object>(THPGenerator_Wrap(aten::default_generator())); });
  module.def("failure_count", buffer::failure_count);
  module.def("has_failed", [](uintptr_t address) {
    const BlockRef block = aten::locate(reinterpret_cast<void*>(address)).block;
    return block && buffer::has_failed(*block);
  });
  module.def("memory_capacity", [] { return engine().capacity(); });
  module.def("memory_limit", memory_limit);
  module.def("set_memory_budget", set_memory_budget);
  module.def("set_memory_limit", set_memory_limit);
}

}  // namespace singa
