#include "aten/transfer.h"

#include <ATen/Dispatch.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/clone_native.h>
#include <c10/util/Load.h>
#include <c10/util/ScopeExit.h>

#include "aten/errors.h"
#include "aten/expression.h"
#include "aten/fallback/fallback.h"
#include "aten/mapped_pages.h"
#include "aten/pinned.h"
#include "aten/stage.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

// Whether both are dense and have the same layout, so that memcpy can copy one to the other.
bool has_same_dense_layout(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() &&
         ((a.is_contiguous() && b.is_contiguous()) || (a.strides() == b.strides() && a.is_non_overlapping_and_dense()));
}

// Whether the engine copies between the two as plain bytes, with no stage. On the CPU engine that is one memcpy.
bool moves_as_bytes(const Tensor& device, const Tensor& host) {
  // Up to here one memcpy is about as fast as ATen's threads, which would spin afterwards on the cores that kernels
  // need.
  constexpr size_t kMostMemcpyBytes = 4 << 20;
  return host.is_cpu() && (!engine().uses_host_memory() || host.nbytes() <= kMostMemcpyBytes) &&
         has_same_dense_layout(device, host);
}

void copy_on_host(const Tensor& to, const Tensor& from) {
  const PlainDispatch plain;
  to.copy_(from);
}

// Whether it may lie in a mapped file. PyTorch's own allocations can be resized.
bool may_be_mapped(const Tensor& host) {
  constexpr size_t kLeastBytes = 64 << 10;
  return host.nbytes() >= kLeastBytes && host.is_cpu() && !host.storage().resizable() &&
         !is_pinned(host.const_data_ptr());
}

// A checkpoint's pages go as they are copied, so that the weights are resident once.
void upload_and_unmap(char* to, const Tensor& host) {
  constexpr int64_t kPiece = 8 << 20;
  const char* const from = static_cast<const char*>(host.const_data_ptr());
  for (int64_t done = 0, bytes = host.nbytes(); done < bytes; done += kPiece) {
    engine().upload(to + done, from + done, std::min(kPiece, bytes - done));
    unmap_file_pages(from + done, std::min(kPiece, bytes - done));
  }
}

// Fills the tensor straight from the host if no node has used its block, which it must cover.
bool upload_first_value(const Tensor& destination, const Tensor& host, bool non_blocking) try {
  const auto [block, view] = write_operand(destination);
  // A loop over a mapped data set will want its pages again, and does not raise the peak.
  const bool is_loading =
      may_be_mapped(host) && memory_stats().allocated + block->bytes > memory_stats().peak_allocated;
  char* memory = view.covers(block->bytes) ? buffer::claim_unused(*block) : nullptr;
  if (!memory) return false;
  if (is_loading && has_same_dense_layout(destination, host)) {
    upload_and_unmap(memory, host);
  } else if (moves_as_bytes(destination, host) && non_blocking) {
    engine().start_upload(memory, host.const_data_ptr(), block->bytes);
  } else if (moves_as_bytes(destination, host)) {
    engine().upload(memory, host.const_data_ptr(), block->bytes);
  } else {
    Stage stage(c10::kCPU);
    copy_on_host(stage.tensor(memory, block->bytes, resolve(destination, true).second, Stage::Use::Overwrite), host);
    stage.leave()();
    if (is_loading && host.is_non_overlapping_and_dense()) unmap_file_pages(host.const_data_ptr(), host.nbytes());
  }
  return true;
} catch (const Error& error) {
  raise(error);
}

// Runs what the tensor waits for, and calls `use` with its value on the CPU.
auto with_host_value(const Tensor& tensor, const char* reason, const auto& use) try {
  const auto [block, layout] = resolve(tensor, false);
  Stage stage(c10::kCPU);
  char* const memory = buffer::read(*block, reason);
  const auto ends_read = c10::make_scope_exit([&read = *block] { buffer::end_read(read); });
  return use(stage.tensor(memory, block->bytes, layout, Stage::Use::Read));
} catch (const Error& error) {
  raise(error);
}

// Runs what the tensor waits for, and copies this many bytes from its first element on.
void download_bytes(void* to, const Tensor& from, int64_t bytes, const char* reason) try {
  const auto [block, view] = read_operand(from);
  engine().download(to, buffer::read(*block, reason) + view.byte_offset(), bytes);
  buffer::end_read(*block);
} catch (const Error& error) {
  raise(error);
}

