// Maximum, average and adaptive average pooling over volumes: first within each plane, and then along the depth.
#include "aten/ops/image/pooling.h"
#include "aten/ops/image/volumes.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

class VolumePooling {
 public:
  VolumePooling(const char* name, const Tensor& input) : name_(name), input_(input) {}

  // These two set the windows and the sizes, and return false if our kernels do not take the call.
  bool slide(PoolArguments options, bool averages) {
    if (options.stride.empty()) options.stride = options.kernel_size;
    PoolArguments in_planes = options, in_depth = options;
    for (const auto field :
         {&PoolArguments::kernel_size, &PoolArguments::stride, &PoolArguments::padding, &PoolArguments::dilation}) {
      const at::DimVector& values = options.*field;
      if (values.size() != 1 && values.size() != 3) return false;
      in_planes.*field = {values[values.size() / 2], values.back()};
      in_depth.*field = {values[0], field != &PoolArguments::padding};
    }
    if (options.divisor_override) in_depth.divisor_override = 1;
    const auto is_smaller_than_kernel = [&] {
      return input_.size(-3) < in_depth.kernel_size[0] || input_.size(-2) < in_planes.kernel_size[0] ||
             input_.size(-1) < in_planes.kernel_size[1];
    };
    return work_out([&](Pooling& p) { return p.slide(in_planes); }, [&](Pooling& p) { return p.slide(in_depth); }) &&
           !(averages && is_smaller_than_kernel());
  }

  bool adapt_to(IntArrayRef sizes) {
    return sizes.size() == 3 && work_out([&](Pooling& p) { return p.adapt_to(sizes.slice(1)); },
                                         [&](Pooling& p) { return p.adapt_to({sizes[0], sizes[1] * sizes[2]}); });
  }

  bool is_output(const Tensor& tensor, ScalarType dtype) const {
    return tensor.scalar_type() == dtype && tensor.sizes() == IntArrayRef(output_).slice(5 - input_.dim());
  }

  bool average(Call& call) const {
    const Tensor middle = empty_volume(middle_), out = empty_volume(output_);
    record(name_, {Op::AvgPool, plane_}, {planes_of(as_volume(name_, input_))}, {planes_of(middle)});
    record(name_, {Op::AvgPool, depth_}, {depth_rows_of(middle)}, {depth_rows_of(out)});
    return call.returns(contiguous_result(out));
  }

  bool average_gradient(Call& call, const Tensor& grad_output) const {
    if (!is_output(grad_output, input_.scalar_type())) return false;
    const Tensor middle = empty_volume(middle_), grad = empty_volume(whole_);
    record(name_, {Op::AvgPoolGrad, depth_}, {depth_rows_of(as_volume(name_, grad_output))}, {depth_rows_of(middle)});
    record(name_, {Op::AvgPoolGrad, plane_}, {planes_of(middle)}, {planes_of(grad)});
    return call.returns(contiguous_result(grad));
  }

  bool maximum(Call& call) const {
    const Tensor middle = empty_volume(middle_), in_plane = empty_volume(middle_, at::kLong);
    const Tensor out = empty_volume(output_), in_middle = empty_volume(output_, at::kLong);
    record(name_, {Op::MaxPool, plane_}, {planes_of(as_volume(name_, input_))},
           {planes_of(middle), planes_of(in_plane)});
    record(name_, {Op::MaxPool, depth_}, {depth_rows_of(middle)}, {depth_rows_of(out), depth_rows_of(in_middle)});
    const Tensor positions = by_voxel(in_middle);
    const Lookup winners = look_up(name_, by_voxel(in_plane), 1, positions, {});
    const Tensor indices = empty_volume(output_, at::kLong);
    Expression e(name_, positions.sizes(), at::kLong);
    const Term plane = apply(Formula::Floor, e.load(positions, at::kDouble) / (output_[3] * output_[4]));
    e.store(by_voxel(indices), apply(Formula::AddScaled, e.gather(winners), plane, whole_[3] * whole_[4]));
    e.record();
    return call.returns(result(out), like_input(name_, indices, input_, at::kLong));
  }

