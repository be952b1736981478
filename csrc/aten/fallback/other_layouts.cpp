// Sparse and nested tensors. Their parts are dense singa tensors, which PyTorch's CPU kernels can
// put together and take apart without reading them. The ops of ops/sparse/ work on those parts. Any other
// op runs at once, on host copies.
#include <ATen/MemoryOverlap.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/native/DispatchStub.h>

#include <unordered_set>

#include "aten/fallback/decomposition.h"
#include "aten/fallback/fallback.h"
#include "aten/fallback/widening.h"
#include "aten/tensors.h"

namespace at::native {
// PyTorch exports this for outside devices, but does not ship its header.
using flatten_indices_fn = Tensor (*)(const Tensor& indices, IntArrayRef size);
DECLARE_DISPATCH(flatten_indices_fn, flatten_indices_stub)
}  // namespace at::native

namespace singa::aten {
namespace {

using Key = c10::DispatchKey;
using torch::jit::Stack;

bool is_structural(const c10::FunctionSchema& schema) {
  static const std::unordered_set<std::string> kNames = {"empty",
                                                         "empty_like",
                                                         "clone",
                                                         "copy_",
                                                         "copy_sparse_to_sparse_",
                                                         "_to_copy",
                                                         "zero_",
                                                         "resize_",
                                                         "resize_as_sparse_",
                                                         "sparse_resize_",
                                                         "sparse_resize_and_clear_",
                                                         "_sparse_coo_tensor_with_dims",
                                                         "_sparse_coo_tensor_with_dims_and_tensors",
                                                         "sparse_dim",
                                                         "dense_dim",
                                                         "_dimI",
                                                         "_dimV",
                                                         "_nnz",
                                                         "is_coalesced",
                                                         "_coalesced_",
                                                         "is_same_size",
                                                         "_nested_tensor_size",
                                                         "_nested_tensor_strides",
                                                         "_nested_tensor_storage_offsets"};
  return is_view(schema) || kNames.contains(schema.name().substr(std::strlen("aten::")));
}

// The dense tensors that hold a tensor's data.
std::vector<Tensor> parts_of(const Tensor& tensor) {
  if (tensor.is_nested()) return {at::native::get_nested_tensor_impl(tensor)->get_unsafe_storage_as_tensor()};
  switch (tensor.layout()) {
    case at::kSparse:
      return {tensor._indices(), tensor._values()};
    case at::kSparseCsr:
    case at::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    case at::kSparseCsc:
    case at::kSparseBsc:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
    default:
      return {tensor};
  }
}

// Unlike Tensor::to, it also takes a nested tensor that is not contiguous.
Tensor moved(const Tensor& tensor, c10::Device device) {
  if (!tensor.is_nested()) return tensor.to(device);
  const at::native::NestedTensorImpl* nested = at::native::get_nested_tensor_impl(tensor);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(nested->get_unsafe_storage_as_tensor().to(device),
                                                               nested->get_nested_sizes(), nested->get_nested_strides(),
                                                               nested->get_storage_offsets());
}

// An argument, and the copy that the CPU's kernel gets in its place.
struct HostCopy {
  explicit HostCopy(const Tensor& original) : tensor(original), host(moved(original, c10::kCPU)) {}

  void expect_write() {
    written = true;
    host_parts = parts_of(host);
  }

  // Parts that the kernel updated in place are updated in place here, because other tensors may share them.
  void write_back() const {
    if (tensor.layout() == at::kStrided && !tensor.is_nested()) {
      tensor.resize_(host.sizes()).copy_(host);
      return;
    }
    const std::vector<Tensor> parts = parts_of(tensor);
    const std::vector<Tensor> updated = parts_of(host);
    bool in_place = tensor.is_nested() || tensor.sizes() == host.sizes();
    for (size_t i = 0; i < parts.size(); ++i) {
      in_place &= updated[i].is_alias_of(host_parts[i]) && updated[i].sizes() == parts[i].sizes() &&
                  at::has_internal_overlap(parts[i]) != at::MemOverlap::Yes;
    }
    if (in_place) {
      for (size_t i = 0; i < parts.size(); ++i) parts[i].copy_(updated[i]);
      if (tensor.is_sparse()) tensor._coalesced_(host.is_coalesced());
      return;
    }
    const Tensor result = moved(host, the_device);
    if (!tensor.is_sparse() && !tensor.is_nested()) tensor.resize_as_sparse_(result);
    tensor.copy_(result);
  }