void download(const Tensor& to, const Tensor& from) {
  // A strided tensor is packed on the GPU first, or the unused bytes between its elements would be transferred too.
  if (!engine().uses_host_memory() && !from.is_non_overlapping_and_dense()) return download(to, from.clone());
  if (moves_as_bytes(from, to)) return download_bytes(to.mutable_data_ptr(), from, to.nbytes(), "to_host");
  with_host_value(from, "to_host", [&](const Tensor& host) { copy_on_host(to, host); });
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

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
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
    download(to, from);
  } else if (!from.is_privateuseone()) {
    upload(to, from, non_blocking);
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

// PyTorch's own _to_copy and clone go through the dispatcher twice more, to allocate and to copy.
Tensor to_copy(const Tensor& self, std::optional<ScalarType> given_dtype, std::optional<at::Layout> layout,
               std::optional<at::Device> given_device, std::optional<bool> pin_memory, bool non_blocking,
               std::optional<at::MemoryFormat> format) {
  const ScalarType dtype = given_dtype.value_or(self.scalar_type());
  const c10::Device device = given_device.value_or(self.device());
  const bool to_singa = device.is_privateuseone() && (self.is_cpu() || self.is_privateuseone());
  const bool to_host = device.is_cpu() && !non_blocking;  // or else the result is pinned
  const bool keeps_layout = self.layout() == at::kStrided && layout.value_or(at::kStrided) == at::kStrided &&
                            format.value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve;
  if (!(to_singa || to_host) || !keeps_layout || pin_memory.value_or(false) || !dtype_of(dtype) ||
      !is_computable(self) || !self.is_non_overlapping_and_dense())
    return at::native::_to_copy(self, given_dtype, layout, given_device, pin_memory, non_blocking, format);
  if (to_singa) check_device_index(device.index());
  Tensor result =
      to_singa ? empty_like(self, dtype) : Tensor(at::detail::empty_strided_cpu(self.sizes(), self.strides(), dtype));
  copy(result, self, non_blocking);
  return result;
}

Tensor clone(const Tensor& self, std::optional<at::MemoryFormat> given_format) {
  const at::MemoryFormat format = given_format.value_or(at::MemoryFormat::Preserve);
  const bool preserves = format == at::MemoryFormat::Preserve;
  if (!is_computable(self) || !(preserves || format == at::MemoryFormat::Contiguous))
    return at::native::clone(self, given_format);
  Tensor result = preserves ? empty_like(self, self.scalar_type()) : empty(self.sizes(), self.scalar_type());
  record_copy("aten::copy_", result, self);
  return result;
}

c10::Scalar item(const Tensor& tensor) {
  TORCH_CHECK(tensor.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  if (is_computable(tensor)) {
    return AT_DISPATCH_ALL_TYPES_AND3(at::kBool, at::kHalf, at::kBFloat16, tensor.scalar_type(), "item", [&] {
      alignas(scalar_t) char bytes[sizeof(scalar_t)];
      download_bytes(bytes, tensor, sizeof bytes, "item");
      return c10::Scalar(c10::load<scalar_t>(bytes));
    });
  }
  return with_host_value(tensor, "item", [](const Tensor& host) {
    const PlainDispatch plain;
    return at::native::_local_scalar_dense_cpu(host);
  });
}

}  // namespace

void upload(const Tensor& destination, const Tensor& host, bool non_blocking) {
  if (destination.numel() == 0 || upload_first_value(destination, host, non_blocking)) return;
  const Tensor staged = empty_like(host, destination.scalar_type());
  staged._set_conj(destination.is_conj());
  staged._set_neg(destination.is_neg());
  upload_first_value(staged, host, non_blocking);
  copy_on_device(destination, staged);
}

Memory take_memory(const Tensor& host) {
  const c10::Storage& storage = host.storage();
  if (storage.use_count() != 1 || host.storage_offset() != 0 || !storage.data_ptr().get_context()) return {};
  if (engine().uses_host_memory() ? !host.is_cpu() : !host.is_cuda() || host.device() != nearest_device()) return {};
  check_room_for(storage.nbytes());
  const auto release = [](void* owner) {
    std::shared_ptr<void> kept(static_cast<c10::Storage*>(owner));
    engine().keep_until_submitted(std::move(kept));
  };
  return Memory::adopt(storage.mutable_data(), storage.nbytes(), release, new c10::Storage(storage));
}

Tensor read_from_window(const Tensor& tensor) try {
  if (!is_computable(tensor) || !tensor.is_contiguous() || tensor.numel() == 0) return tensor.cpu();
  const Tensor host(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type()));
  const auto [block, view] = read_operand(tensor);
  engine().download(host.mutable_data_ptr(), buffer::read_from_window(*block, "item") + view.byte_offset(),
                    host.nbytes());
  buffer::end_read(*block);
  return host;
} catch (const Error& error) {
  raise(error);
}

Tensor to_device(const Tensor& host) try {
  TORCH_CHECK_NOT_IMPLEMENTED(!host.is_quantized() && !host.is_mkldnn(),
                              "the singa device has no quantized or mkldnn tensors; do this op on a copy on the CPU");
  if (host.layout() != at::kStrided || host.is_nested()) return host.to(the_device);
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
} catch (const Error& error) {
  raise(error);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_from);
  library.impl("_to_copy", to_copy);
  library.impl("clone", clone);
  library.impl("_local_scalar_dense", item);
}

// Our copy reads the conjugate and negative bits itself. PyTorch's handlers would resolve them by calling it again.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

}  // namespace singa::aten
