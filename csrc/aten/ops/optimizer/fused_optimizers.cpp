// The steps of Adam, AdamW, SGD and Adagrad with fused=True. Each parameter takes one program, in place.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include "aten/native.h"
#include "graph/runtime/buffer.h"

namespace singa::aten {
namespace {

using F = Formula;
using TensorList = std::vector<Tensor>;

// Whether the list has a tensor like each parameter, which can be updated in place.
bool matches(const TensorList& list, const TensorList& params) {
  return std::ranges::equal(list, params, [](const Tensor& tensor, const Tensor& param) {
    return tensor.is_privateuseone() && alike_floats(param, tensor) &&
           at::has_internal_overlap(tensor) != at::MemOverlap::Yes;
  });
}

bool is_one_number(const c10::IValue& value) { return !value.isTensor() || value.toTensor().numel() == 1; }

bool has_steps(const TensorList& steps, const TensorList& params) {
  return steps.size() == params.size() && std::ranges::all_of(steps, is_one_number);
}

// A number, or a tensor of one element on either device.
Term number_term(Expression& e, const c10::IValue& value) {
  if (!value.isTensor()) return e.constant(value.toScalar());
  const Tensor& tensor = value.toTensor();
  return tensor.is_cpu() ? e.constant(at::native::_local_scalar_dense_cpu(tensor)) : e.load(reshaped(tensor, {}));
}

// The arguments that all of these ops share.
struct StepOptions {
  StepOptions(const Call& call, size_t maximize_position)
      : name(call.name),
        maximize(call.flag(maximize_position)),
        grad_scale(call[call.size() - 2]),
        found_inf(call[call.size() - 1]) {}

  bool valid() const { return is_one_number(grad_scale) && is_one_number(found_inf); }

  // An error in this step must be raised before a gradient scaler goes on to update its scale, which would then fail
  // too.
  void raise_pending_errors() const {
    if (found_inf.isTensor() && found_inf.toTensor().defined()) buffer::flush("optimizer_step");
  }

  const char* name;
  bool maximize;
  const c10::IValue& grad_scale;
  const c10::IValue& found_inf;
};

// One parameter's program. If a gradient scaler has found an infinity, every tensor keeps its value.
class ParameterUpdate {
 public:
  ParameterUpdate(const StepOptions& options, const Tensor& param)
      : e(options.name, param.sizes(), param.scalar_type()), options_(options) {}

  // The gradient is also unscaled in place.
  Term gradient(const Tensor& grad) {
    Term value = e.load(grad);
    if (is_given(options_.grad_scale)) set(grad, value = value / number_term(e, options_.grad_scale));
    return options_.maximize ? apply(F::Neg, value) : value;
  }

  void set(const Tensor& tensor, Term value) {
    if (is_given(options_.found_inf))
      value = apply(F::Where, apply(F::Eq, number_term(e, options_.found_inf), 1), e.load(tensor), value);
    stores_.push_back({&tensor, value});
  }

  void record() {
    for (const auto& [tensor, value] : stores_) e.store(*tensor, value);
    e.record();
  }

  Expression e;

 private:
  static bool is_given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

