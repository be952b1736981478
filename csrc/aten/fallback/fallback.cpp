#include "aten/fallback/fallback.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include <unordered_set>

#include "aten/errors.h"
#include "aten/fallback/prediction.h"
#include "aten/transfer.h"
#include "graph/buffer.h"
#include "graph/fork.h"
#include "graph/tape.h"

namespace singa::aten {
namespace {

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
  LazyCall(FrozenCall call, std::shared_ptr<const Prediction> prediction)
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
    std::vector<c10::Storage> storages(call_.block_bytes.size(), host_storage(nullptr, 0));
    std::vector<char*> addresses(storages.size());
    auto input = inputs.begin(), output = outputs.begin();
    for (const auto& [layout, block, read, written] : call_.arguments) {
      if (layout.numel() == 0) continue;
      Memory* memory = read ? *input++ : nullptr;
      if (written) memory = *output++;
      if (!*memory) *memory = Memory::allocate(call_.block_bytes[block]);
      if (!std::exchange(addresses[block], memory->data()))
        storages[block] = host_storage(memory->data(), call_.block_bytes[block]);
    }

    const FrozenCall::Run run = call_.run(storages, c10::kCPU);
    for (size_t i = 0; i < call_.arguments.size(); ++i) {
      const auto& [layout, block, read, written] = call_.arguments[i];
      if (!written || layout.numel() == 0) continue;
      deliver(run.arguments[i], tensor_on(host_storage(addresses[block], call_.block_bytes[block]), layout));
    }
    const std::vector<int>& numbers = prediction_->results.numbers();
    auto number = numbers.begin();
    for (const c10::IValue& value : run.results) {
      for_each_tensor(value, [&](const Tensor& result) {
        TORCH_CHECK(number != numbers.end(), "the kernel gave more results than were predicted");
        const Layout& layout = prediction_->layouts[*number];
        if (*number++ >= std::ssize(call_.arguments) && layout.numel() > 0) keep(result, layout, **output++);
      });
    }
    TORCH_CHECK(number == numbers.end(), "the kernel gave fewer results than were predicted");
  } catch (const c10::Error&) {
    rethrow_as_error();
  }

 private:
  static void keep(const Tensor& result, Layout layout, Memory& memory) {
    layout.offset = 0;
    const int64_t bytes =
        at::detail::computeStorageNbytes(layout.sizes, layout.strides, c10::elementSize(layout.dtype));
    if (!memory && Layout(result) == layout) memory = take_memory(result);
    if (!memory) memory = Memory::allocate(bytes);
    deliver(result, tensor_on(host_storage(memory.data(), bytes), layout));
  }

  FrozenCall call_;
  std::shared_ptr<const Prediction> prediction_;
};

// Gives an out= argument the sizes and strides that the CPU kernel gave its stand-in.
bool conform(const Tensor& tensor, const Layout& before, const Layout& after) {
  if (before.sizes == after.sizes && before.strides == after.strides) return false;
  resize(tensor, after.sizes, after.strides);
  return true;
}

Stack run_now(const FrozenCall& call, const std::vector<Tensor>& tensors, const std::vector<BlockRef>& blocks) {
  Capture::note_host_effect();
  // A write must wait for every pending reader. A read needs only its own blocks.
  if (std::ranges::any_of(call.arguments, &FrozenCall::Argument::written)) buffer::flush("fallback");
  std::vector<c10::Storage> storages;
  std::vector<const void*> addresses;
  for (const BlockRef& block : blocks) {
    storages.push_back(host_storage(buffer::read(*block, "fallback"), block->bytes));
    addresses.push_back(storages.back().data());
  }
  FrozenCall::Run run = call.run(storages, c10::kCPU);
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

Stack record_or_run(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  std::vector<Tensor> tensors;
  std::vector<BlockRef> blocks;
  FrozenCall call(op, values, tensors, blocks);
  const char* name = admit_fallback(op);
  std::shared_ptr<const Prediction> prediction = predict(call);
  if (!prediction) return run_now(call, tensors, blocks);

  bool resized = false;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const FrozenCall::Argument& argument = call.arguments[i];
    if (!argument.written) continue;
    if (at::has_internal_overlap(tensors[i]) == at::MemOverlap::Yes) return run_now(call, tensors, blocks);
    if (argument.layout.sizes == prediction->layouts[i].sizes) continue;
    if (argument.read) return run_now(call, tensors, blocks);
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
  static Names& names = *new Names;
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
  const size_t count = op.schema().arguments().size();
  Stack results = record_or_run(op, torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  std::ranges::move(results, std::back_inserter(*stack));
}

// The device-independent kernels of these read data through the raw pointer, or have a closed list of devices. The
// fallback gives them host memory.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name : {"choose_qparams_optimized", "_saturate_weight_to_fp16", "_sobol_engine_initialize_state_",
                           "_sobol_engine_scramble_", "_sobol_engine_ff_", "_sobol_engine_draw", "mode.values"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace singa::aten
