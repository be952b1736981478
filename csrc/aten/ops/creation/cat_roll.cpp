// Ops that copy pieces of their inputs into a new tensor.
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/roll_native.h>

#include "aten/native.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

// Whether a few positions are added to keys or values of [batch, head, position, feature].
bool extends_cache(const std::vector<Tensor>& parts, int64_t dim, const Tensor& out) {
  constexpr int64_t kMostPositions = 8;
  return parts.size() == 2 && out.dim() == 4 && dim == 2 && parts[1].size(dim) <= kMostPositions &&
         !at::GradMode::is_enabled() && parts[0].numel() > 0 && parts[1].numel() > 0 && parts[0].is_contiguous() &&
         out.is_contiguous() && parts[0].dtype() == out.dtype() && engine().supports(Op::Append, DType::U8);
}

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
  if (extends_cache(tensors, dim, out)) {
    const auto rows = [&](const Tensor& part) { return reshaped(part, {sizes[0] * sizes[1], -1}); };
    record(call.name, {Op::Append}, {rows(tensors[0]), rows(contiguous(call.name, tensors[1], dtype))}, {rows(out)});
    return call.returns(out);
  }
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
