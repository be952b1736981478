#include "aten/ops/norm/norms.h"

namespace singa::aten {
namespace {

using F = Formula;

// The input is reduced by channel, which suits any memory format, and the channels' sums are then added by group.
struct Groups {
  Groups(const Tensor& input, int64_t batch, int64_t channels, int64_t pixels, int64_t groups) : image(input.dim(), 1) {
    valid = input.dim() >= 2 && is_float_like(input.scalar_type()) && input.size(0) == batch &&
            input.size(1) == channels && groups > 0 && channels % groups == 0 &&
            input.numel() == batch * channels * pixels;
    if (!valid) return;
    image[0] = batch;
    image[1] = channels;
    sizes = {batch, groups, channels / groups};
    count = static_cast<double>(pixels * sizes[2]);
  }

  Tensor per_channel(ScalarType dtype) const { return empty(sizes, dtype); }
  Tensor per_group(ScalarType dtype) const { return empty({sizes[0], sizes[1], 1}, dtype); }
  Tensor parameter(const Tensor& vector) const { return vector.defined() ? vector.view({sizes[1], sizes[2]}) : vector; }

  bool valid;
  at::DimVector image;  // [N, C, 1, ...], which broadcasts against the input
  at::DimVector sizes;  // [N, groups, channels of a group]
  double count = 0;     // of a group's elements
};

const Native group_norm("native_group_norm", [](Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor& weight = call.tensor(1);
  const Tensor& bias = call.tensor(2);
  const int64_t N = call.integer(3);
  const int64_t C = call.integer(4);
  const int64_t HxW = call.integer(5);
  const int64_t group = call.integer(6);
  const double eps = call.real(7);
  const Groups g(input, N, C, HxW, group);
  const auto saved_dtype = g.valid ? parameter_dtype(input, {weight, bias}, {input.size(1)}) : std::nullopt;
  if (!saved_dtype) return false;
  const Tensor totals = g.per_channel(at::kDouble);
  const Tensor squares = g.per_channel(at::kDouble);
  Expression sums(call.name, input.sizes(), at::kFloat);
  Expression joined(call.name, g.sizes, at::kDouble);
  const Term value = sums.load(input);
  sums.reduce(totals.view(g.image), ReduceOp::Sum, value);
  sums.reduce(squares.view(g.image), ReduceOp::Squares, value);
  sums.record();
  const Tensor mean = g.per_group(at::kDouble);
  const Tensor mean_square = g.per_group(at::kDouble);
  joined.reduce(mean, ReduceOp::Sum, joined.load(totals) / g.count);
  joined.reduce(mean_square, ReduceOp::Sum, joined.load(squares) / g.count);
  joined.record();

  const Tensor invstd = g.per_group(at::kDouble);
  const Tensor centre = g.per_channel(at::kFloat);
  const Tensor scale = g.per_channel(at::kFloat);
  Expression groups(call.name, mean.sizes(), at::kDouble);
  Expression channels(call.name, g.sizes, at::kDouble);
  const Term middle = groups.load(mean);
  groups.store(invstd, apply(F::Rsqrt, apply(F::Relu, groups.load(mean_square) - middle * middle) + eps));
  groups.record();
  channels.store(centre, channels.load(mean));
  channels.store(scale, channels.load(invstd) * channels.load_or(g.parameter(weight), 1));
  channels.record();

  const Channels by_channel(input);
  const Tensor out = empty(input.sizes(), input.scalar_type(), input.suggest_memory_format());
  Expression e(call.name, input.sizes(), at::kFloat);
  e.store(out, apply(F::Normalize, e.load(input), e.load(centre.view(g.image)), e.load(scale.view(g.image)),
                     e.load_or(by_channel(bias), 0)));
  e.record();
  return call.returns(out, converted(call.name, mean, *saved_dtype).squeeze(2),
                      converted(call.name, invstd, *saved_dtype).squeeze(2));
});

const Native group_norm_backward("native_group_norm_backward", [](Call& call) {
  const Tensor& grad_out = call.tensor(0);
  const Tensor& input = call.tensor(1);
  const Tensor& mean = call.tensor(2);
  const Tensor& rstd = call.tensor(3);
  const Tensor& weight = call.tensor(4);
  const int64_t N = call.integer(5);
  const int64_t C = call.integer(6);
  const int64_t HxW = call.integer(7);
  const int64_t group = call.integer(8);
  const c10::List<bool> output_mask = call[9].toBoolList();
  const Groups g(input, N, C, HxW, group);
  const auto saved_dtype = g.valid ? parameter_dtype(input, {mean, rstd}, {g.sizes[0], g.sizes[1]}) : std::nullopt;
  if (!saved_dtype || !parameter_dtype(input, {weight}, {input.size(1)}) || grad_out.sizes() != input.sizes() ||
      grad_out.dtype() != input.dtype())
    return false;
  const Tensor invstd = rstd.unsqueeze(2);
  const Tensor centre = g.per_channel(at::kFloat);
  record_copy(call.name, centre, mean.unsqueeze(2));
  const Tensor total = g.per_channel(at::kFloat);
  const Tensor dot = g.per_channel(at::kFloat);
  Expression sums(call.name, input.sizes(), at::kFloat);
  const Term dy = sums.load(grad_out);
  sums.reduce(total.view(g.image), ReduceOp::Sum, dy);
  sums.reduce(dot.view(g.image), ReduceOp::Sum,
              apply(F::CenteredProduct, sums.load(input), sums.load(centre.view(g.image)), dy));
  sums.record();

  const Tensor weight_grad = empty_if(output_mask[1], {input.size(1)}, *saved_dtype);
  const Tensor bias_grad = empty_if(output_mask[2], {input.size(1)}, *saved_dtype);
  Expression parameters(call.name, g.sizes, at::kFloat);
  parameters.reduce(g.parameter(weight_grad), ReduceOp::Sum, parameters.load(dot) * parameters.load(invstd));
  parameters.reduce(g.parameter(bias_grad), ReduceOp::Sum, parameters.load(total));
  parameters.record();
  if (!output_mask[0]) return call.returns(Tensor(), weight_grad, bias_grad);

  // As in batch norm, dx = dy * scale + (x - mean) * slope + shift.
  const Tensor scale = g.per_channel(at::kFloat);
  const Tensor slope = g.per_group(at::kFloat);
  const Tensor shift = g.per_group(at::kFloat);
  Expression joined(call.name, g.sizes, at::kDouble);
  const Term spread = joined.load(invstd);
  const Term factor = spread * joined.load_or(g.parameter(weight), 1);
  joined.store(scale, factor);
  joined.reduce(slope, ReduceOp::Sum, joined.load(dot) * factor * spread * spread / -g.count);
  joined.reduce(shift, ReduceOp::Sum, joined.load(total) * factor / -g.count);
  joined.record();
  const Tensor input_grad = empty(input.sizes(), input.scalar_type(), Channels(input).format);
  Expression e(call.name, input.sizes(), at::kFloat);
  const auto load = [&](const Tensor& small) {
    return e.load(contiguous(call.name, small.expand(g.sizes), at::kFloat).view(g.image));
  };
  e.store(input_grad, apply(F::AddScaled, apply(F::Normalize, e.load(input), load(centre), load(slope), load(shift)),
                            e.load(grad_out), load(scale)));
  e.record();
  return call.returns(input_grad, weight_grad, bias_grad);
});

}  // namespace
}  // namespace singa::aten
