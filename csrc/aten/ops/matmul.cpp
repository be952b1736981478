// Matrix products. The 16-bit floats are multiplied and summed as float, and rounded once.
#include <ATen/ExpandUtils.h>

#include "aten/native.h"
#include "aten/ops/products.h"

namespace singa::aten {
namespace {

bool multipliable(const Tensor& a, const Tensor& b, int64_t rank) {
  return a.dim() == rank && b.dim() == rank && a.dtype() == b.dtype() && is_float_like(a.scalar_type()) &&
         a.size(-1) == b.size(-2) && (rank == 2 || a.size(0) == b.size(0));
}

// As float.
Tensor multiply(const char* name, const Tensor& a, const Tensor& b, const Tensor& bias = {}) {
  at::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  const Tensor out = empty(sizes, at::kFloat);
  if (a.numel() > 0 && b.numel() > 0) {
    record(name, operation(Op::MatMul, Product{allows_tf32(at::Float32Op::MATMUL)}),
           {a, b, contiguous(name, bias, at::kFloat)}, {out});
  } else {
    bias.defined() ? record_copy(name, out, bias) : record_fill(name, out, 0);
  }
  return out;
}

template <int64_t rank>
bool plain_product(Call& call) {
  const Tensor a = call.tensor(0), b = call.tensor(1);
  return multipliable(a, b, rank) && call.returns(converted(call.name, multiply(call.name, a, b), a.scalar_type()));
}

template <int64_t rank>
bool add_product(Call& call) {
  const Tensor addend = call.tensor(0), a = call.tensor(1), b = call.tensor(2);
  if (!multipliable(a, b, rank) || addend.dtype() != a.dtype() || !fits(call.scalar(3), at::kFloat) ||
      !fits(call.scalar(4), at::kFloat))
    return false;
  at::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  const double beta = call.scalar(3).toDouble(), alpha = call.scalar(4).toDouble();
  if (!at::is_expandable_to(addend.sizes(), sizes) || alpha == 0) return false;
  if (beta == 1 && alpha == 1 && addend.dim() == 1 && addend.size(0) == sizes.back()) {
    return call.returns(converted(call.name, multiply(call.name, a, b, addend), a.scalar_type()));
  }
  const Tensor out = empty(sizes, a.scalar_type());
  Expression e(call.name, sizes, at::kFloat);
  const Term scaled = e.load(multiply(call.name, a, b)) * alpha;
  e.store(out, beta == 0 ? scaled : apply(Formula::AddScaled, scaled, e.load(addend), beta));  // zero hides even NaN
  e.record();
  return call.returns(out);
}

const Native mm("mm", plain_product<2>), bmm("bmm", plain_product<3>), addmm("addmm", add_product<2>),
    baddbmm("baddbmm", add_product<3>);

const Native mv("mv", [](Call& call) {
  const Tensor a = call.tensor(0), b = call.tensor(1);
  if (b.dim() != 1 || !multipliable(a, b.unsqueeze(1), 2)) return false;
  return call.returns(converted(call.name, multiply(call.name, a, b.unsqueeze(1)), a.scalar_type()).squeeze(1));
});

const Native dot("dot", [](Call& call) {
  const Tensor a = call.tensor(0), b = call.tensor(1);
  if (a.dim() != 1 || a.sizes() != b.sizes() || a.dtype() != b.dtype() || a.scalar_type() == at::kBool) return false;
  const Tensor out = empty({}, a.scalar_type());
  Expression e(call.name, a.sizes(), a.scalar_type());
  e.fold(out, Fold::Sum, e.load(a) * e.load(b));
  e.record();
  return call.returns(out);
});

}  // namespace
}  // namespace singa::aten
