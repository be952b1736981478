#include "aten/vendor.h"

#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/matmul.h>

#include "aten/errors.h"
#include "aten/stage.h"
#include "graph/runtime/buffer.h"

namespace singa::aten {
namespace {

Tensor staged_operand(Stage& stage, View view, char* data, Stage::Use use) {
  static const Layout& blank = *new Layout(Tensor(at::detail::empty_cpu({0}, at::kFloat)));
  Layout layout = blank;
  layout.dtype = view.dtype == DType::F32 ? at::kFloat : view.dtype == DType::F16 ? at::kHalf : at::kBFloat16;
  layout.sizes.assign(view.sizes.begin(), view.sizes.end());
  layout.strides.assign(view.strides.begin(), view.strides.end());
  view.offset = 0;
  return stage.tensor(data, view.byte_end(), layout, use);
}

void vendor_product(const std::vector<Tensor>& inputs, Tensor& out) {
  const Tensor &a = inputs[0], &b = inputs[1];
  const Tensor bias = inputs.size() > 2 ? inputs[2].to(a.scalar_type()) : Tensor();
  if (out.dtype() != a.dtype() || (bias.defined() && a.dim() > 2)) {
    out.copy_(!bias.defined() ? a.matmul(b) : a.dim() > 2 ? bias.baddbmm(a, b) : bias.addmm(a, b));
  } else {
    bias.defined() ? at::addmm_out(out, bias, a, b) : at::matmul_out(out, a, b);
  }
}

void vendor_convolution(const Task& task, const std::vector<Tensor>& inputs, Tensor& out) {
  const Window& w = task.operation.attributes.as<Window>();
  const Tensor &first = inputs[0], &second = inputs[1];
  const std::optional<Tensor> bias = inputs.size() > 2 ? inputs[2].to(first.scalar_type()) : std::optional<Tensor>();
  if (task.op() == Op::ConvWeightGrad) {
    const Tensor weight = first.new_empty(out.sizes()).as_strided(out.sizes(), out.strides());  // for its sizes
    out.copy_(std::get<1>(at::convolution_backward(first, second, weight, {}, w.stride, w.padding, w.dilation, false,
                                                   {0, 0}, w.groups, {false, true, false})));
    return;
  }
  const bool transposed = task.op() == Op::ConvInputGrad;
  int64_t output_padding[2] = {};
  for (int axis = 0; transposed && axis < 2; ++axis) {
    const int64_t reach = w.dilation[axis] * (w.kernel[axis] - 1) + 1 - 2 * w.padding[axis];
    output_padding[axis] = out.size(2 + axis) - (first.size(2 + axis) - 1) * w.stride[axis] - reach;
  }
  out.copy_(
      at::convolution(first, second, bias, w.stride, w.padding, w.dilation, transposed, output_padding, w.groups));
}

// The emulated driver's tensors are staged to the CPU.
std::vector<Tensor> vendor_attention(const Task& task, const std::vector<Tensor>& inputs, double scale) {
  const bool causal = task.operation.attributes.as<AttentionOptions>().causal;
  const Tensor &query = inputs[0], &key = inputs[1], &value = inputs[2];
  const auto first_two = [](const auto& results) { return std::vector{std::get<0>(results), std::get<1>(results)}; };
  if (task.op() == Op::Attention) {
    return query.is_cpu()
               ? first_two(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, causal, {}, scale))
               : first_two(
                     at::_scaled_dot_product_cudnn_attention(query, key, value, {}, true, 0, causal, false, scale));
  }
  const Tensor &grad = inputs[3], &result = inputs[4], &log_sums = inputs[5];
  const Tensor no_draws = query.new_empty({}, query.options().dtype(at::kLong));
  const auto [query_grad, key_grad, value_grad] =
      query.is_cpu() ? at::_scaled_dot_product_flash_attention_for_cpu_backward(grad, query, key, value, result,
                                                                                log_sums, 0, causal, {}, scale)
                     : at::_scaled_dot_product_cudnn_attention_backward(
                           grad, query, key, value, result, log_sums.contiguous().unsqueeze(-1), no_draws, no_draws, {},
                           {}, {}, query.size(2), key.size(2), 0, causal, scale);
  return {query_grad, key_grad, value_grad};
}

}  // namespace

void call_vendor(const Task& task, std::span<char* const> operands, std::span<const Scalar> scalars, char* result,
                 DType dtype) try {
  const PlainDispatch plain;
  Stage stage(nearest_device());
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < task.anchor_inputs(); ++i)
    inputs.push_back(staged_operand(stage, task.inputs[i].view, operands[i], Stage::Use::Read));
  View first = task.outputs[0].view;
  first.dtype = dtype;
  Tensor out = staged_operand(stage, first, result, Stage::Use::Overwrite);
  if (task.op() == Op::MatMul) {
    vendor_product(inputs, out);
  } else if (has(task.op(), kConvolution)) {
    vendor_convolution(task, inputs, out);
  } else {
    const std::vector<Tensor> results = vendor_attention(task, inputs, scalars[0].real);
    for (size_t o = 0; o < results.size(); ++o) {
      if (o > 0) out = staged_operand(stage, task.outputs[o].view, operands[inputs.size() + o], Stage::Use::Overwrite);
      out.copy_(results[o].reshape(out.sizes()));
    }
  }
  stage.leave()();
} catch (const c10::Error&) {
  rethrow_as_error();
}

}  // namespace singa::aten
