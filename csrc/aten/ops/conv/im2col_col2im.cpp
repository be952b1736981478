// im2col, col2im and the gradient of Tensor.unfold, as copies and sums of strided views.
#include "aten/ops/conv/patches.h"

namespace singa::aten {
namespace {

// How many taps in a row never meet the same element from different positions, and so can be added at once.
int64_t taps_apart(const Sliding& window, int64_t axis) { return window.dilation[axis] == 1 ? window.stride[axis] : 1; }

Tensor padded_zeros(const char* name, IntArrayRef sizes, const Sliding& window, ScalarType dtype) {
  std::vector<int64_t> padded = sizes.slice(0, sizes.size() - window.axes()).vec();
  for (const int64_t padding : window.padding) padded.push_back(sizes[padded.size()] + 2 * padding);
  return filled(name, padded, dtype, 0);
}

Tensor without_padding(Tensor padded, const Sliding& window) {
  for (int64_t axis = 0, dim = padded.dim() - window.axes(); axis < window.axes(); ++axis, ++dim)
    padded = sliced(padded, dim, window.padding[axis], padded.size(dim) - 2 * window.padding[axis]);
  return padded;
}

Tensor overlapping_view(const Tensor& padded, const Sliding& window) {
  const int64_t leading = padded.dim() - window.axes();
  at::DimVector sizes(padded.sizes()), strides(padded.strides());
  for (int64_t axis = 0, dim = leading; axis < window.axes(); ++axis, ++dim) {
    sizes.push_back(window.positions(axis, sizes[dim] - 2 * window.padding[axis]));
    strides.push_back(strides[dim] * window.stride[axis]);
    sizes[dim] = window.kernel[axis];
    strides[dim] *= window.dilation[axis];
  }
  return restrided(padded, sizes, strides);
}

void add_taps(const Tensor& places, const Tensor& patches, const Sliding& window, int64_t axis, const char* name) {
  if (axis == window.axes()) {
    Expression e(name, places.sizes(), places.scalar_type());
    e.store(places, e.load(places) + e.load(patches));
    return e.record();
  }
  const int64_t dim = places.dim() - 2 * window.axes() + axis;
  for (int64_t tap = 0; tap < window.kernel[axis]; tap += taps_apart(window, axis)) {
    const int64_t count = std::min(taps_apart(window, axis), window.kernel[axis] - tap);
    add_taps(sliced(places, dim, tap, count), sliced(patches, dim, tap, count), window, axis + 1, name);
  }
}

// The arguments from `first` on are (kernel_size, dilation, padding, stride).
Sliding unpack_sliding(const Call& call, size_t first) {
  return {.kernel = call.integers(first),
          .stride = call.integers(first + 3),
          .padding = call.integers(first + 2),
          .dilation = call.integers(first + 1)};
}

const Native im2col("im2col", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Sliding window = unpack_sliding(call, 1);
  if (!self.is_floating_point() || (self.dim() != 3 && self.dim() != 4) || self.numel() == 0 || window.axes() != 2 ||
      !window.valid())
    return false;
  at::DimVector sizes(self.sizes().slice(0, self.dim() - 2));
  sizes.back() *= window.kernel[0] * window.kernel[1];
  sizes.push_back(window.positions(0, self.size(-2)) * window.positions(1, self.size(-1)));
  if (sizes.back() == 0) return false;
  const Tensor patches = patches_of(call.name, self, window);
  const Tensor out = empty(sizes, self.scalar_type());
  record_copy(call.name, reshaped(out, patches.sizes()), patches);
  return call.returns(out);
});

const Native col2im("col2im", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector output_size = call.integers(1);
  const Sliding window = unpack_sliding(call, 2);
  if (!self.is_floating_point() || (self.dim() != 2 && self.dim() != 3) || self.numel() == 0 || window.axes() != 2 ||
      output_size.size() != 2 || !window.valid() || !window.is_summable() || std::ranges::min(output_size) < 1)
    return false;
  const int64_t taps = window.kernel[0] * window.kernel[1];
  const int64_t down = window.positions(0, output_size[0]), across = window.positions(1, output_size[1]);
  if (self.size(-2) % taps != 0 || self.size(-1) != down * across) return false;
  at::DimVector sizes(self.sizes().slice(0, self.dim() - 1));
  sizes.back() /= taps;
  at::DimVector patch_sizes = sizes;
  patch_sizes.append({window.kernel[0], window.kernel[1], down, across});
  sizes.append(output_size);
  const Tensor sums = summed_patches(call.name, self.reshape(patch_sizes), window, sizes);
  return call.returns(copied(call.name, sums, self.scalar_type(), at::MemoryFormat::Contiguous));
});

const Native unfold_backward("unfold_backward", [](Call& call) {
  const Tensor& grad = call.tensor(0);
  at::DimVector sizes = call.integers(1);
  const int64_t given_dim = call.integer(2);
  const Sliding window{.kernel = {call.integer(3)}, .stride = {call.integer(4)}, .padding = {0}, .dilation = {1}};
  if (!grad.is_floating_point() || sizes.empty() || grad.numel() == 0 || !window.valid() || !window.is_summable())
    return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, sizes.size());
  at::DimVector expected = sizes;
  expected[dim] = window.positions(0, sizes[dim]);
  expected.push_back(window.kernel[0]);
  if (grad.sizes() != IntArrayRef(expected)) return false;
  std::rotate(sizes.begin() + dim, sizes.begin() + dim + 1, sizes.end());
  const Tensor sums = summed_patches(call.name, grad.movedim(dim, -1), window, sizes).movedim(-1, dim);
  return call.returns(contiguous(call.name, sums, grad.scalar_type()));
});

}  // namespace

bool Sliding::valid() const {
  const auto holds = [&](IntArrayRef values, int64_t least) {
    return values.size() == kernel.size() &&
           std::ranges::all_of(values, [&](int64_t value) { return value >= least && value < (1 << 30); });
  };
  return holds(kernel, 1) && holds(stride, 1) && holds(padding, 0) && holds(dilation, 1);
}

bool Sliding::is_summable() const {
  constexpr double kMostKernels = 512;
  double kernels = 1;
  for (int64_t axis = 0; axis < axes(); ++axis) kernels *= ceil_div(kernel[axis], taps_apart(*this, axis));
  return kernels <= kMostKernels;
}

Tensor patches_of(const char* name, const Tensor& image, const Sliding& window) {
  if (std::ranges::max(window.padding) == 0) return overlapping_view(image, window);
  const Tensor padded = padded_zeros(name, image.sizes(), window, image.scalar_type());
  record_copy(name, without_padding(padded, window), image);
  return overlapping_view(padded, window);
}

Tensor summed_patches(const char* name, const Tensor& patches, const Sliding& window, IntArrayRef sizes) {
  const Tensor padded = padded_zeros(name, sizes, window, computed_as(patches.scalar_type()));
  add_taps(overlapping_view(padded, window), patches, window, 0, name);
  return without_padding(padded, window);
}

}  // namespace singa::aten
