#include "aten/fallback/fallback.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include <unordered_set>

#include "aten/errors.h"
#include "aten/fallback/decomposition.h"
#include "aten/fallback/host_generator.h"
#include "aten/fallback/prediction.h"
#include "aten/fallback/widening.h"
#include "aten/stage.h"
#include "aten/transfer.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/tape.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

// The device-independent kernels of these overloads read data through the raw pointer, or accept only the devices
// that they know. The fallback gives them host memory.
constexpr std::array kHostOnly{"aten::choose_qparams_optimized",
                               "aten::_saturate_weight_to_fp16",
                               "aten::_sobol_engine_initialize_state_",
                               "aten::_sobol_engine_scramble_",
                               "aten::_sobol_engine_ff_",
                               "aten::_sobol_engine_draw",
                               "aten::mode.values"};

// PyTorch's CUDA kernels check indices and probabilities with assertions, which end the whole context. So a call that
// has integer tensors or draws random numbers runs on the CPU, as does an op that asserts something of its values.
c10::Device device_for(const CapturedCall& call) {
  if (!engine().shares_cuda_memory() || !call.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA))
    return c10::kCPU;
  if (std::ranges::find(kHostOnly, c10::toString(call.op.operator_name())) != kHostOnly.end()) return c10::kCPU;
  const std::string& name = call.op.schema().name();
  const auto is_integer = [](const CapturedCall::Argument& a) { return c10::isIntegralType(a.layout.dtype, false); };
  const bool may_assert = call.seed || std::ranges::any_of(call.arguments, is_integer) ||
                          name.find("assert") != std::string::npos || name.starts_with("aten::binary_cross_entropy");
  return may_assert && call.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) ? c10::kCPU : nearest_device();
}

// Tries the CPU if the GPU fails, because CUDA's kernels lack some dtypes, and a few give results of other shapes.
auto on_best_device(const CapturedCall& call, const auto& run) {
  if (const c10::Device device = device_for(call); !device.is_cpu()) {
    try {
      return run(Stage(device));
    } catch (const c10::Error& error) {
      const bool may_have_written = std::ranges::any_of(call.arguments, &CapturedCall::Argument::written) &&
                                    !dynamic_cast<const c10::NotImplementedError*>(&error);
      if (may_have_written || !call.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) throw;
    }
  }
  return run(Stage(c10::kCPU));
}

Stage::Use use_of(const CapturedCall::Argument& argument) {
  return argument.written ? Stage::Use::Update : Stage::Use::Read;
}

// Copies a kernel's result to where it belongs, unless it is there already.
void deliver(const Tensor& result, const Tensor& expected) {
  TORCH_CHECK(result.sizes() == expected.sizes(), "the kernel gave a tensor of sizes ", result.sizes(), " where ",
              expected.sizes(), " was predicted");
  const PlainDispatch plain;
  if (result.numel() > 0 &&
      (result.const_data_ptr() != expected.const_data_ptr() || Layout(result) != Layout(expected))) {
    expected.copy_(result);
  }
}

class LazyCall final : public HostCall {
 public:
  LazyCall(CapturedCall call, std::shared_ptr<const Prediction> prediction)
      : call_(std::move(call)), prediction_(std::move(prediction)) {}

  // Fills in the node's operands. `tensors` are the arguments, then the new results.
  void describe(Node& node, const std::vector<Tensor>& tensors, const std::vector<BlockRef>& blocks) {
    for (const auto& [layout, block, read, written] : call_.arguments) {
      if (layout.numel() == 0) continue;
      if (read) node.inputs.push_back({blocks[block], view_of(layout)});
      if (written) node.outputs.push_back({blocks[block], view_of(layout)});
    }
    for (size_t i = call_.arguments.size(); i < tensors.size(); ++i) {
      if (tensors[i].numel() > 0) node.outputs.push_back(write_operand(tensors[i]));
    }
  }