  const StepOptions& options_;
  c10::SmallVector<std::pair<const Tensor*, Term>, 5> stores_;
};

// 1 - beta^step, without the rare formula for a power.
Term bias_correction(Term step, double beta) {
  return beta > 0 ? apply(F::Neg, apply(F::Expm1, step * std::log(beta))) : apply(F::Ne, step, 0);
}

template <bool decouples_decay>
bool fused_adam(Call& call) {
  const TensorList params = call[0].toTensorVector();
  const TensorList grads = call[1].toTensorVector();
  const TensorList exp_avgs = call[2].toTensorVector();
  const TensorList exp_avg_sqs = call[3].toTensorVector();
  const TensorList max_exp_avg_sqs = call[4].toTensorVector();
  const TensorList state_steps = call[5].toTensorVector();
  const c10::IValue& lr = call[6];
  const double beta1 = call.real(7);
  const double beta2 = call.real(8);
  const double weight_decay = call.real(9);
  const double eps = call.real(10);
  const bool amsgrad = call.flag(11);
  const StepOptions options(call, 12);
  if (!options.valid() || !is_one_number(lr) || !matches(params, params) || !matches(grads, params) ||
      !matches(exp_avgs, params) || !matches(exp_avg_sqs, params) || !has_steps(state_steps, params) ||
      !(amsgrad ? matches(max_exp_avg_sqs, params) : max_exp_avg_sqs.empty()) || !(beta1 >= 0 && beta2 >= 0))
    return false;
  options.raise_pending_errors();
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor step_size = empty({}, computed_as(params[i].scalar_type()));
    const Tensor correction = empty({}, step_size.scalar_type());
    Expression numbers(call.name, {}, at::kDouble);
    const Term step = number_term(numbers, state_steps[i]);
    numbers.store(step_size, number_term(numbers, lr) / bias_correction(step, beta1));
    numbers.store(correction, apply(F::Rsqrt, bias_correction(step, beta2)));
    numbers.record();

    ParameterUpdate update(options, params[i]);
    Expression& e = update.e;
    Term param = e.load(params[i]);
    Term grad = update.gradient(grads[i]);
    if (weight_decay != 0 && !decouples_decay) grad = apply(F::AddScaled, grad, param, weight_decay);
    if (weight_decay != 0 && decouples_decay)
      param =
          lr.isTensor() ? param * (1 - number_term(e, lr) * weight_decay) : param * (1 - lr.toDouble() * weight_decay);
    const Term average = apply(F::Lerp, e.load(exp_avgs[i]), grad, 1 - beta1);
    Term square = apply(F::AddMul, e.load(exp_avg_sqs[i]) * beta2, grad, grad, 1 - beta2);
    update.set(exp_avgs[i], average);
    update.set(exp_avg_sqs[i], square);
    if (amsgrad) update.set(max_exp_avg_sqs[i], square = apply(F::Max, e.load(max_exp_avg_sqs[i]), square));
    const Term denominator = apply(F::AddScaled, e.constant(eps), apply(F::Sqrt, square), e.load(correction));
    update.set(params[i], apply(F::SubScaled, param, average / denominator, e.load(step_size)));
    update.record();
  }
  return true;
}

const Native adam("_fused_adam_ _fused_adam_.tensor_lr", fused_adam<false>, Accepts::HostScalars);
const Native adamw("_fused_adamw_ _fused_adamw_.tensor_lr", fused_adam<true>, Accepts::HostScalars);

bool fused_sgd(Call& call) {
  const TensorList params = call[0].toTensorVector();
  const TensorList grads = call[1].toTensorVector();
  const TensorList momentum_buffers = call[2].toTensorVector();
  const double weight_decay = call.real(3);
  const double momentum = call.real(4);
  const c10::IValue& lr = call[5];
  const double dampening = call.real(6);
  const bool nesterov = call.flag(7);
  const bool is_first_step = call.flag(9);
  const StepOptions options(call, 8);
  if (!options.valid() || !is_one_number(lr) || !matches(params, params) || !matches(grads, params) ||
      !(momentum != 0 ? matches(momentum_buffers, params) : momentum_buffers.empty()))
    return false;
  options.raise_pending_errors();
  for (size_t i = 0; i < params.size(); ++i) {
    ParameterUpdate update(options, params[i]);
    Expression& e = update.e;
    const Term param = e.load(params[i]);
    Term grad = update.gradient(grads[i]);
    if (weight_decay != 0) grad = apply(F::AddScaled, grad, param, weight_decay);
    if (momentum != 0) {
      const Term velocity =
          is_first_step ? grad : apply(F::AddScaled, e.load(momentum_buffers[i]) * momentum, grad, 1 - dampening);
      update.set(momentum_buffers[i], velocity);
      grad = nesterov ? apply(F::AddScaled, grad, velocity, momentum) : velocity;
    }
    update.set(params[i], apply(F::SubScaled, param, grad, number_term(e, lr)));
    update.record();
  }
  return true;
}

const Native sgd("_fused_sgd_ _fused_sgd_.tensor_lr", fused_sgd, Accepts::HostScalars);

bool fused_adagrad(Call& call) {
  const TensorList params = call[0].toTensorVector();
  const TensorList grads = call[1].toTensorVector();
  const TensorList state_sums = call[2].toTensorVector();
  const TensorList state_steps = call[3].toTensorVector();
  const c10::IValue& lr = call[4];
  const double lr_decay = call.real(5);
  const double weight_decay = call.real(6);
  const double eps = call.real(7);
  const StepOptions options(call, 8);
  if (!options.valid() || !is_one_number(lr) || !matches(params, params) || !matches(grads, params) ||
      !matches(state_sums, params) || !has_steps(state_steps, params))
    return false;
  options.raise_pending_errors();
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor rate = evaluated(call.name, {}, at::kDouble, [&](Expression& e) {
      return number_term(e, lr) / ((number_term(e, state_steps[i]) - 1) * lr_decay + 1);
    });
    ParameterUpdate update(options, params[i]);
    Expression& e = update.e;
    const Term param = e.load(params[i]);
    Term grad = update.gradient(grads[i]);
    if (weight_decay != 0) grad = apply(F::AddScaled, grad, param, weight_decay);
    const Term sum = apply(F::AddScaled, e.load(state_sums[i]), grad, grad);
    update.set(state_sums[i], sum);
    update.set(params[i], apply(F::SubScaled, param, grad / (apply(F::Sqrt, sum) + eps), e.load(rate)));
    update.record();
  }
  return true;
}

const Native adagrad("_fused_adagrad_ _fused_adagrad_.tensor_lr", fused_adagrad, Accepts::HostScalars);

}  // namespace
}  // namespace singa::aten
