// Products of a sparse matrix with a dense one (SpMM), and products that are sampled at a sparse matrix (SDDMM). Each
// is one program that gathers rows, and stores no row per entry.
#include <ATen/ExpandUtils.h>

#include "aten/ops/sparse/entries.h"

namespace singa::aten {
namespace {

bool is_sparse_matrix(const Tensor& tensor) {
  return has_float_entries(tensor) && tensor.dim() == 2 && tensor.dense_dim() == 0;
}

bool is_dense_matrix(const Tensor& tensor) { return is_plain(tensor) && tensor.dim() == 2 && tensor.numel() > 0; }

bool is_sparse_product(const Tensor& a, const Tensor& b) {
  return ((is_sparse_matrix(a) && is_dense_matrix(b)) || (is_dense_matrix(a) && is_sparse_matrix(b))) &&
         a.dtype() == b.dtype() && a.size(1) == b.size(0);
}

Lookup matrix_rows(const char* name, const Tensor& matrix, const Tensor& numbers) {
  const Tensor table = matrix.stride(1) == 1 ? matrix : contiguous(name, matrix, matrix.scalar_type());
  return look_up(name, table, 0, along(numbers, 0, 2), {.error = Error::Kind::Runtime});
}

// The product has the factors' compute type, and is transposed in memory if the sparse one is the second.
Tensor sparse_product(const char* name, const Tensor& a, const Tensor& b) {
  const bool is_flipped = a.layout() == at::kStrided;
  const Tensor& sparse = is_flipped ? b : a;
  const Tensor dense = is_flipped ? a.t() : b;
  const std::vector<Tensor> coordinates = coordinates_of(name, sparse);
  const Tensor sums = empty({sparse.size(is_flipped), dense.size(1)}, computed_as(dense.scalar_type()));
  const Lookup from = matrix_rows(name, dense, coordinates[!is_flipped]);
  const Lookup to = matrix_rows(name, sums, coordinates[is_flipped]);
  record_fill(name, sums, 0);
  Expression e(name, {sparse._nnz(), dense.size(1)}, sums.scalar_type());
  const Term row = e.gather(from);
  e.scatter(to, ReduceOp::Sum, row * e.load(along(stored_values(sparse), 0, 2)));
  e.record();
  return is_flipped ? sums.t() : sums;
}

const Decomposition sparse_mm("mm", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat2 = call.tensor(1);
  return is_sparse_product(self, mat2) &&
         call.returns(contiguous(call.name, sparse_product(call.name, self, mat2), self.scalar_type()));
});

const Decomposition sparse_mv("mv", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& vec = call.tensor(1);
  if (!is_plain(vec) || vec.dim() != 1 || !is_sparse_product(self, vec.unsqueeze(1))) return false;
  return call.returns(
      converted(call.name, sparse_product(call.name, self, vec.unsqueeze(1)), vec.scalar_type()).view(-1));
});

const Decomposition sparse_addmm("addmm", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat1 = call.tensor(1);
  const Tensor& mat2 = call.tensor(2);
  const c10::Scalar beta = call.scalar(3);
  const c10::Scalar alpha = call.scalar(4);
  if (!is_sparse_product(mat1, mat2) || !is_plain(self) || self.dtype() != mat1.dtype() ||
      !fits(beta, self.scalar_type()) || !fits(alpha, self.scalar_type()) ||
      !at::is_expandable_to(self.sizes(), {mat1.size(0), mat2.size(1)}))
    return false;
  const Tensor product = sparse_product(call.name, mat1, mat2);
  if (beta.equal(0) && alpha.equal(1)) return call.returns(contiguous(call.name, product, self.scalar_type()));
  return call.returns(evaluated(call.name, product.sizes(), self.scalar_type(), [&](Expression& e) {
    const Term scaled = e.load(product) * alpha.toDouble();
    return beta.equal(0) ? scaled : apply(Formula::AddScaled, scaled, e.load(self), beta.toDouble());
  }));
});

const Decomposition sampled_addmm("sparse_sampled_addmm", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat1 = call.tensor(1);
  const Tensor& mat2 = call.tensor(2);
  const c10::Scalar beta = call.scalar(3);
  const c10::Scalar alpha = call.scalar(4);
  const ScalarType dtype = self.scalar_type();
  if (self.layout() != at::kSparseCsr || !is_sparse_matrix(self) || !is_dense_matrix(mat1) || !is_dense_matrix(mat2) ||
      mat1.scalar_type() != dtype || mat2.scalar_type() != dtype || mat1.size(1) != mat2.size(0) ||
      self.size(0) != mat1.size(0) || self.size(1) != mat2.size(1) || !fits(beta, dtype) || !fits(alpha, dtype))
    return false;
  const std::vector<Tensor> coordinates = coordinates_of(call.name, self);
  const Lookup rows = matrix_rows(call.name, mat1, coordinates[0]);
  const Lookup columns = matrix_rows(call.name, mat2.t(), coordinates[1]);
  const Tensor dots = empty({self._nnz()}, computed_as(dtype));
  Expression e(call.name, {self._nnz(), mat1.size(1)}, dtype);
  e.reduce(along(dots, 0, 2), ReduceOp::Sum, e.gather(rows) * e.gather(columns));
  e.record();
  return call.returns(with_values(self, dots.mul(alpha).add(self.values(), beta)));
});

}  // namespace
}  // namespace singa::aten
