// A convolution of volumes is one of images, with the taps along the depth moved into the channels of one side.
//
// Unfolding the input lays the planes that an output plane sees side by side. Unfolding the output gives each input
// plane filters for all the taps, whose results are then summed across planes. The narrower side is chosen: that is the
// smaller copy, and it makes the product less thin.
//
// Either would cost a depthwise convolution its kernel, so there both sides are unfolded, and each tap of each channel
// is a group of its own.
#include <set>

#include "aten/ops/conv/convolution.h"
#include "aten/ops/image/volumes.h"
#include "aten/ops/matmul/precision.h"

namespace singa::aten {
namespace {

// Relates a volume to its unfolded form, whose channels are ordered (group, tap, channel). There, plane `d` of a tap is
// the volume's plane d * stride + reach(tap).
struct DepthUnfolding {
  int64_t reach(int64_t tap) const { return first_reach + tap * step; }

  // With several groups, these two views have a dimension for the group before the channels.
  Tensor by_group(const Tensor& volume) const { return groups == 1 ? volume : volume.unflatten(1, {groups, -1}); }
  Tensor part(const Tensor& unfolded, int64_t tap) const {
    const int64_t channels = unfolded.size(1) / groups / taps;
    return sliced(by_group(unfolded), -4, tap * channels, channels);
  }

  Tensor every_stride(const Tensor& volume, int64_t first, int64_t count) const {
    return by_group(volume).slice(-3, first, first + (count - 1) * stride + 1, stride);
  }

  Tensor empty_unfolded(IntArrayRef sizes, ScalarType dtype = at::kFloat) const {
    return empty_volume({sizes[0], taps * sizes[1], depth, sizes[3], sizes[4]}, dtype);
  }

  Tensor unfold(const Tensor& volume, ScalarType dtype) const {
    const Tensor result = empty_unfolded(volume.sizes(), dtype);
    const auto planes_before = [&](int64_t gap) {
      return std::min(depth, ceil_div(std::max<int64_t>(gap, 0), stride));
    };
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Tensor to = part(result, tap);
      const int64_t begin = planes_before(-reach(tap)), end = planes_before(volume.size(2) - reach(tap));
      record_fill(name, sliced(to, -3, 0, begin), 0);
      record_fill(name, sliced(to, -3, end, depth - end), 0);
      if (begin < end)
        record_copy(name, sliced(to, -3, begin, end - begin),
                    every_stride(volume, reach(tap) + begin * stride, end - begin));
    }
    return result;
  }

  // The transpose of `unfold`, plus the bias.
  Tensor fold(const Tensor& unfolded, const Tensor& bias, IntArrayRef sizes) const {
    const Tensor sums = empty_volume(sizes);
    const Tensor addend = bias.defined() ? by_group(bias.reshape({1, -1, 1, 1, 1})) : bias;
    for (int64_t phase = 0; phase < std::min(stride, sizes[2]); ++phase) fold_phase(sums, unfolded, addend, phase);
    return sums;
  }

  // Writes the planes phase, phase + stride and so on. Each stretch of them that the same taps reach is one sum.
  void fold_phase(const Tensor& sums, const Tensor& unfolded, const Tensor& addend, int64_t phase) const {
    const int64_t count = ceil_div(sums.size(2) - phase, stride);
    std::vector<std::pair<int64_t, int64_t>> reaching;  // a tap, and which of those planes its first one is
    std::set<int64_t> ends{count};
    for (int64_t tap = 0; tap < taps; ++tap) {
      if ((reach(tap) - phase) % stride != 0) continue;
      const int64_t first = reaching.emplace_back(tap, (reach(tap) - phase) / stride).second;
      for (const int64_t end : {first, first + depth}) {
        if (end > 0 && end < count) ends.insert(end);
      }
    }
    int64_t begin = 0;
    for (const int64_t end : ends) {
      const Tensor to = every_stride(sums, phase + begin * stride, end - begin);
      Expression e(name, to.sizes(), at::kFloat);
      Term sum = e.load_or(addend, 0);
      for (const auto& [tap, first] : reaching) {
        if (begin >= first && end <= first + depth)
          sum = sum + e.load(sliced(part(unfolded, tap), -3, begin - first, end - begin));
      }
      e.store(to, sum);
      e.record();
      begin = end;
    }
  }

