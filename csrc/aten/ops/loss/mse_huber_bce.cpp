// Losses that compare each element with its target. PyTorch composes the others of ops that we have.
#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>

#include "aten/native.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;

// `each(e)` gives the loss of each element, and `unreduced()` allocates the result for when there is no reduction.
bool record_loss(Call& call, const Tensor& self, int64_t reduction, const auto& unreduced, const auto& each) {
  const bool reduces = reduction != at::Reduction::None;
  const Tensor out = reduces ? empty({}, computed_as(self.scalar_type())) : unreduced();
  Expression e(call.name, self.sizes(), self.scalar_type());
  reduces ? e.reduce(out, ReduceOp::Sum, each(e)) : e.store(out, each(e));
  e.record();
  return call.returns(
      converted(call.name, reduction == at::Reduction::Mean ? out.div(self.numel()) : out, self.scalar_type()));
}

// `slope(e)` gives the derivative of each element's loss.
bool record_gradient(Call& call, const Tensor& grad_output, const Tensor& self, int64_t reduction, const Tensor& out,
                     const auto& slope) {
  Expression e(call.name, self.sizes(), self.scalar_type());
  const Term each = slope(e);
  e.store(out, (reduction == at::Reduction::Mean ? each * (1.0 / self.numel()) : each) * e.load(grad_output));
  e.record();
  return call.returns(out);
}

bool takes_gradient(const Tensor& grad_output, const Tensor& self, const Tensor& target) {
  return alike_floats(self, target) && grad_output.dtype() == self.dtype() &&
         (grad_output.dim() == 0 || grad_output.sizes() == self.sizes());
}

// Huber's loss is quadratic up to a width, `delta`, and linear beyond. Smooth L1 calls it `beta`, and divides by it.
enum class Distance { Squared, Huber, SmoothL1 };

template <Distance kind>
bool distance(Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& target = call.tensor(1);
  const int64_t reduction = call.integer(2);
  const double width = kind == Distance::Squared ? 1 : call.real(3);
  if (!alike_floats(self, target) || !(width > 0)) return false;
  const auto unreduced = [&] { return empty_beside({self, target}, self.scalar_type()); };
  return record_loss(call, self, reduction, unreduced, [&](Expression& e) {
    if (kind == Distance::Squared) return apply(F::SquaredDifference, e.load(self), e.load(target));
    const Term size = apply(F::Abs, e.load(self) - e.load(target));
    const Term inner = apply(F::Min, size, width);
    return apply(F::AddScaled, size, inner, -0.5) * (kind == Distance::Huber ? inner : inner / width);
  });
}

template <Distance kind>
bool distance_backward(Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const Tensor& target = call.tensor(2);
  const int64_t reduction = call.integer(3);
  const double width = kind == Distance::Squared ? 1 : call.real(4);
  if (!takes_gradient(grad_output, self, target) || !(width > 0)) return false;
  return record_gradient(call, grad_output, self, reduction, empty(self.sizes(), self.scalar_type()),
                         [&](Expression& e) {
                           if (kind == Distance::Squared)
                             return apply(F::CenteredProduct, e.load(self), e.load(target), 2);
                           const Term clamped = apply(F::Clamp, e.load(self) - e.load(target), -width, width);
                           return kind == Distance::Huber ? clamped : clamped / width;
                         });
}

const Native mse("mse_loss", distance<Distance::Squared>);
const Native mse_backward("mse_loss_backward", distance_backward<Distance::Squared>);
const Native huber("huber_loss", distance<Distance::Huber>);
const Native huber_backward("huber_loss_backward", distance_backward<Distance::Huber>);
const Native smooth_l1("smooth_l1_loss", distance<Distance::SmoothL1>);
const Native smooth_l1_backward("smooth_l1_loss_backward", distance_backward<Distance::SmoothL1>);

// Loads the tensor, and records a check that raises the message unless all of it is within [0, 1].
Term probabilities(Expression& e, const char* name, const Tensor& self, const char* message) {
  const Tensor wrong = empty({}, at::kBool);
  Expression check(name, self.sizes(), self.scalar_type());
  const Term value = check.load(self);
  check.reduce(wrong, ReduceOp::Max, check.cast(apply(F::Ne, apply(F::Clamp, value, 0, 1), value), at::kBool));
  check.record();
  return e.load(self) + e.load(zero_unless(name, wrong, message));
}

constexpr const char* kBadInput = "all elements of input should be between 0 and 1";
constexpr const char* kBadTarget = "all elements of target should be between 0 and 1";

bool takes_weight(const Tensor& weight, const Tensor& self) {
  return self.numel() > 0 &&
         (!weight.defined() || (weight.dtype() == self.dtype() && at::is_expandable_to(weight.sizes(), self.sizes())));
}

const Native binary("binary_cross_entropy", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& target = call.tensor(1);
  const Tensor& weight = call.tensor(2);
  const int64_t reduction = call.integer(3);
  if (!alike_floats(self, target) || !takes_weight(weight, self)) return false;
  const auto unreduced = [&] { return empty_like(self, self.scalar_type()); };
  return record_loss(call, self, reduction, unreduced, [&](Expression& e) {
    constexpr double kLeastLog = -100;
    const Term p = probabilities(e, call.name, self, kBadInput);
    const Term t = probabilities(e, call.name, target, kBadTarget);
    const Term miss = (t - 1) * apply(F::Max, apply(F::Log1p, apply(F::Neg, p)), kLeastLog);
    return (miss - t * apply(F::Max, apply(F::Log, p), kLeastLog)) * e.load_or(weight, 1);
  });
});

// This checks the probabilities again, so that no weight is updated after a loss that failed its check.
const Native binary_backward("binary_cross_entropy_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const Tensor& target = call.tensor(2);
  const Tensor& weight = call.tensor(3);
  const int64_t reduction = call.integer(4);
  if (!takes_gradient(grad_output, self, target) || !takes_weight(weight, self)) return false;
  return record_gradient(call, grad_output, self, reduction, empty_like(self, self.scalar_type()), [&](Expression& e) {
    constexpr float kLeastVariance = 1e-12f;
    const Term p = probabilities(e, call.name, self, kBadInput);
    const Term t = probabilities(e, call.name, target, kBadTarget);
    return (p - t) / apply(F::Max, (1 - p) * p, kLeastVariance) * e.load_or(weight, 1);
  });
});

}  // namespace
}  // namespace singa::aten
