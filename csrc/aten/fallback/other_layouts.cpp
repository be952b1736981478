// Sparse and nested tensors. Their parts are dense singa tensors, which PyTorch's CPU kernels can
// put together and take apart without reading them. Any other op runs at once, on host copies.
#include <unordered_set>

#include "aten/fallback/fallback.h"
#include "aten/tensors.h"

namespace singa::aten {
namespace {

using Key = c10::DispatchKey;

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

void write_back(const Tensor& tensor, const Tensor& host) {
  if (tensor.is_sparse_csr()) tensor.resize_as_sparse_(host.to(kDevice));
  if (tensor.layout() == at::kStrided && !tensor.is_nested()) tensor.resize_(host.sizes());
  tensor.copy_(host.to(kDevice));
}

void run_on_copies(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  admit_fallback(op);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  std::vector<std::pair<Tensor, Tensor>> written;  // each with its copy
  for (size_t i = 0; i < declared.size(); ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, declared.size());
    if (value.isDevice() && value.toDevice().is_privateuseone()) value = c10::Device(c10::kCPU);
    value = map_tensors(value, [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.is_privateuseone() || tensor.dim() == 0, op.schema().name(),
                  ": Expected all tensors to be on the same device, but found at least two devices, singa:0 and ",
                  tensor.device(), "!");
      const Tensor host = tensor.cpu();
      if (declared[i].alias_info() && declared[i].alias_info()->isWrite()) written.emplace_back(tensor, host);
      return host;
    });
  }
  {
    const PlainDispatch plain;
    op.callBoxed(stack);
  }
  for (const auto& [tensor, host] : written) write_back(tensor, host);
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size())) {
    result = map_tensors(result, [&](const Tensor& host) {
      const auto same = std::ranges::find_if(written, [&](const auto& pair) { return pair.second.is_same(host); });
      return same != written.end() ? same->first : host.to(kDevice);
    });
  }
}

template <Key host_key>
void run_structural(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(host_key), stack);
}

// By name, because a fallback would lose to the composite kernel that many of these ops also have.
template <Key host_key>
void mirror(torch::Library& library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getRegistrationsForDispatchKey(host_key)) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    library.impl(c10::toString(name).c_str(),
                 is_structural(op->schema()) ? torch::CppFunction::makeFromBoxedFunction<&run_structural<host_key>>()
                                             : torch::CppFunction::makeFromBoxedFunction<&run_on_copies>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) { mirror<Key::SparseCPU>(library); }
TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, library) { mirror<Key::SparseCsrCPU>(library); }
TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) { mirror<Key::NestedTensorCPU>(library); }

}  // namespace singa::aten
