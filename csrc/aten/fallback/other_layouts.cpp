// Sparse and nested tensors. Their parts are dense singa tensors, which PyTorch's CPU kernels can
// put together and take apart without reading them. Nearly any other op runs at once, on host copies.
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
  if (tensor.is_sparse_csr()) tensor.resize_as_sparse_(host.to(the_device));
  if (tensor.layout() == at::kStrided && !tensor.is_nested()) tensor.resize_(host.sizes());
  tensor.copy_(host.to(the_device));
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
                  ": Expected all tensors to be on the same device, but found at least two devices, ", the_device,
                  " and ", tensor.device(), "!");
      const Tensor host = tensor.cpu();
      // Some kernels leave out what only backward reads, unless they see this.
      if (tensor.requires_grad() && !declared[i].alias_info()) host.set_requires_grad(true);
      if (declared[i].alias_info() && declared[i].alias_info()->isWrite()) written.emplace_back(tensor, host);
      return host;
    });
  }
  {
    const bool with_grad = at::GradMode::is_enabled();
    const PlainDispatch plain;
    const at::AutoGradMode grad_mode(with_grad);
    op.callBoxed(stack);
  }
  for (const auto& [tensor, host] : written) write_back(tensor, host);
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size())) {
    result = map_tensors(result, [&](const Tensor& host) {
      const auto same = std::ranges::find_if(written, [&](const auto& pair) { return pair.second.is_same(host); });
      return same != written.end() ? same->first : host.to(the_device);
    });
  }
}

// Whether the op is between a table and some of its rows, as an embedding's gradient is.
bool is_rows_of(const Tensor& rows, const Tensor& table) {
  return rows.is_sparse() && rows.is_privateuseone() && rows.sparse_dim() == 1 && rows._nnz() > 0 &&
         table.layout() == at::kStrided && table.is_privateuseone() && table.sizes() == rows.sizes() &&
         table.dtype() == rows.dtype() && table.is_floating_point();
}

// The optimizers use these two on whole tables, which are not to be copied.
void add_rows(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor table = torch::jit::peek(*stack, 0, 3).toTensor(), rows = torch::jit::peek(*stack, 1, 3).toTensor();
  if (!is_rows_of(rows, table)) return run_on_copies(op, stack);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  table.index_add_(0, rows._indices()[0], rows._values(), stack->back().toScalar());
  torch::jit::drop(*stack, 2);
}

void pick_rows(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor table = torch::jit::peek(*stack, 0, 2).toTensor(), rows = stack->back().toTensor();
  if (!is_rows_of(rows, table) || !rows.is_coalesced()) return run_on_copies(op, stack);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Tensor picked = rows.clone();
  picked._values().copy_(table.index_select(0, rows._indices()[0]));
  torch::jit::drop(*stack, 2);
  stack->push_back(picked);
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
    const std::string overload = c10::toString(name);
    using Function = torch::CppFunction;
    library.impl(overload.c_str(),
                 is_structural(op->schema())       ? Function::makeFromBoxedFunction<&run_structural<host_key>>()
                 : overload == "aten::add_.Tensor" ? Function::makeFromBoxedFunction<&add_rows>()
                 : overload == "aten::sparse_mask" ? Function::makeFromBoxedFunction<&pick_rows>()
                                                   : Function::makeFromBoxedFunction<&run_on_copies>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) { mirror<Key::SparseCPU>(library); }
TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, library) { mirror<Key::SparseCsrCPU>(library); }
TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) { mirror<Key::NestedTensorCPU>(library); }

}  // namespace singa::aten
