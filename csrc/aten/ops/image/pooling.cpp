// Maximum, average and adaptive average pooling in two dimensions.
#include "aten/ops/image/pooling.h"

namespace singa::aten {
namespace {

const Native max_pool("max_pool2d_with_indices", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const PoolArguments options = unpack_max_options(call, 1);
  Pooling p(call.name, self);
  if (!p.slide(options)) return false;
  const Tensor indices = p.allocate(p.output_sizes, at::kLong);
  return call.returns(p.run(Op::MaxPool, self, p.output_sizes, indices), indices);
});

const Native max_pool_backward("max_pool2d_with_indices_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const PoolArguments options = unpack_max_options(call, 2);
  const Tensor& indices = call.tensor(7);
  Pooling p(call.name, self);
  return p.slide(options) && p.is_output(indices, at::kLong) && p.gradient(call, Op::MaxPoolGrad, grad_output, indices);
});

const Native avg_pool("avg_pool2d", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const PoolArguments options = unpack_average_options(call, 1);
  Pooling p(call.name, self);
  return p.slide(options) && p.average(call);
});

const Native avg_pool_backward("avg_pool2d_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const PoolArguments options = unpack_average_options(call, 2);
  Pooling p(call.name, self);
  return p.slide(options) && p.gradient(call, Op::AvgPoolGrad, grad_output);
});

const Native adaptive_pool("_adaptive_avg_pool2d", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector output_size = call.integers(1);
  Pooling p(call.name, self);
  return p.adapt_to(output_size) && p.average(call);
});

const Native adaptive_pool_backward("_adaptive_avg_pool2d_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  Pooling p(call.name, self);
  return grad_output.dim() >= 2 && p.adapt_to(grad_output.sizes().slice(grad_output.dim() - 2)) &&
         p.gradient(call, Op::AvgPoolGrad, grad_output);
});

}  // namespace
}  // namespace singa::aten