  void run(std::span<Memory* const> inputs, std::span<Memory* const> outputs) override try {
    on_best_device(call_, [&](Stage&& stage) { run_on(stage, inputs, outputs); });
  } catch (const c10::Error&) {
    rethrow_as_error();
  }

 private:
  void run_on(Stage& stage, std::span<Memory* const> inputs, std::span<Memory* const> outputs) const {
    std::vector<c10::Storage> storages(call_.block_bytes.size(), stage.storage(nullptr, 0));
    std::vector<char*> addresses(storages.size());
    auto input = inputs.begin(), output = outputs.begin();
    for (const CapturedCall::Argument& argument : call_.arguments) {
      const auto& [layout, block, read, written] = argument;
      if (layout.numel() == 0) continue;
      Memory* memory = read ? *input++ : nullptr;
      if (written) memory = *output++;
      if (!*memory) *memory = Memory::allocate(call_.block_bytes[block]);
      char* const shown = stage.show(memory->data(), call_.block_bytes[block], layout, use_of(argument));
      if (!std::exchange(addresses[block], shown)) storages[block] = stage.storage(shown, call_.block_bytes[block]);
    }

    const CapturedCall::Run run = call_.run(storages, stage.device());
    for (size_t i = 0; i < call_.arguments.size(); ++i) {
      const auto& [layout, block, read, written] = call_.arguments[i];
      if (!written || layout.numel() == 0) continue;
      deliver(run.arguments[i], tensor_on(stage.storage(addresses[block], call_.block_bytes[block]), layout));
    }
    const std::vector<int>& numbers = prediction_->results.numbers();
    auto number = numbers.begin();
    for (const c10::IValue& value : run.results) {
      for_each_tensor(value, [&](const Tensor& result) {
        TORCH_CHECK(number != numbers.end(), "the kernel gave more results than were predicted");
        const Layout& layout = prediction_->layouts[*number];
        if (*number++ >= std::ssize(call_.arguments) && layout.numel() > 0) keep(stage, result, layout, **output++);
      });
    }
    TORCH_CHECK(number == numbers.end(), "the kernel gave fewer results than were predicted");
    stage.leave()();
  }

  static void keep(Stage& stage, const Tensor& result, Layout layout, Memory& memory) {
    layout.offset = 0;
    const int64_t bytes =
        at::detail::computeStorageNbytes(layout.sizes, layout.strides, c10::elementSize(layout.dtype));
    if (!memory && Layout(result) == layout) memory = take_memory(result);
    if (!memory) memory = Memory::allocate(bytes);
    deliver(result, stage.tensor(memory.data(), bytes, layout, Stage::Use::Overwrite));
  }

  CapturedCall call_;
  std::shared_ptr<const Prediction> prediction_;
};

// Gives an out= argument the sizes and strides that the CPU kernel gave its stand-in.
bool conform(const Tensor& tensor, const Layout& before, const Layout& after) {
  if (before.sizes == after.sizes && before.strides == after.strides) return false;
  resize_tensor(tensor, after.sizes, after.strides);
  return true;
}

Stack run_now_on(Stage& stage, const CapturedCall& call, const std::vector<Tensor>& tensors,
                 const std::vector<char*>& memories, Predictor& predictor) {
  std::vector<char*> addresses(memories.size());
  for (const CapturedCall::Argument& a : call.arguments) {
    if (a.block >= 0)
      addresses[a.block] = stage.show(memories[a.block], call.block_bytes[a.block], a.layout, use_of(a));
  }
  std::vector<c10::Storage> storages;
  for (size_t b = 0; b < addresses.size(); ++b) storages.push_back(stage.storage(addresses[b], call.block_bytes[b]));
  CapturedCall::Run run = call.run(storages, stage.device());
  predictor.learn(run);
  const std::function<void()> put_back = stage.leave();
  put_back();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [layout, block, read, written] = call.arguments[i];
    const Tensor& host = run.arguments[i];
    if (!written) continue;
    const bool moved = block < 0 || host.storage().data() != addresses[block];
    if (conform(tensors[i], layout, Layout(host)) || moved) upload(tensors[i], host);
  }
  for (c10::IValue& result : run.results) {
    result = map_tensors(result, [&](const Tensor& host) {
      const auto same =
          std::ranges::find_if(run.arguments, [&](const Tensor& argument) { return argument.is_same(host); });
      return same != run.arguments.end() ? tensors[same - run.arguments.begin()] : to_device(host);
    });
  }
  return std::move(run.results);
}

