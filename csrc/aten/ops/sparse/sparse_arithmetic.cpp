// What sparse gradients and their optimizers need: sums, scaling, masks, coalescing, and changes of layout.
#include <ATen/ScalarOps.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_sparse_csr_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "aten/ops/sparse/entries.h"

namespace singa::aten {
namespace {

bool is_in_place(const Call& call) { return std::string_view(call.name).ends_with('_'); }

c10::List<std::optional<Tensor>> subscript_of(const char* name, const Tensor& sparse) {
  c10::List<std::optional<Tensor>> subscript;
  for (const Tensor& coordinate : coordinates_of(name, sparse)) subscript.push_back(coordinate);
  return subscript;
}

Tensor coo_tensor(const Tensor& indices, const Tensor& values, IntArrayRef sizes, bool is_coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse), is_coalesced);
}

void add_entries(const char* name, const Tensor& dense, const Tensor& sparse, const c10::Scalar& alpha) {
  if (sparse.sparse_dim() == 1) {
    dense.index_add_(0, sparse._indices()[0], sparse._values(), alpha);
  } else {
    dense.index_put_(subscript_of(name, sparse), stored_values(sparse).mul(alpha), true);
  }
}

// The entries of both. They are coalesced if both tensors were, as on the CPU, or if they outnumber the positions.
Tensor sum_of_coo(const Tensor& a, const Tensor& b, const c10::Scalar& alpha) {
  const Tensor sum = coo_tensor(at::cat({a._indices(), b._indices()}, 1),
                                at::cat({a._values(), b._values().mul(alpha)}), a.sizes(), false);
  const bool is_crowded = sum._nnz() > c10::multiply_integers(a.sizes().slice(0, a.sparse_dim()));
  return (a.is_coalesced() && b.is_coalesced()) || is_crowded ? sum.coalesce() : sum;
}

const Decomposition sparse_add("add.Tensor add_.Tensor", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& other = call.tensor(1);
  const c10::Scalar alpha = call.scalar(2);
  if (!has_float_entries(other) || self.is_nested() || self.sizes() != other.sizes() || self.dtype() != other.dtype() ||
      alpha.isBoolean() || !fits(alpha, self.scalar_type()))
    return false;
  if (is_plain(self)) {
    const Tensor sum = is_in_place(call) ? self : self.clone(at::MemoryFormat::Contiguous);
    add_entries(call.name, sum, other, alpha);
    return call.returns(sum);
  }
  if (!is_coo(self) || !is_coo(other) || self._nnz() == 0 || self.sparse_dim() != other.sparse_dim()) return false;
  const Tensor sum = sum_of_coo(self, other, alpha);
  return call.returns(is_in_place(call) ? self.copy_(sum) : sum);
});

template <bool divides>
bool scale_entries(Call& call) {
  // PyTorch multiplies by a number in place through the out= form, with the number first.
  const bool has_out = call.size() > 2;
  const Tensor& self = call.tensor(has_out);
  const c10::IValue& number = call[!has_out];
  const Tensor other = number.isTensor() ? number.toTensor() : at::native::wrapped_scalar_tensor(number.toScalar());
  if (!has_float_entries(self) || other.layout() != at::kStrided || other.dim() != 0 || other.is_complex() ||
      !(other.is_cpu() || other.is_privateuseone()) || (has_out && !call.tensor(2).is_same(self)))
    return false;
  const bool in_place = has_out || is_in_place(call);
  // As on the CPU, a COO tensor that is multiplied in place gets new values, and leaves the old ones to their views.
  const Tensor result = in_place && (divides || !self.is_sparse()) ? self : self.clone();
  divides ? stored_values(result).div_(other) : stored_values(result).mul_(other);
  return call.returns(in_place && !result.is_same(self) ? self.copy_(result) : result);
}

const Decomposition sparse_mul("mul.Tensor mul_.Tensor mul.Scalar mul.out", scale_entries<false>);
const Decomposition sparse_div("div.Tensor div_.Tensor", scale_entries<true>);

// The values of one CSR matrix at the entries of another. Within a row, columns are in order.
Tensor values_at_entries(const char* name, const Tensor& matrix, const Tensor& mask) {
  const auto keys_of = [&](const Tensor& sparse) {
    const std::vector<Tensor> coordinates = coordinates_of(name, sparse);
    return converted(name, coordinates[1], at::kLong).add(coordinates[0], sparse.size(1));
  };
  const Tensor keys = keys_of(matrix), wanted = keys_of(mask);
  const Tensor places = search_rows(name, keys, wanted, Formula::Ge).clamp_max(keys.numel() - 1);
  return matrix.values().index_select(0, places).masked_fill_(keys.index_select(0, places).ne(wanted), 0);
}

const Decomposition sparse_mask("sparse_mask", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mask = call.tensor(1);
  if (!has_float_entries(mask) || self.is_nested() || self.sizes() != mask.sizes() || self.dtype() != mask.dtype())
    return false;
  if (self.layout() == at::kSparseCsr && mask.layout() == at::kSparseCsr && has_float_entries(self) &&
      self.dense_dim() == 0)
    return call.returns(with_values(mask, values_at_entries(call.name, self, mask)));
  if (!is_plain(self) || (mask.is_sparse() && !mask.is_coalesced())) return false;
  return call.returns(with_values(mask, self.index(subscript_of(call.name, mask))));
});

const Decomposition to_dense("_to_dense", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const bool has_dtype = !call[1].isNone();
  if (!has_float_entries(self) || has_dtype) return false;
  const Tensor dense = filled(call.name, self.sizes(), self.scalar_type(), 0);
  add_entries(call.name, dense, self, 1);
  return call.returns(dense);
});

const Decomposition coalesce("_coalesce", [](Call& call) {
  const Tensor& self = call.tensor(0);
  if (!has_float_entries(self)) return false;
  const Tensor indices = self._indices();
  const Tensor values = self._values();
  Tensor keys = indices[0];
  for (int64_t d = 1; d < self.sparse_dim(); ++d) keys = indices[d].add(keys, self.size(d));
  const auto [sorted, order] = keys.sort(std::optional(true), 0, false);
  const Runs runs = find_runs(call.name, sorted);
  const Tensor sums =
      filled(call.name, with_size(values.sizes(), 0, runs.starts.numel()), computed_as(self.scalar_type()), 0);
  sums.index_add_(0, runs.numbers, converted(call.name, values.index_select(0, order), sums.scalar_type()));
  return call.returns(coo_tensor(indices.index_select(1, order.index_select(0, runs.starts)),
                                 converted(call.name, sums, self.scalar_type()), self.sizes(), true));
});

const Decomposition coo_to_csr("_to_sparse_csr", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const bool has_dense_dim = !call[1].isNone();
  if (!has_float_entries(self) || !is_coo(self) || self.dim() != 2 || self.dense_dim() != 0 || has_dense_dim)
    return false;
  const Tensor coalesced = self.coalesce();
  const Tensor indices = coalesced._indices();
  const Tensor counts = filled(call.name, {self.size(0) + 1}, at::kLong, 0);
  counts.index_add_(0, indices[0].add(1), filled(call.name, {coalesced._nnz()}, at::kLong, 1));
  return call.returns(at::_sparse_csr_tensor_unsafe(counts.cumsum(0), indices[1].contiguous(), coalesced._values(),
                                                    self.sizes(), self.options().layout(at::kSparseCsr)));
});

}  // namespace
}  // namespace singa::aten
