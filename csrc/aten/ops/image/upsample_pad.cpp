// Upsampling, and padding by reflection or replication, in one to three dimensions.
#include "aten/ops/image/volumes.h"

namespace singa::aten {
namespace {

using Mode = Resampling::Mode;

// Floats hold positions exactly up to here.
constexpr int64_t kMostPositions = 1 << 23;

template <int axes>
Tensor as_image(Tensor tensor) {
  if (axes == 1) tensor = tensor.unsqueeze(-2);
  return tensor.dim() == 3 ? tensor.unsqueeze(0) : tensor;
}

// A volume is resampled along its depth, and within its planes.
struct ResamplingRules {
  ResamplingRules(const Resampling& common) : depth(common), plane(common) {}

  // The axes are counted from the last.
  double& scale(int axis) { return axis == 2 ? depth.scale[0] : plane.scale[1 - axis]; }
  int64_t& padding(int axis) { return axis == 2 ? depth.padding[0] : plane.padding[1 - axis]; }

  Resampling depth, plane;
};

Tensor resample_volume(const char* name, const ResamplingRules& rules, const Tensor& from, IntArrayRef sizes,
                       at::MemoryFormat format) {
  const Tensor source = as_volume(name, from);
  const IntArrayRef extent = sizes.slice(sizes.size() - 3);
  const Tensor middle = empty_volume({source.size(0), source.size(1), source.size(2), extent[1], extent[2]});
  const Tensor out = empty_volume({source.size(0), source.size(1), extent[0], extent[1], extent[2]});
  record(name, {Op::Resample, rules.plane}, {planes_of(source)}, {planes_of(middle)});
  record(name, {Op::Resample, rules.depth}, {depth_rows_of(middle)}, {depth_rows_of(out)});
  return sizes.size() == 4 ? like_input(name, out, from, from.scalar_type())
                           : copied(name, out, from.scalar_type(), format);
}

template <int axes>
Tensor resample(const char* name, const ResamplingRules& rules, const Tensor& from, IntArrayRef sizes,
                at::MemoryFormat format) {
  if (axes == 3) return resample_volume(name, rules, from, sizes, format);
  const Tensor out = empty(sizes, at::kFloat, axes == 2 && sizes.size() == 4 ? format : at::MemoryFormat::Contiguous);
  record(name, {Op::Resample, rules.plane}, {as_image<axes>(converted(name, from, at::kFloat))}, {as_image<axes>(out)});
  return converted(name, out, from.scalar_type());
}

// The arguments are (self or grad_output, output_size, [input_size,] [align_corners,] a scale for each axis).
template <Mode mode, int axes, bool backward>
bool upsample(Call& call) {
  const Tensor& from = call.tensor(0);
  const at::DimVector output_size = call.integers(1);
  const at::DimVector input_size = backward ? call.integers(2) : at::DimVector(from.sizes());
  const bool align_corners = mode != Mode::Nearest && call.flag(2 + backward);
  double scales[axes];  // zero for None
  for (int i = 0; i < axes; ++i) scales[i] = call[call.size() - axes + i].toOptional<double>().value_or(0);
  if (!is_float_like(from.scalar_type()) || from.numel() == 0 || input_size.size() != 2 + axes ||
      output_size.size() != axes)
    return false;
  at::DimVector upsampled{input_size[0], input_size[1]};
  upsampled.append(output_size);
  if (backward && from.sizes() != IntArrayRef(upsampled)) return false;
  ResamplingRules rules({mode, align_corners, backward});
  for (int i = 0; i < axes; ++i) {
    const int64_t before = input_size[2 + i];
    const int64_t after = output_size[i];
    const double scale = scales[i];
    if (std::min(before, after) < 1 || std::max(before, after) > kMostPositions) return false;
    // Some of eager's kernels ignore the scale at these two ratios of sizes, so it has to agree with the ratio.
    const bool is_special = after == before || (mode == Mode::Nearest && after == 2 * before);
    if (scale != 0 && (is_special ? scale * before != after : !(scale * kMostPositions > 1))) return false;
    rules.scale(axes - 1 - i) = scale;
  }
  const bool keeps_format = !(backward && mode == Mode::Cubic);
  return call.returns(resample<axes>(call.name, rules, from, backward ? input_size : upsampled,
                                     keeps_format ? from.suggest_memory_format() : at::MemoryFormat::Contiguous));
}

// The arguments are ([grad_output,] self, padding), and the padding starts with the last axis.
template <Mode mode, int axes, bool backward>
bool pad(Call& call) {
  const Tensor& from = call.tensor(0);
  const Tensor& self = call.tensor(backward ? 1 : 0);
  const at::DimVector padding = call.integers(1 + backward);
  if (!is_float_like(self.scalar_type()) || self.numel() == 0 || self.dim() <= axes || self.dim() > 2 + axes ||
      padding.size() != 2 * axes)
    return false;
  ResamplingRules rules({mode, false, backward});
  at::DimVector padded(self.sizes());
  for (int i = 0; i < axes; ++i) {
    int64_t& size = padded[self.dim() - 1 - i];
    const auto [least, most] = std::minmax(padding[2 * i], padding[2 * i + 1]);
    if (least < 0 || most >= (mode == Mode::Reflect ? size : kMostPositions)) return false;
    size += least + most;
    rules.padding(i) = padding[2 * i];
  }
  if (backward && (from.sizes() != IntArrayRef(padded) || from.dtype() != self.dtype())) return false;
  return call.returns(
      resample<axes>(call.name, rules, from, backward ? self.sizes() : padded, self.suggest_memory_format()));
}

template <Mode mode, int axes>
bool register_with_backward(const std::string& name) {
  if constexpr (mode == Mode::Reflect || mode == Mode::Replicate) {
    register_native(name, pad<mode, axes, false>);
    register_native(name + "_backward", pad<mode, axes, true>);
  } else {
    register_native(name, upsample<mode, axes, false>);
    register_native(name + "_backward", upsample<mode, axes, true>);
  }
  return true;
}

[[maybe_unused]] const bool registered[] = {
    register_with_backward<Mode::Nearest, 1>("upsample_nearest1d"),
    register_with_backward<Mode::Nearest, 2>("upsample_nearest2d"),
    register_with_backward<Mode::Nearest, 3>("upsample_nearest3d"),
    register_with_backward<Mode::Linear, 1>("upsample_linear1d"),
    register_with_backward<Mode::Linear, 2>("upsample_bilinear2d"),
    register_with_backward<Mode::Linear, 3>("upsample_trilinear3d"),
    register_with_backward<Mode::Cubic, 2>("upsample_bicubic2d"),
    register_with_backward<Mode::Reflect, 1>("reflection_pad1d"),
    register_with_backward<Mode::Reflect, 2>("reflection_pad2d"),
    register_with_backward<Mode::Reflect, 3>("reflection_pad3d"),
    register_with_backward<Mode::Replicate, 1>("replication_pad1d"),
    register_with_backward<Mode::Replicate, 2>("replication_pad2d"),
    register_with_backward<Mode::Replicate, 3>("replication_pad3d"),
};

}  // namespace
}  // namespace singa::aten
