// Triangular systems by substitution, in halves, so that nearly all of the work is matrix products. Linear attention
// with the delta rule solves a small one for each chunk of a sequence.
#include "aten/ops/matmul/multiply.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

// Each row costs a few kernels, so LAPACK wins on systems larger than this.
constexpr int64_t kMostUnknowns = 64;

// `a` and `b` are batches of matrices, and the solution goes to `x`.
void substitute(const char* name, const Tensor& a, const Tensor& b, const Tensor& x, bool upper, bool unitriangular) {
  const int64_t size = a.size(1);
  if (size == 1) return record_copy(name, x, unitriangular ? b : b.div(a));
  const int64_t known = size / 2, rest = size - known;
  const auto solved = [&](const Tensor& t, int64_t dim) { return sliced(t, dim, upper ? rest : 0, known); };
  const auto unsolved = [&](const Tensor& t, int64_t dim) { return sliced(t, dim, upper ? 0 : known, rest); };
  substitute(name, solved(solved(a, 1), 2), solved(b, 1), solved(x, 1), upper, unitriangular);
  const Tensor remaining = unsolved(b, 1).sub(multiply(name, solved(unsolved(a, 1), 2), solved(x, 1)));
  substitute(name, unsolved(unsolved(a, 1), 2), remaining, unsolved(x, 1), upper, unitriangular);
}

const Native solve_triangular("linalg_solve_triangular", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& right_side = call.tensor(1);
  const bool upper = call.flag(2);
  const bool left = call.flag(3);
  const bool unitriangular = call.flag(4);
  const ScalarType dtype = self.scalar_type();
  if ((dtype != at::kFloat && dtype != at::kDouble) || right_side.scalar_type() != dtype || self.dim() < 2 ||
      right_side.dim() != self.dim() || right_side.numel() == 0 || !engine().supports(Op::MatMul, *dtype_of(dtype)))
    return false;
  if (self.dim() == 2 && may_prefer_fallback()) return false;  // only a batch repays the kernels
  // x a = b is the transpose of a^T x^T = b^T.
  const Tensor a = left ? self : self.mT();
  const Tensor b = left ? right_side : right_side.mT();
  const int64_t size = a.size(-1);
  if (a.size(-2) != size || size > kMostUnknowns || a.sizes().slice(0, a.dim() - 1) != b.sizes().slice(0, b.dim() - 1))
    return false;
  const Tensor x = empty(b.sizes(), dtype);
  const at::DimVector sizes{-1, size, b.size(-1)};
  substitute(call.name, a.reshape({-1, size, size}), b.reshape(sizes), x.view(sizes), upper == left, unitriangular);
  // LAPACK's result is in column-major order.
  return call.returns((left ? contiguous(call.name, x.mT(), dtype) : x).mT());
});

}  // namespace
}  // namespace singa::aten
