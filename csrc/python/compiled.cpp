#include "python/compiled.h"

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/compiled/host_tensors.h"
#include "aten/generator.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/tape.h"

namespace py = pybind11;

namespace singa {
namespace {

using aten::Values;

auto outside_python(const auto& work) {
  const py::gil_scoped_release released;
  return work();
}

Values values_of(const py::list& objects) {
  Values values;
  values.reserve(objects.size());
  // Each reference count is an atomic operation, which would wait for its cache miss alone.
  for (const py::handle object : objects) {
    if (!THPVariable_Check(object.ptr())) continue;
    const char* const tensor = reinterpret_cast<char*>(THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl());
    for (size_t i = 0; i < sizeof(c10::TensorImpl); i += kCacheLine) __builtin_prefetch(tensor + i);
  }
  for (const py::handle object : objects) {
    PyObject* const raw = object.ptr();
    int overflow = 0;
    const int64_t integer = PyLong_CheckExact(raw) ? PyLong_AsLongLongAndOverflow(raw, &overflow) : 0;
    values.push_back(THPVariable_Check(raw)                ? c10::IValue(THPVariable_Unpack(raw))
                     : PyBool_Check(raw)                   ? c10::IValue(raw == Py_True)
                     : PyLong_CheckExact(raw) && !overflow ? c10::IValue(integer)
                     : PyFloat_CheckExact(raw)             ? c10::IValue(PyFloat_AS_DOUBLE(raw))
                     : object.is_none()                    ? c10::IValue()
                                                           : c10::IValue("other"));
  }
  return values;
}

py::object object_of(const c10::IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  return py::none();
}

// Puts the tensors among the values in the objects' place.
void merge(py::list& objects, const Values& values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].isTensor()) objects[i] = values[i].toTensor();
  }
}

py::object replay(aten::Replays& replays, const py::list& inputs) {
  const Values values = values_of(inputs);
  const std::optional<Values> results = outside_python([&] { return replays.replay(values); });
  if (!results) return py::none();
  py::list objects(results->size());
  for (size_t i = 0; i < results->size(); ++i) objects[i] = object_of((*results)[i]);
  return objects;
}

py::list capture(aten::Replays& replays, const py::list& inputs, const py::function& run) {
  py::list results;
  replays.capture(values_of(inputs), [&] { return values_of(results = run(*inputs)); });
  return results;
}

void to_host(aten::HostTensors& tensors, py::list results, size_t count) {
  Values values = values_of(results);
  values = outside_python([&] { return tensors.to_host(std::move(values), count); });
  merge(results, values);
}

}  // namespace

void bind_compiled(py::module_& module) {
  py::class_<aten::Replays>(module, "Replays")
      .def(py::init<bool, bool>())
      .def("replay", replay)
      .def("capture", capture);
  py::class_<aten::HostTensors>(module, "HostTensors")
      .def(py::init())
      .def("to_device",
           [](aten::HostTensors& tensors, py::list inputs) { merge(inputs, tensors.to_device(values_of(inputs))); })
      .def("to_host", to_host)
      .def("cancel", &aten::HostTensors::cancel, py::call_guard<py::gil_scoped_release>());
  module.def("stamp_of", [](const std::vector<at::Tensor>& tensors) {
    const std::vector<int64_t> words = aten::stamp_of(tensors);
    return py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
  });
  module.def("host_effects", Capture::host_effects);
  module.def("expect_backward", buffer::expect_backward);
  module.def("draw_from", aten::draw_from);
}

}  // namespace singa
