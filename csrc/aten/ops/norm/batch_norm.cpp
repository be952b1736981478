#include "aten/ops/norm/norms.h"
#include "aten/ops/reduction/moments.h"

namespace singa::aten {
namespace {

using F = Formula;

// Compiled graphs call the `legit` overloads, of which `no_stats` lacks the running statistics.
const Native batch_norm("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats", [](Call& call) {
  const bool has_stats = call.size() == 8;
  const size_t options = has_stats ? 5 : 3;
  const Tensor& input = call.tensor(0);
  const Tensor& weight = call.tensor(1);
  const Tensor& bias = call.tensor(2);
  const Tensor running_mean = has_stats ? call.tensor(3) : Tensor();
  const Tensor running_var = has_stats ? call.tensor(4) : Tensor();
  const bool training = call.flag(options);
  const double momentum = call.real(options + 1);
  const double eps = call.real(options + 2);
  if (input.dim() < 2 || running_mean.defined() != running_var.defined() || (!training && !running_mean.defined()))
    return false;
  const auto saved_dtype = parameter_dtype(input, {weight, bias, running_mean, running_var}, {input.size(1)});
  if (!saved_dtype) return false;
  const Channels channels(input);
  const ScalarType dtype = computed_as(input.scalar_type());
  const Tensor saved_mean = empty({training ? input.size(1) : 0}, *saved_dtype);
  const Tensor saved_invstd = empty(saved_mean.sizes(), *saved_dtype);
  const Tensor scale = empty(channels.sizes, dtype);
  const Moments moments =
      training ? record_moments(call.name, input, channels.sizes, dtype) : Moments{channels(running_mean), {}};

  Expression per_channel(call.name, channels.sizes, at::kDouble);
  const Term variance =
      training ? per_channel.load(moments.squares) / channels.count : per_channel.load(channels(running_var));
  const Term invstd = training ? inverse_deviation(variance, eps) : apply(F::Rsqrt, variance + eps);
  if (training) {
    per_channel.store(channels(saved_mean), per_channel.load(moments.mean));
    per_channel.store(channels(saved_invstd), invstd);
  }
  per_channel.store(scale, invstd * per_channel.load_or(channels(weight), 1));
  per_channel.record();

  if (training && running_mean.defined()) {
    const Tensor mean = channels(running_mean);
    const Tensor var = channels(running_var);
    Expression update(call.name, channels.sizes, at::kDouble);
    update.store(mean, update.load(moments.mean) * momentum + update.load(mean) * (1 - momentum));
    update.store(var,
                 update.load(moments.squares) / (channels.count - 1) * momentum + update.load(var) * (1 - momentum));
    update.record();
  }

  const Tensor out = empty(input.sizes(), input.scalar_type(), channels.format);
  Expression e(call.name, input.sizes(), dtype);
  e.store(out, apply(F::Normalize, e.load(input), e.load(moments.mean), e.load(scale), e.load_or(channels(bias), 0)));
  e.record();
  return call.returns(out, saved_mean, saved_invstd);
});

const Native batch_norm_backward("native_batch_norm_backward", [](Call& call) {
  const Tensor& grad_out = call.tensor(0);
  const Tensor& input = call.tensor(1);
  const Tensor& weight = call.tensor(2);
  const Tensor& running_mean = call.tensor(3);
  const Tensor& running_var = call.tensor(4);
  const Tensor& save_mean = call.tensor(5);
  const Tensor& save_invstd = call.tensor(6);
  const bool training = call.flag(7);
  const double eps = call.real(8);
  const c10::List<bool> output_mask = call[9].toBoolList();
  const Tensor& mean_vector = training ? save_mean : running_mean;
  const Tensor& invstd_or_var = training ? save_invstd : running_var;
  if (input.dim() < 2 || grad_out.sizes() != input.sizes() || grad_out.dtype() != input.dtype() ||
      !mean_vector.defined() || !invstd_or_var.defined())
    return false;
  const auto saved_dtype = parameter_dtype(input, {weight, mean_vector, invstd_or_var}, {input.size(1)});
  if (!saved_dtype) return false;
  const Channels channels(input);
  const ScalarType dtype = computed_as(input.scalar_type());
  const Tensor mean = channels(mean_vector);
  const Tensor total = empty(channels.sizes, dtype);
  const Tensor dot = empty(channels.sizes, dtype);
  Expression sums(call.name, input.sizes(), dtype);
  const Term dy = sums.load(grad_out);
  sums.reduce(total, ReduceOp::Sum, dy);
  sums.reduce(dot, ReduceOp::Sum, apply(F::CenteredProduct, sums.load(input), sums.load(mean), dy));
  sums.record();

  // dx = dy * scale + (x - mean) * slope + shift, where the last two terms exist only in training.
  const Tensor scale = empty(channels.sizes, dtype);
  const Tensor slope = empty(channels.sizes, dtype);
  const Tensor shift = empty(channels.sizes, dtype);
  const Tensor weight_grad = empty_if(output_mask[1], {input.size(1)}, *saved_dtype);
  const Tensor bias_grad = empty_if(output_mask[2], {input.size(1)}, *saved_dtype);
  Expression per_channel(call.name, channels.sizes, at::kDouble);
  const Term invstd = training ? per_channel.load(channels(invstd_or_var))
                               : apply(F::Rsqrt, per_channel.load(channels(invstd_or_var)) + eps);
  const Term factor = invstd * per_channel.load_or(channels(weight), 1);
  const Term projection = per_channel.load(dot) * invstd;
  const Term sum = per_channel.load(total);
  per_channel.store(channels(weight_grad), projection);
  per_channel.store(channels(bias_grad), sum);
  per_channel.store(scale, factor);
  per_channel.store(slope, projection * invstd * factor / -channels.count);
  per_channel.store(shift, sum * factor / -channels.count);
  per_channel.record();

  const Tensor input_grad = empty_if(output_mask[0], input.sizes(), input.scalar_type(), channels.format);
  Expression e(call.name, input.sizes(), dtype);
  if (training) {
    const Term correction = apply(F::Normalize, e.load(input), e.load(mean), e.load(slope), e.load(shift));
    e.store(input_grad, apply(F::AddScaled, correction, e.load(grad_out), e.load(scale)));
  } else {
    e.store(input_grad, e.load(grad_out) * e.load(scale));
  }
  e.record();
  return call.returns(input_grad, weight_grad, bias_grad);
});

}  // namespace
}  // namespace singa::aten
