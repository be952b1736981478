// Batch, layer and group norm, as statistics, small updates, and an elementwise apply.
#include "aten/native.h"
#include "aten/ops/moments.h"

namespace singa::aten {
namespace {

using F = Formula;

// The dtype of the saved statistics: the parameters', which may be float beside a 16-bit input.
// Empty unless every defined parameter has that dtype and these sizes.
std::optional<ScalarType> parameter_dtype(const Tensor& input, c10::ArrayRef<Tensor> parameters, IntArrayRef sizes) {
  std::optional<ScalarType> dtype;
  for (const Tensor& parameter : parameters) {
    if (!parameter.defined()) continue;
    if (parameter.sizes() != sizes || parameter.scalar_type() != dtype.value_or(parameter.scalar_type())) return {};
    dtype = parameter.scalar_type();
  }
  const ScalarType own = input.scalar_type();
  if (!input.is_floating_point() || input.numel() == 0 || (dtype && dtype != own && dtype != computed_as(own)))
    return {};
  return dtype.value_or(own);
}

Tensor empty_if(bool wanted, IntArrayRef sizes, ScalarType dtype,
                at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return wanted ? empty(sizes, dtype, format) : Tensor();
}

// Views of per-channel vectors that broadcast against the input.
struct Channels {
  explicit Channels(const Tensor& input) : sizes(input.dim(), 1), format(input.suggest_memory_format()) {
    sizes[1] = input.size(1);
    count = static_cast<double>(input.numel() / sizes[1]);
    if (input.is_contiguous()) format = at::MemoryFormat::Contiguous;
  }

  Tensor operator()(const Tensor& vector) const { return vector.defined() ? vector.view(sizes) : vector; }

