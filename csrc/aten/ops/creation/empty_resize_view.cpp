// Ops that allocate a tensor, or change only its sizes, strides or storage. None of them reads data.
#include <ATen/Context.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>

#include "aten/expression.h"

namespace singa::aten {
namespace {

using std::optional;

ScalarType checked_options(optional<ScalarType> dtype, optional<at::Layout> layout, optional<at::Device> device,
                           optional<bool> pin) {
  if (device) check_device_index(device->index());
  TORCH_CHECK(c10::layout_or_default(layout) == at::kStrided, "singa: expected the strided layout, and got ", *layout);
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  return c10::dtype_or_default(dtype);
}

// Deterministic mode gives memory that nothing has written NaN, or the largest integer.
bool fills_new_memory() {
  return at::globalContext().deterministicAlgorithms() && at::globalContext().deterministicFillUninitializedMemory();
}

// Fills the tensor's storage from this byte on. PyTorch's own helper for it would call `empty` again.
void fill_from(const Tensor& tensor, int64_t first_byte) {
  Layout rest(tensor);
  rest.offset = first_byte / tensor.element_size();
  rest.sizes = {static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size() - rest.offset};
  rest.strides = {1};
  if (rest.sizes[0] <= 0) return;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Tensor elements = tensor_on(tensor.storage(), rest);
  if (c10::isIntegralType(rest.dtype, true)) {
    const int unused_bits = 64 - 8 * tensor.element_size() + c10::isSignedType(rest.dtype);
    elements.fill_(UINT64_MAX >> unused_bits);
  } else {
    elements.fill_(NAN);
  }
}

Tensor filled_if_asked(Tensor tensor) {
  if (fills_new_memory()) fill_from(tensor, 0);
  return tensor;
}

Tensor empty_op(IntArrayRef sizes, optional<ScalarType> dtype, optional<at::Layout> layout, optional<at::Device> device,
                optional<bool> pin, optional<at::MemoryFormat> format) {
  const ScalarType type = checked_options(dtype, layout, device, pin);
  return filled_if_asked(empty(sizes, type, format.value_or(at::MemoryFormat::Contiguous)));
}

Tensor empty_strided_op(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<at::Layout> layout,
                        optional<at::Device> device, optional<bool> pin) {
  TORCH_CHECK(std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
              "empty_strided: negative strides are not supported, got ", strides);
  return filled_if_asked(empty_strided(sizes, strides, checked_options(dtype, layout, device, pin)));
}

// PyTorch's zero tensor has no storage. Ours holds real zeros, which cost nothing unless they are read.
Tensor efficient_zeros(IntArrayRef sizes, optional<ScalarType> dtype, optional<at::Layout> layout,
                       optional<at::Device> device, optional<bool> pin) {
  return empty(sizes, checked_options(dtype, layout, device, pin)).zero_();
}

const Tensor& resize_op(const Tensor& self, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  const int64_t old_bytes = self.storage().nbytes();
  if (format || self.sizes() != sizes) resize_tensor(self, sizes, std::nullopt);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_new_memory()) fill_from(self, old_bytes);
  return self;
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(),
              "\".  This is no longer allowed; the devices must match.");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  TORCH_CHECK(!strides.data() || strides.size() == sizes.size(), "unequal size length (", sizes.size(),
              ") and stride length (", strides.size(), ")");
  TORCH_CHECK(std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
              "set_: negative strides are not supported, got ", strides);
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  resize_tensor(self, sizes, strides.data() ? at::OptionalIntArrayRef(strides) : std::nullopt);
  return self;
}

Tensor& set_nothing(Tensor& self) { return set_storage(self, empty({0}, at::kByte).storage(), 0, {0}, {}); }

// Without this, Module.to makes new Parameters, and weights that were tied silently no longer are.
bool can_share_impl(const Tensor& self, const Tensor& from) {
  const auto plain = [](const Tensor& t) {
    return t.key_set().has(c10::DispatchKey::Dense) && (t.is_cpu() || t.is_cuda() || t.is_privateuseone());
  };
  return (plain(self) && plain(from)) || self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty_op);
  library.impl("empty_strided", empty_strided_op);
  library.impl("_efficientzerotensor", efficient_zeros);
  library.impl("resize_", resize_op);
  library.impl("set_", set_nothing);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("_has_compatible_shallow_copy_type", can_share_impl);
  library.impl("record_stream", [](Tensor&, at::Stream) {});
  // The fallback forwards the rarer views.
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

}  // namespace singa::aten
