// Subscripts with several index tensors for neighbouring dimensions. x[i, j] is recorded as y[k], where y is x with
// those dimensions flattened into one, and k is the positions in that.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/index.h>

#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

// To scatter into a table whose dimensions cannot be viewed as one, it is copied, if it has at most this many elements
// for each one picked.
constexpr int64_t kMostCopied = 8;

struct Subscripts {
  Subscripts(const char* name, const Tensor& self, Indices items) : name(name), self(self) {
    if (self.numel() == 0 || std::ssize(items) > self.dim()) return;
    for (int64_t d = 0; d < std::ssize(items); ++d) {
      if (!items[d].isTensor() || !items[d].toTensor().defined()) continue;
      const Tensor& index = items[d].toTensor();
      if (indices.empty()) dim = d;
      if (d != dim + std::ssize(indices) || !is_index(index) || !broadcast_with(index.sizes())) return;
      indices.push_back(index);
    }
    if (indices.size() < 2 || sizes.empty()) return;
    valid = true;
  }

  bool is_cheap_to_flatten() const {
    return at::detail::computeStride(self.sizes(), self.strides(), flattened_sizes()) ||
           self.numel() <= kMostCopied * c10::multiply_integers(picked_sizes());
  }

  // For a gather, the flattened dimension can be all the memory that the indexed ones span.
  Tensor spanned() const {
    int64_t span = 1;
    for (int64_t d = dim; d < dim + std::ssize(indices); ++d) span += (self.size(d) - 1) * self.stride(d);
    return restrided(self, around(self.sizes(), span), around(self.strides(), 1));
  }

  bool broadcast_with(IntArrayRef other) {
    if (other.size() > sizes.size()) sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
    auto size = sizes.end() - other.size();
    return std::ranges::all_of(other, [&](int64_t wanted) {
      if (*size == 1) *size = wanted;
      return *size++ == wanted || wanted == 1;
    });
  }

  // Takes a value for each of self's dimensions, and replaces those of the indexed dimensions with `middle`.
  at::DimVector around(IntArrayRef all, IntArrayRef middle) const {
    at::DimVector values(all.slice(0, dim));
    values.append(middle.begin(), middle.end());
    values.append(all.begin() + dim + indices.size(), all.end());
    return values;
  }

  at::DimVector flattened_sizes() const {
    return around(self.sizes(), c10::multiply_integers(self.sizes().slice(dim, indices.size())));
  }
  at::DimVector picked_sizes() const { return around(self.sizes(), sizes); }

  c10::List<std::optional<Tensor>> record_flattened(bool in_memory) const {
    std::vector<Tensor> parts;
    for (int64_t n = indices.size(), stride = 1; n-- > 0; stride *= self.size(dim + n)) {
      const Indexing rule{
          .extent = self.size(dim + n), .stride = in_memory ? self.stride(dim + n) : stride, .wrap_negative = true};
      parts.push_back(offsets_of(name, indices[n], rule));
    }
    const Tensor flattened = empty(sizes, at::kLong);
    Expression e(name, sizes, at::kLong);
    Term sum = e.constant(0);
    for (const Tensor& part : parts) sum = sum + e.load(part);
    e.store(flattened, sum);
    e.record();
    c10::List<std::optional<Tensor>> list;
    for (int64_t d = 0; d < dim; ++d) list.push_back(std::nullopt);
    list.push_back(flattened);
    return list;
  }

  const char* const name;
  const Tensor& self;
  bool valid = false;
  int64_t dim = 0;
  std::vector<Tensor> indices;
  at::DimVector sizes;  // of the indices, broadcast
};

}  // namespace

bool index_several(Call& call, const Tensor& self, Indices indices) {
  const Subscripts s(call.name, self, indices);
  if (!s.valid) return false;
  const at::DimVector sizes = s.picked_sizes();
  // Eager's iterator picks the result's strides from these.
  std::vector<Tensor> operands = {self.as_strided(sizes, s.around(self.strides(), at::DimVector(s.sizes.size(), 0)))};
  for (Tensor index : s.indices) {
    for (int64_t d = s.dim + s.indices.size(); d < self.dim(); ++d) index = index.unsqueeze(-1);
    operands.push_back(index.expand(sizes));
  }
  const Tensor out = empty_beside(operands, self.scalar_type());
  return call.returns(out.copy_(at::index(s.spanned(), s.record_flattened(true))));
}

bool put_several(Call& call, const Tensor& self, Indices indices, const Tensor& values, bool accumulate, bool unsafe) {
  const Subscripts s(call.name, self, indices);
  if (!s.valid || !s.is_cheap_to_flatten() || !self.is_non_overlapping_and_dense() || values.dtype() != self.dtype() ||
      !at::is_expandable_to(values.sizes(), s.picked_sizes()))
    return false;
  const auto is_self = [&](const Tensor& other) { return other.is_alias_of(self); };
  if (is_self(values) || std::ranges::any_of(s.indices, is_self)) return false;
  Tensor flattened = self.reshape(s.flattened_sizes());
  at::_index_put_impl_(flattened, s.record_flattened(false), values, accumulate, unsafe);
  if (!is_self(flattened)) self.copy_(flattened.view(self.sizes()));
  return call.returns(self);
}

}  // namespace singa::aten