  at::DimVector sizes;
  at::MemoryFormat format;
  double count;
};

const Native batch_norm("native_batch_norm", [](Call& call) {
  const Tensor x = call.tensor(0), weight = call.tensor(1), bias = call.tensor(2), running_mean = call.tensor(3),
               running_var = call.tensor(4);
  const bool training = call.flag(5);
  const double momentum = call.real(6), eps = call.real(7);
  if (x.dim() < 2 || running_mean.defined() != running_var.defined() || (!training && !running_mean.defined()))
    return false;
  const auto saved = parameter_dtype(x, {weight, bias, running_mean, running_var}, {x.size(1)});
  if (!saved) return false;
  const Channels channels(x);
  const ScalarType dtype = computed_as(x.scalar_type());
  const Tensor saved_mean = empty({training ? x.size(1) : 0}, *saved), saved_invstd = empty(saved_mean.sizes(), *saved);
  const Tensor scale = empty(channels.sizes, dtype);
  const Moments moments =
      training ? record_moments(call.name, x, channels.sizes, dtype) : Moments{channels(running_mean), {}};

  Expression small(call.name, channels.sizes, at::kDouble);
  const Term variance = training ? small.load(moments.squares) / channels.count : small.load(channels(running_var));
  Term invstd = apply(F::Rsqrt, variance + eps);
  if (training) {
    if (eps == 0) invstd = apply(F::Where, variance, invstd, 0);
    small.store(channels(saved_mean), small.load(moments.mean));
    small.store(channels(saved_invstd), invstd);
  }
  small.store(scale, invstd * small.load_or(channels(weight), 1));
  small.record();

  if (training && running_mean.defined()) {
    const Tensor mean = channels(running_mean), var = channels(running_var);
    Expression update(call.name, channels.sizes, at::kDouble);
    update.store(mean, update.load(moments.mean) * momentum + update.load(mean) * (1 - momentum));
    update.store(var,
                 update.load(moments.squares) / (channels.count - 1) * momentum + update.load(var) * (1 - momentum));
    update.record();
  }

  const Tensor out = empty(x.sizes(), x.scalar_type(), channels.format);
  Expression e(call.name, x.sizes(), dtype);
  e.store(out, apply(F::Normalize, e.load(x), e.load(moments.mean), e.load(scale), e.load_or(channels(bias), 0)));
  e.record();
  return call.returns(out, saved_mean, saved_invstd);
});

const Native batch_norm_backward("native_batch_norm_backward", [](Call& call) {
  const Tensor grad = call.tensor(0), x = call.tensor(1), weight = call.tensor(2);
  const bool training = call.flag(7);
  const Tensor mean_vector = call.tensor(training ? 5 : 3), spread = call.tensor(training ? 6 : 4);
  const c10::List<bool> wanted = call[9].toBoolList();
  if (x.dim() < 2 || grad.sizes() != x.sizes() || grad.dtype() != x.dtype() || !mean_vector.defined() ||
      !spread.defined())
    return false;
  const auto saved = parameter_dtype(x, {weight, mean_vector, spread}, {x.size(1)});
  if (!saved) return false;
  const Channels channels(x);
  const ScalarType dtype = computed_as(x.scalar_type());
  const Tensor mean = channels(mean_vector), total = empty(channels.sizes, dtype), dot = empty(channels.sizes, dtype);
  Expression sums(call.name, x.sizes(), dtype);
  const Term dy = sums.load(grad);
  sums.fold(total, Fold::Sum, dy);
  sums.fold(dot, Fold::Sum, apply(F::CenteredProduct, sums.load(x), sums.load(mean), dy));
  sums.record();

  // dx = dy * scale + (x - mean) * slope + shift, where the last two terms exist only in training.
  const Tensor scale = empty(channels.sizes, dtype), slope = empty(channels.sizes, dtype),
               shift = empty(channels.sizes, dtype);
  const Tensor weight_grad = empty_if(wanted[1], {x.size(1)}, *saved),
               bias_grad = empty_if(wanted[2], {x.size(1)}, *saved);
  Expression small(call.name, channels.sizes, at::kDouble);
  const Term invstd =
      training ? small.load(channels(spread)) : apply(F::Rsqrt, small.load(channels(spread)) + call.real(8));
  const Term factor = invstd * small.load_or(channels(weight), 1), projection = small.load(dot) * invstd,
             sum = small.load(total);
  small.store(channels(weight_grad), projection);
  small.store(channels(bias_grad), sum);
  small.store(scale, factor);
  small.store(slope, projection * invstd * factor / -channels.count);
  small.store(shift, sum * factor / -channels.count);
  small.record();

  const Tensor input_grad = empty_if(wanted[0], x.sizes(), x.scalar_type(), channels.format);
  Expression e(call.name, x.sizes(), dtype);
  if (training) {
    const Term correction = apply(F::Normalize, e.load(x), e.load(mean), e.load(slope), e.load(shift));
    e.store(input_grad, apply(F::AddScaled, correction, e.load(grad), e.load(scale)));
  } else {
    e.store(input_grad, e.load(grad) * e.load(scale));
  }
  e.record();
  return call.returns(input_grad, weight_grad, bias_grad);
});

// The input's sizes with ones for the normalised dimensions, if those are its last.
std::optional<at::DimVector> row_sizes(const Tensor& input, IntArrayRef normalized) {
  const int64_t leading = input.dim() - std::ssize(normalized);
  if (normalized.empty() || leading < 0 || input.sizes().slice(leading) != normalized) return {};
  at::DimVector sizes(input.sizes());
  std::fill(sizes.begin() + leading, sizes.end(), 1);
  return sizes;
}

const Native layer_norm("native_layer_norm", [](Call& call) {
  const Tensor x = call.tensor(0), weight = call.tensor(2), bias = call.tensor(3);
  const at::DimVector normalized = call.integers(1);
  const auto rows = row_sizes(x, normalized);
  const auto saved = parameter_dtype(x, {weight, bias}, normalized);
  if (!rows || !saved) return false;
  const ScalarType dtype = computed_as(x.scalar_type());
  const Moments moments = record_moments(call.name, x, *rows, dtype);
  const Tensor invstd = empty(*rows, dtype), out = empty(x.sizes(), x.scalar_type());
  Expression small(call.name, *rows, dtype);
  small.store(invstd, apply(F::Rsqrt, small.load(moments.squares) / c10::multiply_integers(normalized) + call.real(4)));
  small.record();
  Expression e(call.name, x.sizes(), dtype);
  const Term unit = apply(F::CenteredProduct, e.load(x), e.load(moments.mean), e.load(invstd));
  e.store(out, apply(F::AddScaled, e.load_or(bias, 0), unit, e.load_or(weight, 1)));
  e.record();
  return call.returns(out, converted(call.name, moments.mean, *saved), converted(call.name, invstd, *saved));
});

const Native layer_norm_backward("native_layer_norm_backward", [](Call& call) {
  const Tensor grad = call.tensor(0), x = call.tensor(1), mean = call.tensor(3), invstd = call.tensor(4),
               weight = call.tensor(5), bias = call.tensor(6);
  const at::DimVector normalized = call.integers(2);
  const c10::List<bool> wanted = call[7].toBoolList();
  const auto rows = row_sizes(x, normalized);
  const auto saved = parameter_dtype(x, {weight, bias}, normalized);
  if (!rows || !saved || !parameter_dtype(x, {mean, invstd}, *rows) || grad.sizes() != x.sizes() ||
      grad.dtype() != x.dtype())
    return false;
  if ((wanted[1] && !weight.defined()) || (wanted[2] && !bias.defined())) return false;
  const ScalarType dtype = computed_as(x.scalar_type());

  const Tensor weight_grad = empty_if(wanted[1], normalized, *saved),
               bias_grad = empty_if(wanted[2], normalized, *saved);
  Expression columns(call.name, x.sizes(), dtype);
  const Term dy = columns.load(grad);
  columns.fold(weight_grad, Fold::Sum,
               apply(F::CenteredProduct, columns.load(x), columns.load(mean), columns.load(invstd)) * dy);
  columns.fold(bias_grad, Fold::Sum, dy);
  columns.record();
  if (!wanted[0]) return call.returns(Tensor(), weight_grad, bias_grad);

  const Tensor total = empty(*rows, dtype), dot = empty(*rows, dtype);
  Expression sums(call.name, x.sizes(), dtype);
  const Term scaled = sums.load(grad) * sums.load_or(weight, 1);
  sums.fold(total, Fold::Sum, scaled);
  sums.fold(dot, Fold::Sum, apply(F::CenteredProduct, sums.load(x), sums.load(mean), scaled));
  sums.record();

  const double count = static_cast<double>(c10::multiply_integers(normalized));
  const Tensor slope = empty(*rows, dtype), shift = empty(*rows, dtype), input_grad = empty(x.sizes(), x.scalar_type());
  Expression small(call.name, *rows, at::kDouble);
  const Term factor = small.load(invstd);
  small.store(slope, small.load(dot) * apply(F::Cube, factor) / -count);
  small.store(shift, small.load(total) * factor / -count);
  small.record();
  Expression e(call.name, x.sizes(), dtype);
  const Term correction = apply(F::Normalize, e.load(x), e.load(mean), e.load(slope), e.load(shift));
  e.store(input_grad, apply(F::AddScaled, correction, e.load(grad) * e.load_or(weight, 1), e.load(invstd)));
  e.record();
  return call.returns(input_grad, weight_grad, bias_grad);
});

// Group norm works on whole channels, which suits any layout, and joins them into groups in small tensors.
struct Groups {
  // From the arguments (N, C, HxW, group), from `first` on.
  Groups(const Call& call, const Tensor& x, size_t first) : image(x.dim(), 1) {
    const int64_t batch = call.integer(first), channels = call.integer(first + 1), groups = call.integer(first + 3);
    valid = x.dim() >= 2 && is_float_like(x.scalar_type()) && x.size(0) == batch && x.size(1) == channels &&
            groups > 0 && channels % groups == 0 && x.numel() == batch * channels * call.integer(first + 2);
    if (!valid) return;
    image[0] = batch, image[1] = channels;
    sizes = {batch, groups, channels / groups};
    count = static_cast<double>(call.integer(first + 2) * sizes[2]);
  }

