// Ops that copy pieces of their inputs into a new tensor.
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/roll_native.h>

#include "aten/native.h"

namespace singa::aten {
namespace {

const Native cat("cat", [](Call& call) {
  std::vector<Tensor> tensors = call[0].toTensorVector();
  const int64_t given_dim = call.integer(1);
  const ScalarType dtype = at::native::result_type(tensors);
  at::MemoryFormat format = tensors[0].suggest_memory_format();
  for (const Tensor& part : tensors)
    format = part.suggest_memory_format() == format ? format : at::MemoryFormat::Contiguous;
  // PyTorch lets an empty vector be concatenated with tensors of any sizes.
  std::erase_if(tensors, [](const Tensor& part) { return part.dim() == 1 && part.numel() == 0; });
  if (tensors.empty() || tensors[0].dim() == 0) return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, tensors[0].dim());
  at::DimVector sizes(tensors[0].sizes());
  int64_t length = 0;
  for (const Tensor& part : tensors) {
    if (part.dim() != tensors[0].dim()) return false;
    sizes[dim] = part.size(dim);
    length += part.size(dim);
    if (part.sizes() != IntArrayRef(sizes)) return false;
  }
  sizes[dim] = length;
  const Tensor out = empty(sizes, dtype, format);
  int64_t start = 0;
  for (const Tensor& part : tensors) {
    record_copy(call.name, sliced(out, dim, start, part.size(dim)), part);
    start += part.size(dim);
  }
  return call.returns(out);
});

// PyTorch's kernel only slices and concatenates.
const Native roll("roll", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector shifts = call.integers(1);
  const at::DimVector dims = call.integers(2);
  return call.returns(at::native::roll(self, shifts, dims));
});

}  // namespace
}  // namespace singa::aten
