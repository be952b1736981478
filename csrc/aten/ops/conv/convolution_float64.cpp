// A convolution of doubles, in any number of dimensions, as a matrix product for each sample and group. The right
// operand has a column for each patch of the input.
#include "aten/ops/conv/convolution.h"
#include "aten/ops/matmul/multiply.h"

namespace singa::aten {

Tensor convolve_doubles(const char* name, Op op, const Sliding& window, int64_t groups, const Tensor& first,
                        const Tensor& second, const Tensor& bias, IntArrayRef sizes) {
  const IntArrayRef output = op == Op::Conv ? sizes : first.sizes();
  const int64_t batch = output[0];
  const int64_t pixels = c10::multiply_integers(output.slice(2));
  const auto by_pixel = [&](const Tensor& t) {
    return contiguous(name, t, at::kDouble).view({batch * groups, -1, pixels});
  };
  const auto filters = [&] {
    return second.reshape({1, groups, output[1] / groups, -1}).expand({batch, -1, -1, -1}).flatten(0, 1);
  };
  if (op == Op::ConvWeightGrad) {
    const Tensor by_sample = multiply(name, by_pixel(first), by_pixel(patches_of(name, second, window)).mT());
    return by_sample.view({batch, -1}).sum(0).view(sizes);
  }
  Tensor result;
  if (op == Op::Conv) {
    result = multiply(name, filters(), by_pixel(patches_of(name, first, window))).view(sizes);
  } else {
    at::DimVector patch_sizes{batch, sizes[1]};
    patch_sizes.append(window.kernel);
    patch_sizes.append(output.begin() + 2, output.end());
    result = summed_patches(name, multiply(name, filters().mT(), by_pixel(first)).view(patch_sizes), window, sizes);
  }
  at::DimVector by_channel(sizes.size() - 1, 1);
  by_channel[0] = sizes[1];
  return bias.defined() ? result.add(bias.reshape(by_channel)) : result;
}

}  // namespace singa::aten
