// The patches that a window covers as it slides over a tensor's last dimensions.
#pragma once

#include "aten/native.h"

namespace singa::aten {

// Each has a value for each of those dimensions.
struct Sliding {
  int64_t axes() const { return std::ssize(kernel); }
  int64_t span(int64_t axis) const { return (kernel[axis] - 1) * dilation[axis] + 1; }
  // How often the window fits along an axis of this size.
  int64_t positions(int64_t axis, int64_t size) const {
    const int64_t room = size + 2 * padding[axis] - span(axis);
    return room < 0 ? 0 : room / stride[axis] + 1;
  }
  // Whether it has a value of each kind for each axis, and sizes that are computed from them cannot overflow.
  bool valid() const;
  // Whether summed_patches needs few enough kernels.
  bool is_summable() const;

  at::DimVector kernel, stride, padding, dilation;
};

// A view of the zero-padded image, whose sizes are the image's leading ones, the kernel's, and then the positions.
Tensor patches_of(const char* name, const Tensor& image, const Sliding& window);

// Its transpose: adds each patch to its place in a new tensor of zeros, and returns a view of that with these sizes.
Tensor summed_patches(const char* name, const Tensor& patches, const Sliding& window, IntArrayRef sizes);

}  // namespace singa::aten
