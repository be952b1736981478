// The checks and the sizes of pooling over images, which pooling over volumes is made of too.
#pragma once

#include "aten/ops/conv/window.h"

namespace singa::aten {

// The arguments that maximum and average pooling share with their gradients. Each lacks some, which keep their
// defaults.
struct PoolArguments {
  at::DimVector kernel_size;
  at::DimVector stride;
  at::DimVector padding;
  at::DimVector dilation{1};
  bool ceil_mode = false;
  std::optional<bool> count_include_pad{};
  std::optional<int64_t> divisor_override{};
};

inline PoolArguments unpack_max_options(const Call& call, size_t first) {
  return {.kernel_size = call.integers(first),
          .stride = call.integers(first + 1),
          .padding = call.integers(first + 2),
          .dilation = call.integers(first + 3),
          .ceil_mode = call.flag(first + 4)};
}

inline PoolArguments unpack_average_options(const Call& call, size_t first) {
  return {.kernel_size = call.integers(first),
          .stride = call.integers(first + 1),
          .padding = call.integers(first + 2),
          .ceil_mode = call.flag(first + 3),
          .count_include_pad = call.flag(first + 4),
          .divisor_override = call[first + 5].toOptional<int64_t>()};
}

struct Pooling {
  Pooling(const char* name, const Tensor& input) : name(name), input(input), output_sizes(input.sizes()) {}

  // The kernel keeps positions within an image as 32-bit integers.
  bool takes_input() const {
    return (input.dim() == 3 || input.dim() == 4) && is_float_like(input.scalar_type()) && input.numel() > 0 &&
           input.size(-1) * input.size(-2) <= std::numeric_limits<int32_t>::max();
  }

  // Sets the window and the output's sizes. False if our kernels do not take them.
  bool slide(const PoolArguments& options) {
    const auto& [kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override] = options;
    if (divisor_override == 0 || !takes_input() || !read_pair(kernel_size, 1, window.kernel) ||
        !read_pair(stride.empty() ? kernel_size : stride, 1, window.stride) || !read_pair(padding, 0, window.padding) ||
        !read_pair(dilation, 1, window.dilation)) {
      return false;
    }
    if (count_include_pad) window.count_padding = *count_include_pad;
    if (divisor_override) window.divisor = *divisor_override;
    for (int axis = 0; axis < 2; ++axis) {
      int64_t& size = output_sizes[input.dim() - 2 + axis];
      const int64_t step = window.stride[axis];
      const int64_t pad = window.padding[axis];
      const int64_t room = size + 2 * pad - window_span(window, axis) + (ceil_mode ? step - 1 : 0);
      // The last test rules out windows that hold nothing but padding.
      if (room < 0 || pad > window.kernel[axis] / 2 || (pad > 0 && window.dilation[axis] > size)) return false;
      size = room / step + (ceil_mode && room / step * step >= size + pad ? 0 : 1);
    }
    return true;
  }

  // The same for adaptive pooling, which the primitive knows by a kernel of size zero.
  bool adapt_to(IntArrayRef sizes) {
    if (!takes_input() || sizes.size() != 2 || std::min(sizes[0], sizes[1]) < 1) return false;
    window.kernel[0] = window.kernel[1] = 0;
    std::ranges::copy(sizes, output_sizes.end() - 2);
    return true;
  }

  bool is_output(const Tensor& tensor, ScalarType dtype) const {
    return tensor.sizes() == IntArrayRef(output_sizes) && tensor.scalar_type() == dtype;
  }
  Tensor allocate(IntArrayRef sizes, ScalarType dtype) const {
    return empty(sizes, dtype, input.suggest_memory_format());
  }
  static Tensor image(const Tensor& tensor) {
    return tensor.defined() && tensor.dim() == 3 ? tensor.unsqueeze(0) : tensor;
  }

  Tensor run(Op op, const Tensor& source, IntArrayRef sizes, const Tensor& indices = {}) const {
    const Tensor from = image(converted(name, source, at::kFloat));
    const Tensor out = allocate(sizes, at::kFloat);
    if (op == Op::MaxPool) {
      record(name, {op, window}, {from}, {image(out), image(indices)});
    } else {
      record(name, {op, window}, {from, image(indices)}, {image(out)});
    }
    return converted(name, out, input.scalar_type());
  }

  bool average(Call& call) const { return call.returns(run(Op::AvgPool, input, output_sizes)); }

  bool gradient(Call& call, Op op, const Tensor& grad_output, const Tensor& indices = {}) const {
    return is_output(grad_output, input.scalar_type()) && call.returns(run(op, grad_output, input.sizes(), indices));
  }

  const char* name;
  const Tensor& input;
  at::DimVector output_sizes;
  Window window;
};

}  // namespace singa::aten
