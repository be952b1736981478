#include "aten/transfer.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include "aten/expression.h"
#include "aten/fallback/fallback.h"
#include "graph/buffer.h"

namespace singa::aten {
namespace {

void copy_on_host(const Tensor& to, const Tensor& from) {
  // Below this, one memcpy beats ATen's iterator and its threads.
  constexpr size_t kSmallBytes = 1 << 18;
  const bool alike = to.dtype() == from.dtype() && to.sizes() == from.sizes() && to.is_conj() == from.is_conj() &&
                     to.is_neg() == from.is_neg();
  if (alike && to.is_cpu() && from.is_cpu() && to.nbytes() < kSmallBytes && to.is_contiguous() &&
      from.is_contiguous()) {
    std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
  } else {
    const PlainDispatch plain;
    to.copy_(from);
  }
}

// Fills the tensor straight from the host if no node has used its block, which it must cover.
bool upload_first_value(const Tensor& destination, const Tensor& host) {
  const auto [block, layout] = resolve(destination, true);
  char* memory = view_of(layout).covers(block->bytes) ? buffer::claim_unused(*block) : nullptr;
  if (memory) copy_on_host(tensor_on(host_storage(memory, block->bytes), layout), host);
  return memory != nullptr;
}

void copy_on_device(const Tensor& to, const Tensor& from) {
  const bool same_signs = to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
  const bool computable = dtype_of(to.scalar_type()) && dtype_of(from.scalar_type());
  if (same_signs && computable) return record_copy("aten::copy_", to, from);
  if (same_signs && to.dtype() == from.dtype()) {
    Node node;
    node.name = "aten::copy_";
    node.operation = copy_operation(DType::U8);
    const Tensor source = from.is_alias_of(to) ? from.clone() : from;
    node.inputs = {read_operand(source.expand(to.sizes()))};
    node.outputs = {write_operand(to)};
    return buffer::record(std::move(node));
  }
  static const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  torch::jit::Stack stack = {to, from, false};
  fall_back(op, &stack);
}

Tensor& copy(Tensor& to, const Tensor& from, bool /*non_blocking*/) {
  TORCH_CHECK(
      !to._is_zerotensor(),
      "ZeroTensors are immutable. Please materialize the tensor using `.clone()`, if you want a mutable zero tensor.");
  if (from._is_zerotensor()) return to.zero_();
  if (to.is_same(from)) return to;
  if (from.sizes() != to.sizes()) {
    const at::DimVector shape = at::infer_size_dimvector(to.sizes(), from.sizes());
    TORCH_CHECK(IntArrayRef(shape) == to.sizes(), "output with shape ", to.sizes(),
                " doesn't match the broadcast shape ", IntArrayRef(shape));
  }
  if (to.numel() == 0) return to;
  at::assert_no_internal_overlap(to);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (!to.is_privateuseone()) {
    copy_on_host(to, host_view(from, "to_host"));
  } else if (!from.is_privateuseone()) {
    upload(to, from);
  } else {
    at::assert_no_partial_overlap(to, from);
    copy_on_device(to, from);
  }
  return to;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  Tensor destination = to;
  return copy(destination, from, non_blocking);
}

c10::Scalar item(const Tensor& tensor) {
  TORCH_CHECK(tensor.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const Tensor host = host_view(tensor, "item");
  const PlainDispatch plain;
  return at::native::_local_scalar_dense_cpu(host);
}

}  // namespace

void upload(const Tensor& destination, const Tensor& host) {
  if (destination.numel() == 0 || upload_first_value(destination, host)) return;
  const Tensor staged = empty_like(host, destination.scalar_type());
  staged._set_conj(destination.is_conj());
  staged._set_neg(destination.is_neg());
  upload_first_value(staged, host);
  copy_on_device(destination, staged);
}

Memory take_memory(const Tensor& host) {
  const c10::Storage& storage = host.storage();
  if (storage.use_count() != 1 || host.storage_offset() != 0 || !storage.data_ptr().get_context()) return {};
  return Memory::adopt(
      storage.mutable_data(), storage.nbytes(), [](void* owner) { delete static_cast<c10::Storage*>(owner); },
      new c10::Storage(storage));
}

Tensor to_device(const Tensor& host) {
  TORCH_CHECK_NOT_IMPLEMENTED(!host.is_quantized() && !host.is_mkldnn(),
                              "the singa device has no quantized or mkldnn tensors; do this op on a copy on the CPU");
  if (host.layout() != at::kStrided || host.is_nested()) return host.to(kDevice);
  if (!host.is_non_overlapping_and_dense()) return to_device(host.contiguous());
  const Tensor result = empty_as(Layout(host));
  if (result.numel() == 0) return result;
  // A custom op may return a tensor that it also keeps.
  if (Memory memory = host.use_count() == 1 ? take_memory(host) : Memory()) {
    Block& block = *resolve(result, true).first;  // no other thread knows it yet
    block.memory = std::move(memory);
    block.written = true;
  } else {
    upload(result, host);
  }
  return result;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_from);
  library.impl("_local_scalar_dense", item);
}

// Our copy reads the two bits itself. The stock handlers would resolve them by calling it again.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

}  // namespace singa::aten
