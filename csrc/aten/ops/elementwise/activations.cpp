// The activations that are more than one formula of the elementwise table.
#include "aten/native.h"

namespace singa::aten {
namespace {

using F = Formula;

const Native elu_backward("elu_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const c10::Scalar given_alpha = call.scalar(1);
  const c10::Scalar given_scale = call.scalar(2);
  const c10::Scalar given_input_scale = call.scalar(3);
  const bool is_result = call.flag(4);
  const Tensor& self_or_result = call.tensor(5);
  if (!alike_floats(grad_output, self_or_result) || !fits(given_alpha, at::kFloat) || !fits(given_scale, at::kFloat) ||
      !fits(given_input_scale, at::kFloat))
    return false;
  const double alpha = given_alpha.toDouble();
  const double scale = given_scale.toDouble();
  const double input_scale = given_input_scale.toDouble();
  if (is_result && alpha < 0) return false;
  const Tensor out = empty_beside({grad_output, self_or_result}, self_or_result.scalar_type());
  Expression e(call.name, self_or_result.sizes(), self_or_result.scalar_type());
  const Term value = e.load(self_or_result);
  const Term below = is_result ? value + alpha * scale : apply(F::Exp, value * input_scale) * (alpha * scale);
  e.store(out, e.load(grad_output) * apply(F::Where, apply(F::Le, value, 0), below * input_scale, scale));
  e.record();
  return call.returns(out);
});

// The second result is exp(-|self|), which the CPU's backward kernel reads.
const Native log_sigmoid("log_sigmoid_forward", [](Call& call) {
  const Tensor& self = call.tensor(0);
  if (!self.is_floating_point()) return false;
  const Tensor out = empty(self.sizes(), self.scalar_type());
  const Tensor buffer = empty(self.sizes(), self.scalar_type());
  Expression e(call.name, self.sizes(), self.scalar_type());
  const Term value = e.load(self);
  const Term power = apply(F::Exp, apply(F::Neg, apply(F::Abs, value)));
  e.store(buffer, power);
  e.store(out, apply(F::Min, value, 0) - apply(F::Log1p, power));
  e.record();
  return call.returns(out, buffer);
});

// Autograd sums the second result down to the weight's sizes.
const Native prelu_backward("_prelu_kernel_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const Tensor& weight = call.tensor(2);
  if (!alike_floats(grad_output, self) || weight.dtype() != self.dtype()) return false;
  const Tensor input_grad = empty_beside({self, weight, grad_output}, self.scalar_type());
  const Tensor weight_grad = empty_like(input_grad, self.scalar_type());
  Expression e(call.name, input_grad.sizes(), self.scalar_type());
  const Term dy = e.load(grad_output);
  const Term value = e.load(self);
  e.store(input_grad, apply(F::LeakyReluBackward, dy, value, e.load(weight)));
  e.store(weight_grad, apply(F::Where, apply(F::Gt, value, 0), 0, value * dy));
  e.record();
  return call.returns(input_grad, weight_grad);
});

bool has_halves(const Tensor& self, int64_t dim) {
  return self.is_floating_point() && self.dim() > 0 && self.numel() > 0 && self.size(dim) % 2 == 0;
}

const Native glu("glu", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t dim = call.integer(1);
  if (!has_halves(self, dim)) return false;
  const std::vector<Tensor> halves = self.chunk(2, dim);
  const Tensor out = empty_beside(halves, self.scalar_type());
  Expression e(call.name, out.sizes(), self.scalar_type());
  e.store(out, e.load(halves[0]) * apply(F::Sigmoid, e.load(halves[1])));
  e.record();
  return call.returns(out);
});

const Native glu_backward("glu_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const int64_t dim = call.integer(2);
  if (!has_halves(self, dim)) return false;
  const Tensor out = empty(self.sizes(), self.scalar_type());
  const std::vector<Tensor> halves = self.chunk(2, dim);
  const std::vector<Tensor> grads = out.chunk(2, dim);
  if (!alike_floats(grad_output, halves[0])) return false;
  Expression e(call.name, grad_output.sizes(), self.scalar_type());
  const Term dy = e.load(grad_output);
  const Term gate = apply(F::Sigmoid, e.load(halves[1]));
  e.store(grads[0], dy * gate);
  e.store(grads[1], apply(F::SigmoidBackward, dy * e.load(halves[0]), gate));
  e.record();
  return call.returns(out);
});

}  // namespace
}  // namespace singa::aten
