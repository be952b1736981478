// Calls that PyTorch's CUDA kernels take and its CPU kernels refuse, composed of other ops. Libraries make them on any
// device that is not the CPU. The 16-bit floats are handled for all ops at once, in fallback/widening.cpp.
#include <ATen/native/Resize.h>
#include <ATen/ops/convolution.h>

#include "aten/native.h"

namespace singa::aten {
namespace {

// Returns the result, through `out` if that is defined.
bool returns_or_writes(Call& call, const Tensor& out, const Tensor& result) {
  if (!out.defined()) return call.returns(result);
  at::native::resize_output(out, result.sizes());
  return call.returns(out.copy_(result));
}

// The histogram of integers, with counts of the same dtype. Mixture-of-experts models count tokens with it.
const Native histc("histc histc.out", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t bins = call.integer(1);
  const c10::Scalar given_min = call.scalar(2);
  const c10::Scalar given_max = call.scalar(3);
  const Tensor out = call.size() > 4 ? call.tensor(4) : Tensor();
  if (!c10::isIntegralType(self.scalar_type(), false)) return false;
  const int64_t min = given_min.toLong();
  const int64_t max = given_max.toLong();
  TORCH_CHECK(bins > 0, "histc: bins must be > 0, and is ", bins);
  TORCH_CHECK(min <= max, "histc: max must be larger than min, and got min=", min, " and max=", max);
  const Tensor counts = empty({bins}, at::kLong).zero_();
  if (self.numel() > 0) {
    const Tensor values = self.to(at::kLong).flatten();
    const Tensor least = min == max ? values.amin() : empty({}, at::kLong).fill_(min);
    const Tensor most = min == max ? values.amax() : empty({}, at::kLong).fill_(max);
    // A range of one value grows by one on each side.
    const Tensor margin = least.eq(most).to(at::kLong);
    const Tensor low = least.sub(margin);
    const Tensor high = most.add(margin);
    const Tensor bin_numbers = values.sub(low).to(at::kDouble).mul(bins).div(high.sub(low).to(at::kDouble));
    const Tensor inside = values.ge(low).logical_and(values.le(high));
    counts.scatter_add_(0, bin_numbers.clamp(0, bins - 1).to(at::kLong), inside.to(at::kLong));
  }
  return returns_or_writes(call, out, counts.to(self.scalar_type()));
});

const Native trace("trace", [](Call& call) {
  const Tensor& self = call.tensor(0);
  return self.dim() == 2 && call.returns(self.diagonal().sum());
});

const Native nansum(
    "nansum nansum.out",
    [](Call& call) {
      const Tensor& self = call.tensor(0);
      const at::DimVector dim = call.integers(1);
      const bool keepdim = call.flag(2);
      const std::optional<ScalarType> dtype = call[3].toOptional<ScalarType>();
      const Tensor out = call.size() > 4 ? call.tensor(4) : Tensor();
      if (!self.is_complex()) return false;
      return returns_or_writes(call, out, self.masked_fill(self.isnan(), 0).sum(IntArrayRef(dim), keepdim, dtype));
    },
    Accepts::AnyDtype);

// Unlike in dropout, `p` is the probability of keeping an element.
const Native fused_dropout("_fused_dropout", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const double p = call.real(1);
  const auto generator = call[2].toOptional<at::Generator>();
  const Tensor mask = empty_like(self, at::kByte).bernoulli_(p, generator);
  return call.returns(self.mul(mask).mul_(1 / p), mask);
});

const Native masked_scale("_masked_scale", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mask = call.tensor(1);
  const double scale = call.real(2);
  return call.returns(self.mul(mask).mul_(scale));
});

const Native depthwise("_conv_depthwise2d _conv_depthwise2d.out conv_depthwise3d", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& weight = call.tensor(1);
  const Tensor& bias = call.tensor(3);
  const at::DimVector stride = call.integers(4);
  const at::DimVector padding = call.integers(5);
  const at::DimVector dilation = call.integers(6);
  const Tensor out = call.size() > 7 ? call.tensor(7) : Tensor();
  const int64_t groups = self.size(1);
  return returns_or_writes(call, out,
                           at::convolution(self, weight, bias, stride, padding, dilation, false, {0}, groups));
});

}  // namespace
}  // namespace singa::aten
