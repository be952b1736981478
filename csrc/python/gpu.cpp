#include "python/gpu.h"

#ifdef SINGA_CUDA

#include <ATen/Context.h>
#include <pybind11/stl.h>

#include <future>

#include "aten/vendor.h"
#include "cuda/context.h"
#include "cuda/engine.h"
#include "cuda/stream.h"
#include "cuda/task_log.h"
#include "cuda/triton.h"
#include "graph/runtime/batch_queue.h"
#include "graph/runtime/buffer.h"

namespace py = pybind11;

namespace singa {
namespace {

using cuda::Lowered;

using namespace py::literals;

py::tuple tuple_of(const auto& values) { return py::cast(std::vector(values.begin(), values.end())); }

py::list describe(const std::vector<Use>& uses) {
  py::list views;
  for (const auto& [value, view] : uses) {
    views.append(py::dict("dtype"_a = dtype_name(view.dtype), "sizes"_a = tuple_of(view.sizes),
                          "strides"_a = tuple_of(view.strides), "indirect"_a = view.indirect));
  }
  return views;
}

py::dict describe(const Instruction& instruction) {
  using Kind = Instruction::Kind;
#define SINGA_TEXT(name, domain, text) #text,
  constexpr const char* kFormulaTexts[] = {SINGA_ALL_FORMULAS(SINGA_TEXT)};
#undef SINGA_TEXT
  constexpr const char* kKinds[] = {"load", "gather", "scalar", "cast", "apply", "store"};
  const char* function = instruction.kind == Kind::Apply ? kFormulaTexts[instruction.function]
                                                         : reduce_op_name(ReduceOp{instruction.function});
  return py::dict("kind"_a = kKinds[static_cast<int>(instruction.kind)], "dtype"_a = dtype_name(instruction.dtype),
                  "index"_a = instruction.index, "function"_a = function,
                  "arguments"_a = tuple_of(std::span(instruction.arguments).first(instruction.arity)));
}

// With the names of the fields of torch_singa_triton.ir.task.
py::dict describe(const Task& task, const InputAliases& aliases, const std::vector<int64_t>& misaligned) {
  py::list program;
  for (const Instruction& instruction : task.operation.program) program.append(describe(instruction));
  py::dict attributes;
  for (const Attributes::Field& field : task.operation.attributes.fields())
    attributes[field.name.c_str()] = field.value;
  return py::dict("op"_a = info(task.op()).name, "inputs"_a = describe(task.inputs),
                  "outputs"_a = describe(task.outputs), "program"_a = program,
                  "attribute_type"_a = task.operation.attributes.type_name(), "attributes"_a = attributes,
                  "epilogue_inputs"_a = task.epilogue_inputs, "aliases"_a = tuple_of(aliases),
                  "keeps_result"_a = task.keeps_result, "sizes_vary"_a = task.sizes_vary, "misaligned"_a = misaligned);
}

// On a thread of its own, where no signal's handler and none of the caller's Python modes get in the way.
std::vector<std::optional<Lowered>> lower_with(const py::object& lower, const std::vector<cuda::Request>& requests) {
  auto lowered = std::async(std::launch::async, [&] {
    const py::gil_scoped_acquire gil;
    try {
      return lower(py::cast(requests, py::return_value_policy::copy)).cast<std::vector<std::optional<Lowered>>>();
    } catch (const py::error_already_set& error) {
      throw Error(Error::Kind::Runtime, std::string("its GPU kernel could not be made: ") + error.what());
    }
  });
  cuda::without_gil([&] { lowered.wait(); });
  return lowered.get();
}

// Starts a new log if `goes_on`. An entry has a task, the launches before it, and the bytes of its scratch memory.
py::list take_task_log(bool goes_on) {
  const ExecutingLock lock;
  py::list entries;
  const cuda::TaskLog taken = std::exchange(cuda::task_log, goes_on ? cuda::TaskLog(std::in_place) : std::nullopt);
  for (const auto& [task, launch, scratch_bytes] : taken.value_or(std::vector<cuda::LoggedTask>()))
    entries.append(py::make_tuple(describe(*task, {}, {}), launch, scratch_bytes));
  return entries;
}

std::vector<char*> pointers_to(const std::vector<uintptr_t>& addresses) {
  std::vector<char*> pointers;
  for (uintptr_t address : addresses) pointers.push_back(reinterpret_cast<char*>(address));
  return pointers;
}

std::vector<Scalar> scalars_of(const std::vector<int64_t>& words) {
  std::vector<Scalar> scalars;
  for (int64_t bits : words) scalars.push_back(__builtin_bit_cast(Scalar, bits));
  return scalars;
}

py::tuple describe(const cuda::Gpu& gpu) {
  return py::make_tuple(gpu.name, gpu.capability, gpu.multiprocessors, gpu.shared_bytes, gpu.bytes);
}

}  // namespace

void bind_gpu(py::module_& module, void (*without_gil)(const std::function<void()>&),
              void (*register_device)(Engine&)) {
  cuda::without_gil = without_gil;
  py::class_<cuda::Function>(module, "GpuFunction").def(py::init(&cuda::load_function));
  py::class_<cuda::Request>(module, "Request")
      .def_property_readonly("is_deterministic", [](const cuda::Request& self) { return self.policy.is_deterministic; })
      .def_property_readonly("allows_vendor", [](const cuda::Request& self) { return self.policy.allows_vendor; })
      .def("describe", [](const cuda::Request& self) { return describe(self.task, self.aliases, self.misaligned); });
  // The last two take addresses, and the bits of scalars. Only the lowering, which a flush waits for, calls them.
  py::class_<Lowered>(module, "Lowered")
      .def(py::init())
      .def_readwrite("scratch_bytes", &Lowered::scratch_bytes)
      .def_property_readonly("has_vendor_call", [](const Lowered& self) { return self.vendor.has_value(); })
      .def("call_vendor",
           [](Lowered& self, const cuda::Request& request, int operand, const std::string& dtype) {
             const DType factors = request.task.inputs[0].view.dtype;
             self.vendor = {request.task, operand, dtype == dtype_name(factors) ? factors : DType::F32};
           })
      .def("add_launch",
           [](Lowered& self, cuda::Function function, cuda::Grid grid, int threads, const std::string& parameters,
              const std::vector<std::tuple<int, int, int, int64_t>>& gaps, int members_in_row) {
             const auto bytes = std::as_bytes(std::span(parameters));
             Lowered::Part part{{function, grid, threads, {bytes.begin(), bytes.end()}}, {}, members_in_row};
             for (const auto& [kind, position, index, displacement] : gaps)
               part.gaps.push_back({static_cast<Lowered::Gap::Kind>(kind), position, index, displacement});
             self.parts.push_back(std::move(part));
           })
      .def("run",
           [](const Lowered& self, const std::vector<uintptr_t>& operands, const std::vector<int64_t>& scalars) {
             self.run(pointers_to(operands), scalars_of(scalars));
             cuda::wait();
           })
      .def("seconds",
           [](const Lowered& self, const std::vector<uintptr_t>& operands, const std::vector<int64_t>& scalars) {
             return cuda::seconds_of(self, pointers_to(operands), scalars_of(scalars));
           });
  module.def("find_gpus", [](const std::string& library) {
    py::list found;
    for (const cuda::Gpu& gpu : cuda::find_gpus(library)) found.append(describe(gpu));
    return found;
  });
  module.def("chosen_gpu", [] { return describe(cuda::chosen_gpu()); });
  module.def("open_gpus", [=](std::string image, py::object lower, bool shared_with_torch, int64_t generate_from) {
    cuda::set_own_kernels(std::move(image));
    cuda::lower = std::bind_front(lower_with, lower);
    cuda::current_policy = [] {
      return cuda::Policy{at::globalContext().deterministicAlgorithms(), !buffer::settings().strict};
    };
    cuda::call_vendor = aten::call_vendor;
    register_device(cuda::open_engine(shared_with_torch, generate_from));
  });
  module.def("launches_started", cuda::launches_started);
  module.def("take_task_log", take_task_log);
  module.def("graphs_replayed", cuda::graphs_replayed);
}

}  // namespace singa

#endif  // SINGA_CUDA
