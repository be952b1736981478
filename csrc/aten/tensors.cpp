#include "aten/tensors.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <omp.h>

#include "graph/runtime/buffer.h"

namespace singa::aten {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Returns the storage's block. `first` comes as an offset into the storage, and leaves as one into the block.
BlockRef find_elements(const c10::Storage& storage, IntArrayRef sizes, IntArrayRef strides, int64_t item,
                       int64_t& first, bool writing) {
  // Asking for the mutable pointer gives a copy-on-write storage its own block.
  Location location = locate(writing ? storage.mutable_data() : storage.data());
  int64_t span = 1;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 0) return std::move(location.block);
    span += (sizes[d] - 1) * strides[d];
  }
  if (location.offset != 0) {
    TORCH_CHECK(location.offset % item == 0, "this singa tensor's storage is not aligned for elements of ", item,
                " bytes");
    first += location.offset / item;
  }
  TORCH_CHECK(location.block && (first + span) * item <= location.block->bytes, "a singa tensor of sizes ", sizes,
              " reaches past the end of its storage, which has ", storage.nbytes(), " bytes");
  if (writing) location.block->stamp.store(0, std::memory_order_relaxed);
  return std::move(location.block);
}

// The tensor's block, and its first element there.
std::pair<BlockRef, int64_t> find_elements(const Tensor& tensor, bool writing) {
  int64_t first = tensor.storage_offset();
  BlockRef block =
      find_elements(tensor.storage(), tensor.sizes(), tensor.strides(), tensor.element_size(), first, writing);
  return {std::move(block), first};
}

// A type that our kernels do not compute on is seen as its bytes.
View view_of(ScalarType type, IntArrayRef sizes, IntArrayRef strides, int64_t offset) {
  const std::optional<DType> dtype = dtype_of(type);
  View view{dtype.value_or(DType::U8), {sizes.begin(), sizes.end()}, {strides.begin(), strides.end()}, offset};
  if (dtype) return view;
  const int64_t item = c10::elementSize(type);
  for (int64_t& stride : view.strides) stride *= item;
  view.offset *= item;
  view.sizes.push_back(item);
  view.strides.push_back(1);
  return view;
}

Operand operand(const Tensor& tensor, bool writing) {
  auto [block, first] = find_elements(tensor, writing);
  return {std::move(block), view_of(tensor.scalar_type(), tensor.sizes(), tensor.strides(), first)};
}

}  // namespace

Layout::Layout(const Tensor& tensor)
    : dtype(tensor.scalar_type()),
      sizes(tensor.sizes()),
      strides(tensor.strides()),
      offset(tensor.storage_offset()),
      conjugate(tensor.is_conj()),
      negative(tensor.is_neg()) {}

std::pair<BlockRef, Layout> resolve(const Tensor& tensor, bool writing) {
  auto [block, first] = find_elements(tensor, writing);
  Layout layout(tensor);
  layout.offset = first;
  return {std::move(block), std::move(layout)};
}

BlockRef resolve(const c10::Storage& storage, View& view, bool writing) {
  return find_elements(storage, {view.sizes.begin(), view.sizes.end()}, {view.strides.begin(), view.strides.end()},
                       item_size(view.dtype), view.offset, writing);
}

View view_of(const Layout& layout) { return view_of(layout.dtype, layout.sizes, layout.strides, layout.offset); }

Operand read_operand(const Tensor& tensor) { return operand(tensor, false); }
Operand write_operand(const Tensor& tensor) { return operand(tensor, true); }

Tensor empty(IntArrayRef sizes, ScalarType dtype, at::MemoryFormat format) {
  return at::detail::empty_generic(sizes, allocator(), kKeys, dtype, format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kKeys, dtype);
}

Tensor empty_as(const Layout& layout) {
  Tensor tensor = empty_strided(layout.sizes, layout.strides, layout.dtype);
  tensor._set_conj(layout.conjugate);
  tensor._set_neg(layout.negative);
  return tensor;
}

Tensor empty_like(const Tensor& tensor, ScalarType dtype) {
  if (tensor.is_non_overlapping_and_dense()) return empty_strided(tensor.sizes(), tensor.strides(), dtype);
  return empty_strided(tensor.sizes(), at::infer_dense_strides(tensor.sizes(), tensor.strides()), dtype);
}

void resize_tensor(const Tensor& tensor, IntArrayRef sizes, at::OptionalIntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const size_t item = tensor.element_size();
  const size_t offset = tensor.storage_offset();
  const size_t bytes = strides ? at::detail::computeStorageNbytes(sizes, *strides, item, offset)
                               : at::detail::computeStorageNbytesContiguous(sizes, item, offset);
  // The storage first: if it cannot grow, the tensor stays as it was.
  if (c10::multiply_integers(sizes) > 0 && bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  strides ? impl->set_sizes_and_strides(sizes, *strides) : impl->set_sizes_contiguous(sizes);
}

c10::Storage host_storage(void* data, int64_t bytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(data, c10::kCPU), c10::GetCPUAllocator(),
                      true);
}

Tensor tensor_on(const c10::Storage& storage, const Layout& layout) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(layout.dtype, at::kStrided, storage.device()));
  Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, c10::scalarTypeToTypeMeta(layout.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides, layout.offset);
  if (layout.conjugate) tensor._set_conj(true);
  if (layout.negative) tensor._set_neg(true);
  return tensor;
}

Tensor alias_of(const Tensor& base, const Layout& layout) {
  Tensor alias = tensor_on(base.storage(), layout);
  if (!base.is_inference() && !alias.is_inference())
    alias.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
  return alias;
}

Tensor reshaped(const Tensor& tensor, IntArrayRef sizes) { return at::native::view(tensor, sizes); }

Tensor restrided(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides, std::nullopt);
}

Tensor sliced(const Tensor& tensor, int64_t dim, int64_t start, int64_t length) {
  at::DimVector sizes(tensor.sizes());
  sizes[c10::maybe_wrap_dim(dim, tensor.dim())] = length;
  return at::native::as_strided_tensorimpl(tensor, sizes, tensor.strides(),
                                           tensor.storage_offset() + start * tensor.stride(dim));
}

PlainDispatch::PlainDispatch()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect), c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                                      c10::autocast_dispatch_keyset |
                                                                      c10::default_excluded_set),
      torch_function_(at::impl::PythonTorchFunctionTLS::get_disabled_state()) {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
  if (!buffer::is_forked_child()) return;
  threads_ = at::get_num_threads();
  omp_set_num_threads(1);
}

PlainDispatch::~PlainDispatch() {
  if (threads_ > 0) omp_set_num_threads(threads_);
  at::impl::PythonTorchFunctionTLS::set_disabled_state(
      static_cast<at::impl::TorchFunctionDisabledState>(torch_function_));
}

}  // namespace singa::aten