  Tensor per_channel(ScalarType dtype) const { return empty(sizes, dtype); }
  Tensor per_group(ScalarType dtype) const { return empty({sizes[0], sizes[1], 1}, dtype); }
  Tensor parameter(const Tensor& vector) const { return vector.defined() ? vector.view({sizes[1], sizes[2]}) : vector; }

  bool valid;
  at::DimVector image;  // one value for each channel of each sample, against the input
  at::DimVector sizes;  // the same, as sample, group and channel
  double count = 0;     // of a group's elements
};

const Native group_norm("native_group_norm", [](Call& call) {
  const Tensor x = call.tensor(0), weight = call.tensor(1), bias = call.tensor(2);
  const Groups g(call, x, 3);
  const auto saved = g.valid ? parameter_dtype(x, {weight, bias}, {x.size(1)}) : std::nullopt;
  if (!saved) return false;
  const Tensor totals = g.per_channel(at::kDouble), squares = g.per_channel(at::kDouble);
  Expression sums(call.name, x.sizes(), at::kFloat), joined(call.name, g.sizes, at::kDouble);
  const Term value = sums.load(x);
  sums.fold(totals.view(g.image), Fold::Sum, value);
  sums.fold(squares.view(g.image), Fold::Squares, value);
  sums.record();
  const Tensor mean = g.per_group(at::kDouble), mean_square = g.per_group(at::kDouble);
  joined.fold(mean, Fold::Sum, joined.load(totals) / g.count);
  joined.fold(mean_square, Fold::Sum, joined.load(squares) / g.count);
  joined.record();

  const Tensor invstd = g.per_group(at::kDouble), centre = g.per_channel(at::kFloat), scale = g.per_channel(at::kFloat);
  Expression groups(call.name, mean.sizes(), at::kDouble), channels(call.name, g.sizes, at::kDouble);
  const Term middle = groups.load(mean);
  groups.store(invstd, apply(F::Rsqrt, apply(F::Relu, groups.load(mean_square) - middle * middle) + call.real(7)));
  groups.record();
  channels.store(centre, channels.load(mean));
  channels.store(scale, channels.load(invstd) * channels.load_or(g.parameter(weight), 1));
  channels.record();

  const Channels by_channel(x);
  const Tensor out = empty(x.sizes(), x.scalar_type(), by_channel.format);
  Expression e(call.name, x.sizes(), at::kFloat);
  e.store(out, apply(F::Normalize, e.load(x), e.load(centre.view(g.image)), e.load(scale.view(g.image)),
                     e.load_or(by_channel(bias), 0)));
  e.record();
  return call.returns(out, converted(call.name, mean, *saved).squeeze(2),
                      converted(call.name, invstd, *saved).squeeze(2));
});

const Native group_norm_backward("native_group_norm_backward", [](Call& call) {
  const Tensor grad = call.tensor(0), x = call.tensor(1), weight = call.tensor(4);
  const Groups g(call, x, 5);
  const c10::List<bool> wanted = call[9].toBoolList();
  const auto saved =
      g.valid ? parameter_dtype(x, {call.tensor(2), call.tensor(3)}, {g.sizes[0], g.sizes[1]}) : std::nullopt;
  if (!saved || !parameter_dtype(x, {weight}, {x.size(1)}) || grad.sizes() != x.sizes() || grad.dtype() != x.dtype())
    return false;
  const Tensor invstd = call.tensor(3).unsqueeze(2), centre = g.per_channel(at::kFloat);
  record_copy(call.name, centre, call.tensor(2).unsqueeze(2));
  const Tensor total = g.per_channel(at::kFloat), dot = g.per_channel(at::kFloat);
  Expression sums(call.name, x.sizes(), at::kFloat);
  const Term dy = sums.load(grad);
  sums.fold(total.view(g.image), Fold::Sum, dy);
  sums.fold(dot.view(g.image), Fold::Sum, apply(F::CenteredProduct, sums.load(x), sums.load(centre.view(g.image)), dy));
  sums.record();

  const Tensor weight_grad = empty_if(wanted[1], {x.size(1)}, *saved),
               bias_grad = empty_if(wanted[2], {x.size(1)}, *saved);
  Expression parameters(call.name, g.sizes, at::kFloat);
  parameters.fold(g.parameter(weight_grad), Fold::Sum, parameters.load(dot) * parameters.load(invstd));
  parameters.fold(g.parameter(bias_grad), Fold::Sum, parameters.load(total));
  parameters.record();
  if (!wanted[0]) return call.returns(Tensor(), weight_grad, bias_grad);

  // As in batch norm, dx = dy * scale + (x - mean) * slope + shift.
  const Tensor scale = g.per_channel(at::kFloat), slope = g.per_group(at::kFloat), shift = g.per_group(at::kFloat);
  Expression joined(call.name, g.sizes, at::kDouble);
  const Term spread = joined.load(invstd), factor = spread * joined.load_or(g.parameter(weight), 1);
  joined.store(scale, factor);
  joined.fold(slope, Fold::Sum, joined.load(dot) * factor * spread * spread / -g.count);
  joined.fold(shift, Fold::Sum, joined.load(total) * factor / -g.count);
  joined.record();
  const Tensor input_grad = empty(x.sizes(), x.scalar_type(), Channels(x).format);
  Expression e(call.name, x.sizes(), at::kFloat);
  const auto load = [&](const Tensor& small) {
    return e.load(contiguous(call.name, small.expand(g.sizes), at::kFloat).view(g.image));
  };
  e.store(input_grad, apply(F::AddScaled, apply(F::Normalize, e.load(x), load(centre), load(slope), load(shift)),
                            e.load(grad), load(scale)));
  e.record();
  return call.returns(input_grad, weight_grad, bias_grad);
});

}  // namespace
}  // namespace singa::aten
