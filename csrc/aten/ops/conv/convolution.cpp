// Convolutions in one to three dimensions. A transposed one is the plain one's input gradient.
#include "aten/ops/conv/convolution.h"

#include <ATen/ops/_convolution.h>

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
      : name_(name), dtype_(input.scalar_type()), axes_(input.dim() - 2), transposed_(options.transposed) {
    valid_ = axes_ >= 1 && axes_ <= 3 && weight.dim() == input.dim() && weight.scalar_type() == dtype_ &&
             input.numel() > 0 && weight.numel() > 0 && read_options(options, weight) && has_kernels() &&
             work_out_sizes(input.sizes(), weight.sizes());
    for (const Tensor* operand : {&input, &weight}) {
      if (valid_ && format_ == at::MemoryFormat::Contiguous) format_ = operand->suggest_memory_format();
    }
  }

  bool valid() const { return valid_; }
  bool transposed() const { return transposed_; }
  IntArrayRef output_sizes() const { return output_sizes_; }

  Tensor run(Op op, const Tensor& first, const Tensor& second, const Tensor& bias, IntArrayRef sizes) const {
    if (dtype_ == at::kDouble)
      return copied(name_, convolve_doubles(name_, op, window_, groups_, first, second, bias, sizes), dtype_, format_);
    if (axes_ == 3)
      return copied(name_, convolve_volumes(name_, op, window_, plane(), first, second, bias, sizes), dtype_, format_);
    const Tensor out = empty(sizes, at::kFloat, format_);
    record(name_, {op, plane()},
           {image(converted(name_, first, factor_type(op, dtype_))),
            image(converted(name_, second, factor_type(op, dtype_))), contiguous(name_, bias, at::kFloat)},
           {image(out)});
    return converted(name_, out, dtype_);
  }

 private:
  Tensor image(const Tensor& tensor) const { return axes_ == 1 ? tensor.unsqueeze(2) : tensor; }

  // The window over the last two axes.
  Window plane() const {
    Window plane{.groups = groups_,
                 .tf32 = allows_tf32(at::Float32Op::CONV),
                 .direct = at::globalContext().deterministicAlgorithms()};
    for (int64_t axis = axes_ - 1, to = 1; axis >= 0 && to >= 0; --axis, --to) {
      plane.kernel[to] = window_.kernel[axis];
      plane.stride[to] = window_.stride[axis];
      plane.padding[to] = window_.padding[axis];
      plane.dilation[to] = window_.dilation[axis];
    }
    return plane;
  }

  bool read_options(const Options& options, const Tensor& weight) {
    const auto for_each_axis = [&](const at::DimVector& values) {
      return values.size() == 1 ? at::DimVector(axes_, values[0]) : values;
    };
    window_ = {at::DimVector(weight.sizes().slice(2)), for_each_axis(options.stride), for_each_axis(options.padding),
               for_each_axis(options.dilation)};
    output_padding_ = for_each_axis(options.output_padding);
    groups_ = options.groups;
    return window_.valid() && groups_ > 0 && std::ssize(output_padding_) == axes_ &&
           std::ranges::min(output_padding_) >= 0;
  }

  bool has_kernels() const {
    if (dtype_ == at::kDouble) return engine().supports(Op::MatMul, DType::F64) && window_.is_summable();
    return is_float_like(dtype_) && (axes_ < 3 || window_.kernel[0] <= kMostDepthTaps);
  }

  bool work_out_sizes(IntArrayRef input, IntArrayRef weight) {
    if (weight[0] % groups_ != 0 || input[1] != (transposed_ ? weight[0] : weight[1] * groups_)) return false;
    output_sizes_ = {input[0], transposed_ ? weight[1] * groups_ : weight[0]};
    for (int64_t axis = 0; axis < axes_; ++axis) {
      const int64_t stride = window_.stride[axis];
      if (transposed_ && output_padding_[axis] >= stride) return false;
      const int64_t reach = window_.span(axis) - 2 * window_.padding[axis];
      output_sizes_.push_back(transposed_ ? (input[2 + axis] - 1) * stride + reach + output_padding_[axis]
                                          : window_.positions(axis, input[2 + axis]));
      if (output_sizes_.back() <= 0) return false;
    }
    return true;
  }

  const char* name_;
  ScalarType dtype_;
  int64_t axes_;
  bool transposed_, valid_;
  Sliding window_;
  int64_t groups_ = 1;
  at::DimVector output_padding_, output_sizes_;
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
    Expression e(call.name, grad_output.sizes(), grad_output.scalar_type());
    e.reduce(bias_grad.view(channels), ReduceOp::Sum, e.load(grad_output));
    e.record();
  }
  if (output_mask[0])
    input_grad = c.run(c.transposed() ? Op::Conv : Op::ConvInputGrad, grad_output, weight, {}, input.sizes());
  return call.returns(input_grad, weight_grad, bias_grad);
});

}  // namespace
}  // namespace singa::aten
