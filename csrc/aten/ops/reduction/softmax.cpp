// Softmax and log-softmax, and their gradients.
#include "aten/native.h"
#include "aten/ops/reduction/long_rows.h"

namespace singa::aten {
namespace {

using F = Formula;

// A tensor for one value per row along `dim`.
Tensor per_row(const Tensor& self, int64_t dim) {
  at::DimVector sizes(self.sizes());
  if (!sizes.empty()) sizes[dim] = 1;
  return empty(sizes, computed_as(self.scalar_type()));
}

template <bool logarithm>
bool softmax(Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t given_dim = call.integer(1);
  const bool half_to_float = call.flag(2);
  if (!self.is_floating_point() || (half_to_float && !c10::isReducedFloatingType(self.scalar_type()))) return false;
  const ScalarType dtype = half_to_float ? at::kFloat : self.scalar_type();
  const int64_t dim = c10::maybe_wrap_dim(given_dim, self.dim());
  if (self.numel() == 0) return call.returns(empty(self.sizes(), dtype));
  if (is_float_like(self.scalar_type()) && dim == self.dim() - 1 && !(logarithm && streams_rows(self.size(dim)))) {
    const Tensor out = empty(self.sizes(), at::kFloat);
    record(call.name, {Op::Softmax, SoftmaxOptions{logarithm}}, {contiguous(call.name, self, at::kFloat)}, {out});
    return call.returns(converted(call.name, out, dtype));
  }
  const Tensor largest = per_row(self, dim);
  const Tensor total = per_row(self, dim);
  const Tensor out = empty(self.sizes(), dtype);
  Expression maxima(call.name, self.sizes(), self.scalar_type());
  Expression sums(call.name, self.sizes(), self.scalar_type());
  Expression e(call.name, self.sizes(), self.scalar_type());
  maxima.reduce(largest, ReduceOp::Max, maxima.load(self));
  maxima.record();
  sums.reduce(total, ReduceOp::Sum, apply(F::Exp, sums.load(self) - sums.load(largest)));
  sums.record();
  const Term shifted = e.load(self) - e.load(largest);
  e.store(out, logarithm ? shifted - apply(F::Log, e.load(total)) : apply(F::Exp, shifted) / e.load(total));
  e.record();
  return call.returns(out);
}

template <bool logarithm>
bool softmax_backward(Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& output = call.tensor(1);
  const int64_t dim = call.integer(2);
  const ScalarType input_dtype = call[3].toScalarType();  // narrower than the result after half_to_float
  if (!alike_floats(output, grad_output) ||
      (input_dtype != output.scalar_type() && computed_as(input_dtype) != output.scalar_type()))
    return false;
  const Tensor total = per_row(output, c10::maybe_wrap_dim(dim, output.dim()));
  const Tensor out = empty(output.sizes(), input_dtype);
  Expression sum(call.name, output.sizes(), output.scalar_type());
  Expression e(call.name, output.sizes(), output.scalar_type());
  sum.reduce(total, ReduceOp::Sum, logarithm ? sum.load(grad_output) : sum.load(grad_output) * sum.load(output));
  sum.record();
  e.store(out, logarithm ? apply(F::LogSoftmaxBackward, e.load(grad_output), e.load(output), e.load(total))
                         : apply(F::CenteredProduct, e.load(grad_output), e.load(total), e.load(output)));
  e.record();
  return call.returns(out);
}

const Native plain_softmax("_softmax", softmax<false>);
const Native plain_backward("_softmax_backward_data", softmax_backward<false>);
const Native log_softmax("_log_softmax", softmax<true>);
const Native log_backward("_log_softmax_backward_data", softmax_backward<true>);

}  // namespace
}  // namespace singa::aten
