// The convolutions that have no primitive of their own. Each function takes the operands of the primitive `op`, which
// is Conv, ConvInputGrad or ConvWeightGrad, and returns a view of a new tensor that has the result's `sizes`.
#pragma once

#include "aten/ops/conv/patches.h"

namespace singa::aten {

// A program sums the taps along the depth, and has a stream for each.
constexpr int64_t kMostDepthTaps = 16;

// `plane` is the window over height and width.
Tensor convolve_volumes(const char* name, Op op, const Sliding& window, Window plane, const Tensor& first,
                        const Tensor& second, const Tensor& bias, IntArrayRef sizes);

Tensor convolve_doubles(const char* name, Op op, const Sliding& window, int64_t groups, const Tensor& first,
                        const Tensor& second, const Tensor& bias, IntArrayRef sizes);

}  // namespace singa::aten