  const char* name;
  int64_t taps, groups;
  int64_t depth;  // of the unfolded form
  int64_t stride, first_reach, step;
};

// A side of the convolution that is not unfolded has none.
using Side = std::optional<DepthUnfolding>;

// The weight as the images' convolution takes it, with the taps among its rows or its columns.
class PlaneFilters {
 public:
  PlaneFilters(IntArrayRef sizes, const Side& output) : sizes_(sizes), row_groups_(output ? output->groups : 0) {}

  at::DimVector sizes() const {
    const int64_t taps = sizes_[2];
    return {sizes_[0] * (row_groups_ ? taps : 1), sizes_[1] * (row_groups_ ? 1 : taps), sizes_[3], sizes_[4]};
  }

  Tensor of(const char* name, const Tensor& weight, ScalarType dtype) const {
    const Tensor ordered = row_groups_ ? weight.unflatten(0, {row_groups_, -1}).movedim(3, 1) : weight.transpose(1, 2);
    return contiguous(name, ordered, dtype).view(sizes());
  }

  Tensor to_weight(const Tensor& filters) const {
    if (!row_groups_) return filters.unflatten(1, {sizes_[2], -1}).transpose(1, 2);
    return filters.unflatten(0, {row_groups_, sizes_[2], -1}).movedim(1, 3).reshape(sizes_);
  }

 private:
  IntArrayRef sizes_;
  int64_t row_groups_;  // zero if the taps are among the columns
};

}  // namespace

Tensor convolve_volumes(const char* name, Op op, const Sliding& window, Window plane, const Tensor& first,
                        const Tensor& second, const Tensor& bias, IntArrayRef sizes) {
  const IntArrayRef input = op == Op::Conv ? first.sizes() : op == Op::ConvInputGrad ? sizes : second.sizes();
  const IntArrayRef output = op == Op::Conv ? sizes : first.sizes();
  const int64_t taps = window.kernel[0], stride = window.stride[0], padding = window.padding[0];
  const int64_t dilation = window.dilation[0], groups = plane.groups;
  // Unfolding the output convolves every input plane, so there must be hardly more of those. In a tie, the result's
  // side is unfolded.
  const bool output_is_narrower = output[1] < input[1] || (output[1] == input[1] && op != Op::ConvInputGrad);
  Side input_side, output_side;
  if (groups > 1 && groups == input[1] && groups == output[1]) {
    input_side = DepthUnfolding{name, taps, 1, output[2], stride, -padding, dilation};
    output_side = DepthUnfolding{name, taps, 1, output[2], 1, 0, 0};
    plane.groups *= taps;
  } else if (output_is_narrower && taps > 1 && stride == 1 && 4 * input[2] <= 5 * output[2]) {
    output_side = DepthUnfolding{name, taps, groups, input[2], 1, padding, -dilation};
  } else {
    input_side = DepthUnfolding{name, taps, groups, output[2], stride, -padding, dilation};
  }

  const ScalarType dtype = factor_type(op, first.scalar_type());
  const auto planes = [&](const Tensor& volume, const Side& side) {
    return planes_of(side ? side->unfold(volume, dtype) : as_volume(name, volume, dtype));
  };
  const PlaneFilters filters(op == Op::ConvWeightGrad ? sizes : second.sizes(), output_side);
  if (op == Op::ConvWeightGrad) {
    const Tensor grad = empty(filters.sizes(), at::kFloat, at::MemoryFormat::ChannelsLast);
    record(name, {op, plane}, {planes(first, output_side), planes(second, input_side)}, {grad});
    return filters.to_weight(grad);
  }
  const Side& from = op == Op::Conv ? input_side : output_side;
  const Side& to = op == Op::Conv ? output_side : input_side;
  const Tensor result = to ? to->empty_unfolded(sizes) : empty_volume(sizes);
  record(name, {op, plane},
         {planes(first, from), filters.of(name, second, dtype), to ? Tensor() : contiguous(name, bias, at::kFloat)},
         {planes_of(result)});
  return to ? to->fold(result, bias, sizes) : result;
}

}  // namespace singa::aten