  Tensor tensor, host;
  bool written = false;
  std::vector<Tensor> host_parts;  // as they were before the kernel ran
};

Stack call_on_copies(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  admit_fallback(op);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  // One for each distinct tensor, because kernels ask whether the output is an input.
  std::vector<HostCopy> copies;
  std::unordered_map<const c10::TensorImpl*, size_t> numbers;
  Stack stack;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& declared = op.schema().arguments()[i];
    if (arguments[i].isDevice() && arguments[i].toDevice().is_privateuseone()) {
      stack.emplace_back(c10::Device(c10::kCPU));
      continue;
    }
    stack.push_back(map_tensors(arguments[i], [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.is_privateuseone() || tensor.dim() == 0 || declared.name().starts_with("cpu_"),
                  op.schema().name(),
                  ": Expected all tensors to be on the same device, but found at least two devices, ", the_device,
                  " and ", tensor.device(), "!");
      if (!tensor.is_privateuseone()) return tensor;
      const auto [number, is_new] = numbers.try_emplace(tensor.unsafeGetTensorImpl(), copies.size());
      HostCopy& copy = is_new ? copies.emplace_back(tensor) : copies[number->second];
      // Some kernels leave out what only backward reads, unless they see this.
      if (tensor.requires_grad() && !declared.alias_info()) copy.host.set_requires_grad(true);
      if (declared.alias_info() && declared.alias_info()->isWrite()) copy.expect_write();
      return copy.host;
    }));
  }
  {
    const bool with_grad = at::GradMode::is_enabled();
    const PlainDispatch plain;
    const at::AutoGradMode grad_mode(with_grad);
    op.callBoxed(stack);
  }
  std::erase_if(copies, [](const HostCopy& copy) { return !copy.written; });
  for (const HostCopy& copy : copies) copy.write_back();
  for (c10::IValue& result : stack) {
    result = map_tensors(result, [&](const Tensor& host) {
      const auto same = std::ranges::find_if(copies, [&](const HostCopy& copy) { return copy.host.is_same(host); });
      return same != copies.end() ? same->tensor : moved(host, the_device);
    });
  }
  return stack;
}

void run_on_copies(const c10::OperatorHandle& op, Stack* stack) {
  if (decompose(op, *stack)) return;
  const size_t count = op.schema().arguments().size();
  Stack results = run_or_widen(op, torch::jit::last(*stack, count), call_on_copies);
  torch::jit::drop(*stack, count);
  std::ranges::move(results, std::back_inserter(*stack));
}

template <Key host_key>
void run_structural(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(host_key), stack);
}

// PyTorch's kernel moves only contiguous nested tensors. On the CPU, nothing ever needs to move.
void copy_nested(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  c10::IValue& self = torch::jit::peek(*stack, 0, count);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (!self.toTensor().is_contiguous()) self = self.toTensor().clone(at::MemoryFormat::Contiguous);
  run_structural<Key::NestedTensorCPU>(op, stack);
}

// Each column's position in a contiguous tensor of these sizes. The check that a tensor is coalesced uses it.
Tensor flatten_indices(const Tensor& indices, IntArrayRef sizes) {
  Tensor positions = indices[0];
  for (int64_t d = 1; d < indices.size(0); ++d) positions = indices[d].add(positions, sizes[d]);
  return positions;
}

[[maybe_unused]] const bool registered = [] {
  at::native::flatten_indices_stub.set_privateuse1_dispatch_ptr(flatten_indices);
  return true;
}();

void refuse_quantized(const c10::OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.schema().name(),
      ": the singa device has no quantized tensors. Keep them on the CPU, or dequantize them first.");
}

template <Key host_key>
torch::CppFunction kernel_for(const c10::FunctionSchema& schema) {
  using Function = torch::CppFunction;
  const std::string overload = c10::toString(schema.operator_name());
  if (host_key == Key::NestedTensorCPU && overload == "aten::_to_copy")
    return Function::makeFromBoxedFunction<&copy_nested>();
  if (is_structural(schema)) return Function::makeFromBoxedFunction<&run_structural<host_key>>();
  return Function::makeFromBoxedFunction<&run_on_copies>();
}

// Registers each op that has a kernel for `host_key`. One fallback for all would not do: the dispatcher prefers the
// composite kernel that many of these ops also have.
template <Key host_key>
void mirror(torch::Library& library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getRegistrationsForDispatchKey(host_key)) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    library.impl(c10::toString(name).c_str(), kernel_for<host_key>(op->schema()));
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) { mirror<Key::SparseCPU>(library); }
TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, library) { mirror<Key::SparseCsrCPU>(library); }
TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) { mirror<Key::NestedTensorCPU>(library); }

// The gradient of padding. Its second argument, the nested sizes, stays on the host.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_nested_from_padded", torch::CppFunction::makeFromBoxedFunction<&run_on_copies>());
}

TORCH_LIBRARY_IMPL(_, QuantizedPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_quantized>());
}

}  // namespace singa::aten
