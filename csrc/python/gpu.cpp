#include "python/gpu.h"

#ifdef SINGA_CUDA

#include <pybind11/stl.h>

#include <future>

#include "cuda/context.h"
#include "cuda/engine.h"
#include "cuda/triton.h"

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
py::dict describe(const Task& task, const InputAliases& aliases) {
  py::list program;
  for (const Instruction& instruction : task.operation.program) program.append(describe(instruction));
  py::dict attributes;
  for (const Attributes::Field& field : task.operation.attributes.fields())
    attributes[field.name.c_str()] = field.value;
  return py::dict("op"_a = info(task.op()).name, "inputs"_a = describe(task.inputs),
                  "outputs"_a = describe(task.outputs), "program"_a = program,
                  "attribute_type"_a = task.operation.attributes.type_name(), "attributes"_a = attributes,
                  "epilogue_inputs"_a = task.epilogue_inputs, "aliases"_a = tuple_of(aliases),
                  "keeps_result"_a = task.keeps_result);
}

// On a thread of its own, where no signal's handler and none of the caller's Python modes get in the way.
Lowered lower_with(const py::object& lower, const Task& task, const InputAliases& aliases,
                   const std::vector<int64_t>& misaligned) {
  std::future<Lowered> lowered = std::async(std::launch::async, [&] {
    const py::gil_scoped_acquire gil;
    try {
      return lower(describe(task, aliases), misaligned).cast<Lowered>();
    } catch (const py::error_already_set& error) {
      throw Error(Error::Kind::Runtime, std::string("its GPU kernel could not be made: ") + error.what());
    }
  });
  cuda::without_gil([&] { lowered.wait(); });
  return lowered.get();
}

py::tuple describe(const cuda::Gpu& gpu) {
  return py::make_tuple(gpu.name, gpu.capability, gpu.multiprocessors, gpu.shared_bytes, gpu.bytes);
}

}  // namespace

void bind_gpu(py::module_& module, void (*without_gil)(const std::function<void()>&),
              void (*register_device)(Engine&)) {
  cuda::without_gil = without_gil;
  py::class_<cuda::Function>(module, "GpuFunction").def(py::init(&cuda::load_function));
  py::class_<Lowered>(module, "Lowered")
      .def(py::init([](std::vector<int64_t> scratch_bytes) { return Lowered{{}, {}, std::move(scratch_bytes)}; }))
      .def("add_launch",
           [](Lowered& self, cuda::Function function, cuda::Grid grid, int threads, const std::string& parameters) {
             const auto bytes = std::as_bytes(std::span(parameters));
             self.launches.push_back({function, grid, threads, {bytes.begin(), bytes.end()}});
           })
      .def("add_gap",
           [](Lowered& self, int kind, int position, int index, int64_t displacement) {
             const int launch = self.launches.size() - 1;
             self.gaps.push_back({static_cast<Lowered::Gap::Kind>(kind), launch, position, index, displacement});
           })
      .def("seconds", cuda::seconds_of);
  module.def("find_gpus", [](const std::string& library) {
    py::list found;
    for (const cuda::Gpu& gpu : cuda::find_gpus(library)) found.append(describe(gpu));
    return found;
  });
  module.def("chosen_gpu", [] { return describe(cuda::chosen_gpu()); });
  module.def("open_gpus", [=](std::string image, py::object lower, bool shared_with_torch, int64_t generate_from) {
    cuda::set_own_kernels(std::move(image));
    cuda::lower = std::bind_front(lower_with, lower);
    register_device(cuda::open_engine(shared_with_torch, generate_from));
  });
  module.def("launches_started", cuda::launches_started);
  module.def("graphs_replayed", cuda::graphs_replayed);
}

}  // namespace singa

#endif  // SINGA_CUDA