Stack run_now(const CapturedCall& call, const std::vector<Tensor>& tensors, const std::vector<BlockRef>& blocks,
              Predictor& predictor) try {
  Capture::note_host_effect();
  // A write must wait for every pending reader. A read needs only its own blocks.
  if (std::ranges::any_of(call.arguments, &CapturedCall::Argument::written)) buffer::flush("fallback");
  std::vector<char*> memories;
  for (const BlockRef& block : blocks) memories.push_back(buffer::read(*block, "fallback"));
  return on_best_device(call, [&](Stage&& stage) { return run_now_on(stage, call, tensors, memories, predictor); });
} catch (const Error& error) {
  raise(error);
}

Stack record_or_run(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  std::vector<Tensor> tensors;
  std::vector<BlockRef> blocks;
  CapturedCall call(op, values, tensors, blocks);
  const char* name = admit_fallback(op);
  Predictor predictor(call);
  std::shared_ptr<const Prediction> prediction = predictor.predict();
  if (!prediction) return run_now(call, tensors, blocks, predictor);

  bool resized = false;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const CapturedCall::Argument& argument = call.arguments[i];
    if (!argument.written) continue;
    if (at::has_internal_overlap(tensors[i]) == at::MemOverlap::Yes) return run_now(call, tensors, blocks, predictor);
    if (argument.layout.sizes == prediction->layouts[i].sizes) continue;
    if (argument.read) return run_now(call, tensors, blocks, predictor);
    at::native::resize_output_check(tensors[i], prediction->layouts[i].sizes);
    resized |= conform(tensors[i], argument.layout, prediction->layouts[i]);
  }
  if (resized) call.relocate(tensors, blocks);
  for (size_t i = tensors.size(); i < prediction->layouts.size(); ++i)
    tensors.push_back(empty_as(prediction->layouts[i]));

  Stack results = prediction->results.fill(tensors);
  auto lazy = std::make_unique<LazyCall>(std::move(call), std::move(prediction));
  Node node;
  node.name = name;
  node.operation.op = Op::Fallback;
  lazy->describe(node, tensors, blocks);
  node.call = std::move(lazy);
  buffer::record(std::move(node));
  return results;
}

}  // namespace

bool is_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

const char* admit_fallback(const c10::OperatorHandle& op) {
  using Names = std::unordered_set<std::string>;
  static Names& names = never_destroyed<Names>();
  const std::string& name = op.schema().name();
  TORCH_CHECK(!buffer::settings().strict, name, ": singa has no kernel of its own for this call of ",
              op.operator_name(),
              ", and strict mode refuses the fallback to PyTorch's. Leave strict mode to allow it.");
  std::unique_lock lock(fork_safe_mutex<Names>());
  const char* kept = names.insert(name).first->c_str();
  lock.unlock();
  buffer::count_fallback(kept);
  return kept;
}

void fall_back(const c10::OperatorHandle& op, Stack* stack) {
  // The CPU's view kernels touch no data, and keep the tensor's own storage and keys.
  if (is_view(op.schema()) && op.schema().name().starts_with("aten::"))
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (decompose(op, *stack)) return;
  const size_t count = op.schema().arguments().size();
  if (std::ranges::any_of(torch::jit::last(*stack, count), is_accepted_host_generator)) return draw_on_host(op, stack);
  Stack results = run_or_widen(op, torch::jit::last(*stack, count), record_or_run);
  torch::jit::drop(*stack, count);
  std::ranges::move(results, std::back_inserter(*stack));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name : kHostOnly) library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace singa::aten