  bool maximum_gradient(Call& call, const Tensor& grad_output, const Tensor& indices) const {
    if (!is_output(grad_output, input_.scalar_type()) || !is_output(indices, at::kLong)) return false;
    const Tensor grad = empty_volume(whole_);
    const Lookup winners = look_up(name_, by_voxel(grad), 1, by_voxel(as_volume(name_, indices, at::kLong)), {});
    const Tensor values = by_voxel(as_volume(name_, grad_output));
    record_fill(name_, grad, 0);
    Expression e(name_, values.sizes(), at::kFloat);
    e.scatter(winners, ReduceOp::Sum, e.load(values));
    e.record();
    return call.returns(result(grad));
  }

 private:
  // Each function sets a two-dimensional pooling's window. The tensors here only carry sizes, and get no memory.
  bool work_out(const auto& set_plane, const auto& set_depth) {
    if ((input_.dim() != 4 && input_.dim() != 5) || !is_float_like(input_.scalar_type()) || input_.numel() == 0)
      return false;
    whole_ = input_.sizes();
    if (input_.dim() == 4) whole_.insert(whole_.begin(), 1);
    const Tensor planes = planes_of(empty_volume(whole_));
    Pooling in_planes(name_, planes);
    if (!set_plane(in_planes)) return false;
    middle_ = {whole_[0], whole_[1], whole_[2], in_planes.output_sizes[2], in_planes.output_sizes[3]};
    const Tensor rows = depth_rows_of(empty_volume(middle_));
    Pooling in_depth(name_, rows);
    if (!set_depth(in_depth)) return false;
    output_ = with_size(middle_, 2, in_depth.output_sizes[2]);
    plane_ = in_planes.window;
    depth_ = in_depth.window;
    return true;
  }

  static Tensor by_voxel(const Tensor& volume) {
    return volume.movedim(1, -1).view({volume.size(0), -1, volume.size(1)});
  }
  // The CPU's averages are contiguous, whatever the input's format.
  Tensor contiguous_result(const Tensor& volume) const {
    return copied(name_, input_.dim() == 4 ? volume.squeeze(0) : volume, input_.scalar_type(),
                  at::MemoryFormat::Contiguous);
  }
  Tensor result(const Tensor& volume) const { return like_input(name_, volume, input_, input_.scalar_type()); }

  const char* name_;
  const Tensor& input_;
  at::DimVector whole_, middle_, output_;  // the sizes before, between and after the two steps, with a batch
  Window plane_, depth_;
};

const Native max_pool3d("max_pool3d_with_indices", [](Call& call) {
  const Tensor& self = call.tensor(0);
  VolumePooling p(call.name, self);
  return p.slide(unpack_max_options(call, 1), false) && p.maximum(call);
});

const Native max_pool3d_backward("max_pool3d_with_indices_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const Tensor& indices = call.tensor(7);
  VolumePooling p(call.name, self);
  return p.slide(unpack_max_options(call, 2), false) && p.maximum_gradient(call, grad_output, indices);
});

const Native avg_pool3d("avg_pool3d", [](Call& call) {
  const Tensor& self = call.tensor(0);
  VolumePooling p(call.name, self);
  return p.slide(unpack_average_options(call, 1), true) && p.average(call);
});

const Native avg_pool3d_backward("avg_pool3d_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  VolumePooling p(call.name, self);
  return p.slide(unpack_average_options(call, 2), true) && p.average_gradient(call, grad_output);
});

const Native adaptive_pool3d("_adaptive_avg_pool3d", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector output_size = call.integers(1);
  VolumePooling p(call.name, self);
  return p.adapt_to(output_size) && p.average(call);
});

const Native adaptive_pool3d_backward("_adaptive_avg_pool3d_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  VolumePooling p(call.name, self);
  return grad_output.dim() >= 3 && p.adapt_to(grad_output.sizes().slice(grad_output.dim() - 3)) &&
         p.average_gradient(call, grad_output);
});

}  // namespace
}  // namespace singa::aten
