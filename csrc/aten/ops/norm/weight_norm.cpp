// Weight normalisation, w = g * v / |v|, with a norm for each index of the first or the last dimension.
#include "aten/native.h"

namespace singa::aten {
namespace {

// The norms' sizes, shaped to broadcast against `v`. Empty if our kernels do not take the call.
at::DimVector norm_sizes(const Tensor& v, const Tensor& g, int64_t dim) {
  if (!v.is_floating_point() || g.dtype() != v.dtype() || v.dim() == 0 || v.numel() == 0 || !v.is_contiguous() ||
      !g.is_contiguous() || (dim != 0 && dim != v.dim() - 1) || g.numel() != v.size(dim))
    return {};
  at::DimVector sizes(v.dim(), 1);
  sizes[dim] = v.size(dim);
  return sizes;
}

Tensor sum_of_products(const char* name, const Tensor& a, const Tensor& b, IntArrayRef sizes) {
  Tensor sums = empty(sizes, computed_as(a.scalar_type()));
  Expression e(name, a.sizes(), a.scalar_type());
  e.reduce(sums, ReduceOp::Sum, e.load(a) * e.load(b));
  e.record();
  return sums;
}

const Native weight_norm("_weight_norm_interface", [](Call& call) {
  const Tensor& v = call.tensor(0);
  const Tensor& g = call.tensor(1);
  const at::DimVector sizes = norm_sizes(v, g, call.integer(2));
  if (sizes.empty()) return false;
  const Tensor norms = sum_of_products(call.name, v, v, sizes).sqrt();
  const Tensor scales = reshaped(g, sizes).div(norms);
  const Tensor w =
      evaluated(call.name, v.sizes(), v.scalar_type(), [&](Expression& e) { return e.load(v) * e.load(scales); });
  return call.returns(w, norms.view(g.sizes()));
});

const Native weight_norm_backward("_weight_norm_interface_backward", [](Call& call) {
  const Tensor& grad_w = call.tensor(0);
  const Tensor& v = call.tensor(1);
  const Tensor& g = call.tensor(2);
  const Tensor& saved_norms = call.tensor(3);
  const at::DimVector sizes = norm_sizes(v, g, call.integer(4));
  if (sizes.empty() || !alike_floats(v, grad_w) || !saved_norms.is_contiguous() || saved_norms.numel() != g.numel())
    return false;
  const Tensor norms = reshaped(saved_norms, sizes);
  const Tensor grad_g = sum_of_products(call.name, grad_w, v, sizes).div(norms);
  const Tensor scales = reshaped(g, sizes).div(norms);
  const Tensor projections = grad_g.div(norms);
  const Tensor grad_v = evaluated(call.name, v.sizes(), v.scalar_type(), [&](Expression& e) {
    return apply(Formula::SubScaled, e.load(grad_w), e.load(v), e.load(projections)) * e.load(scales);
  });
  return call.returns(grad_v, converted(call.name, grad_g, g.scalar_type()).view(g.sizes()));
});

}  // namespace
}  // namespace singa::aten
