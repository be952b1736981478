// Convolutions in one and two dimensions. A transposed one is the plain one's input gradient.
#include <ATen/ops/_convolution.h>

#include "aten/ops/conv/window.h"
#include "aten/ops/matmul/precision.h"

namespace singa::aten {
namespace {

// The arguments that the convolution ops share, in their order.
struct Options {
  at::DimVector stride;
  at::DimVector padding;
  at::DimVector dilation;
  bool transposed;
  at::DimVector output_padding;
  int64_t groups;
};

Options unpack_options(const Call& call, size_t first) {
  return {.stride = call.integers(first),
          .padding = call.integers(first + 1),
          .dilation = call.integers(first + 2),
          .transposed = call.flag(first + 3),
          .output_padding = call.integers(first + 4),
          .groups = call.integer(first + 5)};
}

class Convolution {
 public:
  Convolution(const char* name, const Tensor& input, const Tensor& weight, const Options& options)
      : name_(name), dtype_(input.scalar_type()), is_1d_(input.dim() == 3), transposed_(options.transposed) {
    valid_ = (input.dim() == 3 || input.dim() == 4) && weight.dim() == input.dim() && is_float_like(dtype_) &&
             weight.scalar_type() == dtype_ && input.numel() > 0 && weight.numel() > 0 && read_options(options) &&
             work_out_sizes(image(input), image(weight));
    const auto prefers_last = [](const Tensor& t) {
      return t.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
    };
    if (valid_ && (prefers_last(input) || prefers_last(weight))) format_ = at::MemoryFormat::ChannelsLast;
  }

  bool valid() const { return valid_; }
  bool transposed() const { return transposed_; }
  IntArrayRef output_sizes() const { return output_sizes_; }

  Tensor run(Op op, const Tensor& first, const Tensor& second, const Tensor& bias, IntArrayRef sizes) const {
    const Tensor out = empty(sizes, at::kFloat, format_);
    record(name_, {op, window_},
           {image(converted(name_, first, factor_type(op, dtype_))),
            image(converted(name_, second, factor_type(op, dtype_))), contiguous(name_, bias, at::kFloat)},
           {image(out)});
    return converted(name_, out, dtype_);
  }

 private:
  Tensor image(const Tensor& tensor) const { return is_1d_ ? tensor.unsqueeze(2) : tensor; }

  bool read_options(const Options& options) {
    const auto read = [&](IntArrayRef values, int64_t least, int64_t (&pair)[2]) {
      if (!read_pair(values, least, pair) || (is_1d_ && values.size() > 1)) return false;
      if (is_1d_) pair[0] = least;
      return true;
    };
    window_.groups = options.groups;
    window_.tf32 = allows_tf32(at::Float32Op::CONV);
    window_.direct = at::globalContext().deterministicAlgorithms();
    return read(options.stride, 1, window_.stride) && read(options.padding, 0, window_.padding) &&
           read(options.dilation, 1, window_.dilation) && read(options.output_padding, 0, output_padding_) &&
           window_.groups > 0;
  }

  bool work_out_sizes(const Tensor& images, const Tensor& filters) {
    const IntArrayRef input = images.sizes();
    const IntArrayRef weight = filters.sizes();
    if (weight[0] % window_.groups != 0 || input[1] != (transposed_ ? weight[0] : weight[1] * window_.groups))
      return false;
    output_sizes_ = {input[0], transposed_ ? weight[1] * window_.groups : weight[0]};
    for (int axis = 0; axis < 2; ++axis) {
      window_.kernel[axis] = weight[2 + axis];
      const int64_t reach = window_span(window_, axis) - 2 * window_.padding[axis];
      const int64_t stride = window_.stride[axis];
      if (transposed_ ? output_padding_[axis] >= stride : input[2 + axis] < reach) return false;
      const int64_t size = transposed_ ? (input[2 + axis] - 1) * stride + reach + output_padding_[axis]
                                       : (input[2 + axis] - reach) / stride + 1;
      if (size <= 0) return false;
      if (!is_1d_ || axis == 1) output_sizes_.push_back(size);
    }
    return true;
  }

  const char* name_;
  ScalarType dtype_;
  bool is_1d_, transposed_, valid_;
  Window window_;
  int64_t output_padding_[2] = {};
  at::DimVector output_sizes_;
  at::MemoryFormat format_ = at::MemoryFormat::Contiguous;
};

bool record_convolution(Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor& weight = call.tensor(1);
  const Tensor& bias = call.tensor(2);
  const Options options = unpack_options(call, 3);
  const Convolution c(call.name, input, weight, options);
  if (!c.valid() || (bias.defined() && (bias.sizes() != c.output_sizes().slice(1, 1) || bias.dtype() != input.dtype())))
    return false;
  return call.returns(c.run(c.transposed() ? Op::ConvInputGrad : Op::Conv, input, weight, bias, c.output_sizes()));
}

const Native inner_convolution("_convolution", record_convolution);

// torch.jit.trace sees only the inner op, and would take the result of the outer one for a constant.
bool trace_convolution(Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor& weight = call.tensor(1);
  const auto bias = call[2].toOptional<Tensor>();
  const Options options = unpack_options(call, 3);
  return call.returns(at::_convolution(input, weight, bias, options.stride, options.padding, options.dilation,
                                       options.transposed, options.output_padding, options.groups, false, false, false,
                                       false));
}

const Native convolution("convolution", [](Call& call) {
  const bool is_tracing = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
  return is_tracing ? trace_convolution(call) : record_convolution(call);
});

const Native convolution_backward("convolution_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& input = call.tensor(1);
  const Tensor& weight = call.tensor(2);
  const Options options = unpack_options(call, 4);
  const c10::List<bool> output_mask = call[10].toBoolList();
  const Convolution c(call.name, input, weight, options);
  if (!c.valid() || grad_output.sizes() != c.output_sizes() || grad_output.dtype() != input.dtype()) return false;
  Tensor input_grad, weight_grad, bias_grad;
  // The weight's gradient comes first, so that the input can often be freed before its own gradient needs memory.
  if (output_mask[1])
    weight_grad = c.run(Op::ConvWeightGrad, c.transposed() ? input : grad_output, c.transposed() ? grad_output : input,
                        {}, weight.sizes());
  if (output_mask[2]) {
    bias_grad = empty({grad_output.size(1)}, grad_output.scalar_type());
    at::DimVector channels(grad_output.dim(), 1);
    channels[1] = grad_output.size(1);
    Expression e(call.name, grad_output.sizes(), at::kFloat);
    e.reduce(bias_grad.view(channels), ReduceOp::Sum, e.load(grad_output));
    e.record();
  }
  if (output_mask[0])
    input_grad = c.run(c.transposed() ? Op::Conv : Op::ConvInputGrad, grad_output, weight, {}, input.sizes());
  return call.returns(input_grad, weight_grad, bias_grad);
});

}  // namespace
}  // namespace singa::aten
