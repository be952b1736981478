// The steps of nn.SyncBatchNorm, between which the ranks exchange statistics. PyTorch has no CPU kernels for them
// to fall back on, so wrong arguments are refused here.
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include "aten/ops/norm/norms.h"
#include "aten/ops/reduction/moments.h"

namespace singa::aten {
namespace {

using F = Formula;

Channels checked_channels(const char* name, const Tensor& input, c10::ArrayRef<Tensor> vectors) {
  TORCH_CHECK(input.is_floating_point() && input.dim() >= 2 && input.size(1) > 0, name,
              ": expected a floating-point input with channels, and got ", input.scalar_type(), " of sizes ",
              input.sizes());
  for (const Tensor& vector : vectors) {
    TORCH_CHECK(!vector.defined() || (vector.is_floating_point() && vector.sizes() == input.sizes().slice(1, 1)), name,
                ": expected one float for each of ", input.size(1), " channels, and got ", vector.scalar_type(),
                " of sizes ", vector.sizes());
  }
  return Channels(input);
}

void check_gradient(const char* name, const Tensor& grad_out, const Tensor& input) {
  TORCH_CHECK(grad_out.sizes() == input.sizes(), name, ": the gradient has sizes ", grad_out.sizes(), " and the input ",
              input.sizes());
}

const Native stats("batch_norm_stats", [](Call& call) {
  const Tensor& input = call.tensor(0);
  const double eps = call.real(1);
  const Channels channels = checked_channels(call.name, input, {});
  TORCH_CHECK(input.numel() > 0, call.name, ": the input has no elements");
  const ScalarType dtype = computed_as(input.scalar_type());
  const Moments moments = record_moments(call.name, input, channels.sizes, dtype);
  const Tensor invstd = empty({input.size(1)}, dtype);
  Expression e(call.name, channels.sizes, at::kDouble);
  e.store(channels(invstd), inverse_deviation(e.load(moments.squares) / channels.count, eps));
  e.record();
  return call.returns(moments.mean.view(-1), invstd);
});

// Joins the statistics of the ranks, one in each row. A rank with a count of zero takes no part.
const Native gather_stats("batch_norm_gather_stats batch_norm_gather_stats_with_counts", [](Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor& means = call.tensor(1);
  const Tensor& invstds = call.tensor(2);
  const Tensor& running_mean = call.tensor(3);
  const Tensor& running_var = call.tensor(4);
  const double momentum = call.real(5);
  const double eps = call.real(6);
  const c10::IValue& count_or_counts = call[7];
  checked_channels(call.name, input, {running_mean, running_var});
  TORCH_CHECK(means.dim() == 2 && means.size(1) == input.size(1) && invstds.sizes() == means.sizes(), call.name,
              ": expected statistics with a row for each rank and ", input.size(1), " columns, and got sizes ",
              means.sizes(), " and ", invstds.sizes());
  const int64_t ranks = means.size(0);
  const Tensor given = count_or_counts.isTensor() ? count_or_counts.toTensor()
                                                  : empty({ranks}, at::kLong).fill_(count_or_counts.toInt());
  TORCH_CHECK(given.numel() == ranks, call.name, ": expected ", ranks, " counts, and got ", given.numel());
  const Tensor counts = given.to(at::kDouble).reshape({ranks, 1});
  const Tensor count = counts.sum();
  const Tensor mean = means.mul(counts).sum(0).div(count);

  const Tensor squares = empty(mean.sizes(), at::kDouble);
  Expression sum(call.name, means.sizes(), at::kDouble);
  const Term invstd_of_rank = sum.load(invstds);
  const Term within = apply(F::Where, invstd_of_rank, apply(F::InverseSquare, invstd_of_rank) - eps, 0);
  const Term between = apply(F::SquaredDifference, sum.load(means), sum.load(mean));
  sum.reduce(squares.unsqueeze(0), ReduceOp::Sum, (apply(F::Relu, within) + between) * sum.load(counts));
  sum.record();

  const ScalarType dtype = computed_as(input.scalar_type());
  const Tensor invstd = empty(mean.sizes(), dtype);
  Expression e(call.name, mean.sizes(), at::kDouble);
  const auto update = [&](const Tensor& running, Term value) {
    if (running.defined()) e.store(running, value * momentum + e.load(running) * (1 - momentum));
  };
  e.store(invstd, inverse_deviation(e.load(squares) / e.load(count), eps));
  update(running_mean, e.load(mean));
  update(running_var, e.load(squares) / (e.load(count) - 1));
  e.record();
  return call.returns(converted(call.name, mean, dtype), invstd);
});

const Native normalize("batch_norm_elemt batch_norm_elemt.out", [](Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor& weight = call.tensor(1);
  const Tensor& bias = call.tensor(2);
  const Tensor& mean = call.tensor(3);
  const Tensor& invstd = call.tensor(4);
  const Tensor given_out = call.size() > 6 ? call.tensor(6) : Tensor();
  const Channels channels = checked_channels(call.name, input, {weight, bias, mean, invstd});
  const Tensor out = given_out.defined() ? given_out : empty(input.sizes(), input.scalar_type(), channels.format);
  at::native::resize_output(out, input.sizes());
  at::assert_no_internal_overlap(out);
  Expression e(call.name, input.sizes(), input.scalar_type());
  const Term scale = e.load(channels(invstd)) * e.load_or(channels(weight), 1);
  e.store(out, apply(F::Normalize, e.load(input), e.load(channels(mean)), scale, e.load_or(channels(bias), 0)));
  e.record();
  return call.returns(out);
});

const Native backward_reduce("batch_norm_backward_reduce", [](Call& call) {
  const Tensor& grad_out = call.tensor(0);
  const Tensor& input = call.tensor(1);
  const Tensor& mean = call.tensor(2);
  const Tensor& invstd = call.tensor(3);
  const Tensor& weight = call.tensor(4);
  const bool input_g = call.flag(5);
  const bool weight_g = call.flag(6);
  const bool bias_g = call.flag(7);
  const Channels channels = checked_channels(call.name, input, {mean, invstd, weight});
  check_gradient(call.name, grad_out, input);
  const ScalarType dtype = computed_as(input.scalar_type());
  const Tensor sum_dy = empty(mean.sizes(), dtype);
  const Tensor sum_dy_xmu = empty(mean.sizes(), dtype);
  Expression sums(call.name, input.sizes(), dtype);
  const Term dy = sums.load(grad_out);
  sums.reduce(channels(sum_dy), ReduceOp::Sum, dy);
  sums.reduce(channels(sum_dy_xmu), ReduceOp::Sum,
              apply(F::CenteredProduct, sums.load(input), sums.load(channels(mean)), dy));
  sums.record();

  const ScalarType of_parameters = weight.defined() ? weight.scalar_type() : dtype;
  const Tensor weight_grad = empty_if(weight_g, mean.sizes(), of_parameters);
  const Tensor bias_grad = empty_if(bias_g, mean.sizes(), of_parameters);
  Expression e(call.name, mean.sizes(), dtype);
  e.store(weight_grad, e.load(sum_dy_xmu) * e.load(invstd));
  e.store(bias_grad, e.load(sum_dy));
  e.record();
  return call.returns(input_g ? sum_dy : Tensor(), input_g ? sum_dy_xmu : Tensor(), weight_grad, bias_grad);
});

const Native backward_normalize("batch_norm_backward_elemt", [](Call& call) {
  const Tensor& grad_out = call.tensor(0);
  const Tensor& input = call.tensor(1);
  const Tensor& mean = call.tensor(2);
  const Tensor& invstd = call.tensor(3);
  const Tensor& weight = call.tensor(4);
  const Tensor& sum_dy = call.tensor(5);
  const Tensor& sum_dy_xmu = call.tensor(6);
  const Tensor& counts = call.tensor(7);
  const Channels channels = checked_channels(call.name, input, {mean, invstd, weight, sum_dy, sum_dy_xmu});
  check_gradient(call.name, grad_out, input);

  // dx = dy * scale + (x - mean) * slope + shift
  const ScalarType dtype = computed_as(input.scalar_type());
  const Tensor scale = empty(channels.sizes, dtype);
  const Tensor slope = empty(channels.sizes, dtype);
  const Tensor shift = empty(channels.sizes, dtype);
  Expression per_channel(call.name, channels.sizes, at::kDouble);
  const Term inverse = per_channel.load(channels(invstd));
  const Term factor = inverse * per_channel.load_or(channels(weight), 1);
  const Term share = 0 - factor / per_channel.load(counts.sum());
  per_channel.store(scale, factor);
  per_channel.store(slope, per_channel.load(channels(sum_dy_xmu)) * inverse * inverse * share);
  per_channel.store(shift, per_channel.load(channels(sum_dy)) * share);
  per_channel.record();

  const Tensor out = empty(input.sizes(), input.scalar_type(), channels.format);
  Expression e(call.name, input.sizes(), dtype);
  const Term correction = apply(F::Normalize, e.load(input), e.load(channels(mean)), e.load(slope), e.load(shift));
  e.store(out, apply(F::AddScaled, correction, e.load(grad_out), e.load(scale)));
  e.record();
  return call.returns(out);
});

}  // namespace
}  // namespace singa::aten
