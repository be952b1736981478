#include "aten/ops/norm/norms.h"
#include "aten/ops/reduction/moments.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

using F = Formula;

// The input's sizes with ones for the normalised dimensions, if those are its last.
std::optional<at::DimVector> row_sizes(const Tensor& input, IntArrayRef normalized_shape) {
  const int64_t leading = input.dim() - std::ssize(normalized_shape);
  if (normalized_shape.empty() || leading < 0 || input.sizes().slice(leading) != normalized_shape) return {};
  at::DimVector sizes(input.sizes());
  std::fill(sizes.begin() + leading, sizes.end(), 1);
  return sizes;
}

// The primitive reads each row from memory once. On short rows, or those of 16 bits, the fused programs are as fast.
bool suits_row_kernel(const Tensor& input, int64_t length) {
  constexpr int64_t kLeastLength = 32;
  return input.scalar_type() == at::kFloat && length >= kLeastLength && engine().supports(Op::LayerNorm, DType::F32);
}

Tensor parameter_or(const char* name, const Tensor& parameter, int64_t length, double value) {
  if (parameter.defined()) return contiguous(name, parameter, at::kFloat);
  const Tensor filled = empty({length}, at::kFloat);
  record_fill(name, filled, value);
  return filled;
}

const Native layer_norm("native_layer_norm", [](Call& call) {
  const Tensor& input = call.tensor(0);
  const at::DimVector normalized_shape = call.integers(1);
  const Tensor& weight = call.tensor(2);
  const Tensor& bias = call.tensor(3);
  const double eps = call.real(4);
  const auto rows = row_sizes(input, normalized_shape);
  const auto saved_dtype = parameter_dtype(input, {weight, bias}, normalized_shape);
  if (!rows || !saved_dtype) return false;
  const ScalarType dtype = computed_as(input.scalar_type());
  const Tensor rstd = empty(*rows, dtype);
  const Tensor out = empty(input.sizes(), input.scalar_type());
  if (const int64_t length = c10::multiply_integers(normalized_shape); suits_row_kernel(input, length)) {
    const Tensor mean = empty(*rows, dtype);
    record(call.name, {Op::LayerNorm},
           {input.is_contiguous() ? input : contiguous(call.name, input, dtype),
            parameter_or(call.name, weight, length, 1), parameter_or(call.name, bias, length, 0)},
           {out, mean, rstd}, {{.real = eps}});
    return call.returns(out, mean, rstd);
  }
  const Moments moments = record_moments(call.name, input, *rows, dtype);
  Expression per_row(call.name, *rows, dtype);
  per_row.store(rstd, apply(F::Rsqrt, per_row.load(moments.squares) / c10::multiply_integers(normalized_shape) + eps));
  per_row.record();
  Expression e(call.name, input.sizes(), dtype);
  const Term unit = apply(F::CenteredProduct, e.load(input), e.load(moments.mean), e.load(rstd));
  e.store(out, apply(F::AddScaled, e.load_or(bias, 0), unit, e.load_or(weight, 1)));
  e.record();
  return call.returns(out, converted(call.name, moments.mean, *saved_dtype), converted(call.name, rstd, *saved_dtype));
});

const Native layer_norm_backward("native_layer_norm_backward", [](Call& call) {
  const Tensor& grad_out = call.tensor(0);
  const Tensor& input = call.tensor(1);
  const at::DimVector normalized_shape = call.integers(2);
  const Tensor& mean = call.tensor(3);
  const Tensor& rstd = call.tensor(4);
  const Tensor& weight = call.tensor(5);
  const Tensor& bias = call.tensor(6);
  const c10::List<bool> output_mask = call[7].toBoolList();
  const auto rows = row_sizes(input, normalized_shape);
  const auto saved_dtype = parameter_dtype(input, {weight, bias}, normalized_shape);
  if (!rows || !saved_dtype || !parameter_dtype(input, {mean, rstd}, *rows) || grad_out.sizes() != input.sizes() ||
      grad_out.dtype() != input.dtype())
    return false;
  if ((output_mask[1] && !weight.defined()) || (output_mask[2] && !bias.defined())) return false;
  const ScalarType dtype = computed_as(input.scalar_type());

  const Tensor weight_grad = empty_if(output_mask[1], normalized_shape, *saved_dtype);
  const Tensor bias_grad = empty_if(output_mask[2], normalized_shape, *saved_dtype);
  Expression columns(call.name, input.sizes(), dtype);
  const Term dy = columns.load(grad_out);
  columns.reduce(weight_grad, ReduceOp::Sum,
                 apply(F::CenteredProduct, columns.load(input), columns.load(mean), columns.load(rstd)) * dy);
  columns.reduce(bias_grad, ReduceOp::Sum, dy);
  columns.record();
  if (!output_mask[0]) return call.returns(Tensor(), weight_grad, bias_grad);

  const Tensor total = empty(*rows, dtype);
  const Tensor dot = empty(*rows, dtype);
  Expression sums(call.name, input.sizes(), dtype);
  const Term scaled = sums.load(grad_out) * sums.load_or(weight, 1);
  sums.reduce(total, ReduceOp::Sum, scaled);
  sums.reduce(dot, ReduceOp::Sum, apply(F::CenteredProduct, sums.load(input), sums.load(mean), scaled));
  sums.record();

  const double count = static_cast<double>(c10::multiply_integers(normalized_shape));
  const Tensor slope = empty(*rows, dtype);
  const Tensor shift = empty(*rows, dtype);
  const Tensor input_grad = empty(input.sizes(), input.scalar_type());
  Expression per_row(call.name, *rows, at::kDouble);
  const Term factor = per_row.load(rstd);
  per_row.store(slope, per_row.load(dot) * apply(F::Cube, factor) / -count);
  per_row.store(shift, per_row.load(total) * factor / -count);
  per_row.record();
  Expression e(call.name, input.sizes(), dtype);
  const Term correction = apply(F::Normalize, e.load(input), e.load(mean), e.load(slope), e.load(shift));
  e.store(input_grad, apply(F::AddScaled, correction, e.load(grad_out) * e.load_or(weight, 1), e.load(rstd)));
  e.record();
  return call.returns(input_grad, weight_grad, bias_grad);
});

}  // namespace
}  // namespace singa::aten
