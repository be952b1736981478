// grid_sample in two and three dimensions. Along each axis a sample has one, two or four taps. Each combination of taps
// is a gather of one pixel's channels, and the input's gradient is the same as a scatter.
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;

enum Interpolation : int64_t { kBilinear, kNearest, kBicubic };
enum GridPadding : int64_t { kZeros, kBorder, kReflection };

// The tensors have a value for each sample, and the sizes [N, samples, 1].
struct GridTap {
  Tensor position;  // a whole number, or -1 outside the input
  Tensor weight;
  Tensor slope;  // of the weight, by the grid's coordinate
};

// One of the input's pixels for each sample.
struct Corner {
  Tensor pixel;  // its number in the image, or -1
  std::vector<const GridTap*> taps;
};

class GridSampler {
 public:
  // The arguments from `first` on are (input, grid, interpolation_mode, padding_mode, align_corners).
  GridSampler(const Call& call, size_t first)
      : input(call.tensor(first)),
        grid(call.tensor(first + 1)),
        name_(call.name),
        interpolation_(call.integer(first + 2)),
        padding_(call.integer(first + 3)),
        align_corners_(call.flag(first + 4)),
        dtype_(computed_as(input.scalar_type())) {}

  bool valid(int64_t axes) const {
    constexpr int64_t kExactInFloat = 1 << 24;
    return input.is_floating_point() && grid.dtype() == input.dtype() && input.dim() == 2 + axes &&
           grid.dim() == 2 + axes && grid.size(-1) == axes && grid.size(0) == input.size(0) && input.numel() > 0 &&
           grid.numel() > 0 && std::ranges::max(input.sizes().slice(2)) < kExactInFloat &&
           interpolation_ >= kBilinear && interpolation_ <= (axes == 2 ? kBicubic : kNearest) && padding_ >= kZeros &&
           padding_ <= kReflection;
  }

  // The CPU's kernel for images is vectorised over the samples, and is three to six times as fast on large outputs.
  bool is_outrun() const {
    constexpr int64_t kMostOutputs = 1 << 16;
    return input.dim() == 4 && c10::multiply_integers(output_sizes()) > kMostOutputs && may_prefer_fallback();
  }

  at::DimVector output_sizes() const {
    at::DimVector sizes{input.size(0), input.size(1)};
    sizes.append(grid.sizes().begin() + 1, grid.sizes().end() - 1);
    return sizes;
  }

  void locate() {
    const Tensor points = grid.reshape({grid.size(0), -1, grid.size(-1)});
    per_sample_ = {points.size(0), points.size(1), 1};
    per_channel_ = {points.size(0), points.size(1), input.size(1)};
    for (int64_t axis = 0; axis < points.size(2); ++axis)
      taps_.push_back(taps_along(sliced(points, 2, axis, 1), input.size(-1 - axis)));
    add_corners({});
  }

  Tensor forward() const {
    const Tensor table = by_pixel(input);
    Tensor sum;
    for (const Corner& corner : corners_) {
      const Lookup lookup = pixels_of(table, corner);
      const Tensor weight = weight_of(corner);
      sum = evaluated(name_, per_channel_, dtype_, [&](Expression& e) {
        const Term value = e.gather(lookup);
        return sum.defined() ? apply(F::AddScaled, e.load(sum), value, e.load(weight)) : value * e.load(weight);
      });
    }
    return copied(name_, sum.mT(), input.scalar_type(), at::MemoryFormat::Contiguous).view(output_sizes());
  }

  Tensor input_grad(const Tensor& grads) const {
    const Tensor sums =
        filled(name_, {input.size(0), input.numel() / input.size(0) / input.size(1), input.size(1)}, dtype_, 0);
    for (const Corner& corner : corners_) {
      const Lookup lookup = pixels_of(sums, corner);
      Expression e(name_, per_channel_, dtype_);
      e.scatter(lookup, ReduceOp::Sum, e.load(grads) * e.load(weight_of(corner)));
      e.record();
    }
    return contiguous(name_, sums.mT(), input.scalar_type()).view(input.sizes());
  }

  Tensor grid_grad(const Tensor& grads) const {
    if (interpolation_ == kNearest) return filled(name_, grid.sizes(), grid.scalar_type(), 0);
    const Tensor table = by_pixel(input);
    std::vector<Tensor> sums(taps_.size());
    for (const Corner& corner : corners_) {
      const Lookup lookup = pixels_of(table, corner);
      const Tensor dots = empty(per_sample_, dtype_);
      Expression e(name_, per_channel_, dtype_);
      e.reduce(dots, ReduceOp::Sum, e.gather(lookup) * e.load(grads));
      e.record();
      for (int64_t axis = 0; axis < std::ssize(sums); ++axis) {
        const Tensor slope = weight_of(corner, axis);
        sums[axis] = sums[axis].defined() ? sums[axis].addcmul(dots, slope) : dots.mul(slope);
      }
    }
    const Tensor out = empty(grid.sizes(), grid.scalar_type());
    const Tensor points = out.view({per_sample_[0], per_sample_[1], -1});
    for (int64_t axis = 0; axis < std::ssize(sums); ++axis) record_copy(name_, sliced(points, 2, axis, 1), sums[axis]);
    return out;
  }

  // [N, pixels, C], in which a pixel's channels lie together.
  Tensor by_pixel(const Tensor& image) const {
    return contiguous(name_, image.movedim(1, -1), dtype_).view({image.size(0), -1, image.size(1)});
  }

  const Tensor& input;
  const Tensor& grid;

 private:
  // A coordinate in pixels, and its derivative.
  struct Place {
    Term value, slope;
  };

  Place padded(Place place, int64_t size) const {
    if (padding_ == kZeros) return place;
    auto [x, slope] = place;
    if (padding_ == kReflection && (size > 1 || !align_corners_)) {
      const double edge = align_corners_ ? 0 : -0.5, period = 2 * (align_corners_ ? size - 1 : size);
      const Term distance = apply(F::Abs, x - edge);
      const Term rest = distance - apply(F::Trunc, distance / period) * period;
      const Term is_mirrored = apply(F::Xor, apply(F::Lt, x, edge), apply(F::Gt, rest, period - rest));
      slope = apply(F::Where, is_mirrored, apply(F::Neg, slope), slope);
      x = apply(F::Min, rest, period - rest) + edge;
    }
    const Term is_above_zero = apply(F::Gt, x, 0);  // false for NaN, which is clamped to zero
    return {apply(F::Where, is_above_zero, apply(F::Min, x, size - 1), 0),
            apply(F::Where, apply(F::And, is_above_zero, apply(F::Lt, x, size - 1)), slope, 0)};
  }

  // Keys' cubic kernel with a = -3/4, and its derivative, at a distance of up to one or of one to two.
  static Place cubic(Term x, bool is_far) {
    constexpr double a = -0.75;
    if (is_far) return {((x * a - 5 * a) * x + 8 * a) * x - 4 * a, (x * (3 * a) - 10 * a) * x + 8 * a};
    return {(x * (a + 2) - (a + 3)) * x * x + 1, (x * (3 * (a + 2)) - 2 * (a + 3)) * x};
  }

  std::vector<GridTap> taps_along(const Tensor& coordinates, int64_t size) const {
    const Tensor centres = empty(per_sample_, dtype_), slopes = empty(per_sample_, dtype_);
    Expression centre(name_, per_sample_, dtype_);
    const double scale = (align_corners_ ? size - 1 : size) / 2.;
    const Term shifted = centre.load(coordinates) + 1;
    Place place{align_corners_ ? shifted * scale : apply(F::AddScaled, centre.constant(-0.5), shifted, scale),
                centre.constant(scale)};
    if (interpolation_ != kBicubic) place = padded(place, size);  // bicubic pads each tap instead
    centre.store(centres, place.value);
    centre.store(slopes, place.slope);
    centre.record();

    std::vector<GridTap> taps;
    const int first = interpolation_ == kBicubic ? -1 : 0;
    const int last = interpolation_ == kBicubic ? 2 : interpolation_ == kBilinear ? 1 : 0;
    for (int step = first; step <= last; ++step) {
      const auto base = [&](Expression& e) {
        return apply(interpolation_ == kNearest ? F::Round : F::Floor, e.load(centres));
      };
      const auto weight = [&](Expression& e) -> Place {
        if (interpolation_ == kNearest) return {e.constant(1), e.constant(0)};
        const Term fraction = e.load(centres) - base(e);
        const Term distance = step > 0 ? step - fraction : fraction - step;
        const Place kernel = interpolation_ == kBicubic ? cubic(distance, step == first || step == last)
                                                        : Place{step > 0 ? fraction : 1 - fraction, e.constant(-1)};
        return {kernel.value, kernel.slope * e.load(slopes) * (step > 0 ? -1 : 1)};
      };
      const Tensor position = evaluated(name_, per_sample_, dtype_, [&](Expression& e) {
        Term x = base(e) + step;
        if (interpolation_ == kBicubic) x = padded({x, x}, size).value;
        return apply(F::Where, apply(F::And, apply(F::Ge, x, 0), apply(F::Lt, x, size)), x, -1);
      });
      taps.push_back({position, evaluated(name_, per_sample_, dtype_, [&](Expression& e) { return weight(e).value; }),
                      evaluated(name_, per_sample_, dtype_, [&](Expression& e) { return weight(e).slope; })});
    }
    return taps;
  }

  void add_corners(std::vector<const GridTap*> chosen) {
    if (chosen.size() < taps_.size()) {
      const std::vector<GridTap>& choices = taps_[chosen.size()];
      chosen.push_back(nullptr);
      for (const GridTap& tap : choices) {
        chosen.back() = &tap;
        add_corners(chosen);
      }
      return;
    }
    const Tensor pixel = evaluated(name_, per_sample_, at::kLong, [&](Expression& e) {
      Term number = e.load(chosen.back()->position), least = number;
      for (int64_t axis = std::ssize(chosen) - 1; axis-- > 0;) {
        const Term position = e.load(chosen[axis]->position);
        number = apply(F::AddScaled, position, number, input.size(-1 - axis));
        least = apply(F::Min, least, position);
      }
      return apply(F::Where, apply(F::Lt, least, 0), -1, number);
    });
    corners_.push_back({pixel, std::move(chosen)});
  }

  Lookup pixels_of(const Tensor& table, const Corner& corner) const {
    return look_up(name_, table, 1, corner.pixel, {.has_ignored = true, .ignored = -1});
  }

  // With `by_axis`, the weight's derivative by that coordinate. The CPU's kernel for volumes skips a corner outside the
  // input, where the one for images multiplies zero by its weight, which may be NaN.
  Tensor weight_of(const Corner& corner, int64_t by_axis = -1) const {
    return evaluated(name_, per_sample_, dtype_, [&](Expression& e) {
      const auto factor = [&](int64_t axis) {
        return e.load(axis == by_axis ? corner.taps[axis]->slope : corner.taps[axis]->weight);
      };
      const Term product = factor(0) * factor(1);
      return corner.taps.size() == 2 ? product
                                     : apply(F::Where, apply(F::Lt, e.load(corner.pixel), 0), 0, product * factor(2));
    });
  }

  const char* name_;
  int64_t interpolation_, padding_;
  bool align_corners_;
  ScalarType dtype_;
  at::DimVector per_sample_, per_channel_;
  std::vector<std::vector<GridTap>> taps_;  // for each axis, from the innermost
  std::vector<Corner> corners_;
};

template <int64_t axes>
bool grid_sample(Call& call) {
  GridSampler sampler(call, 0);
  if (!sampler.valid(axes) || sampler.is_outrun()) return false;
  sampler.locate();
  return call.returns(sampler.forward());
}

template <int64_t axes>
bool grid_sample_backward(Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const c10::List<bool> output_mask = call[6].toBoolList();
  GridSampler sampler(call, 1);
  if (!sampler.valid(axes) || sampler.is_outrun() || grad_output.dtype() != sampler.input.dtype() ||
      grad_output.sizes() != IntArrayRef(sampler.output_sizes()))
    return false;
  sampler.locate();
  const Tensor grads = sampler.by_pixel(grad_output);
  return call.returns(output_mask[0] ? sampler.input_grad(grads) : Tensor(), sampler.grid_grad(grads));
}

const Native grid_sampler_2d("grid_sampler_2d", grid_sample<2>);
const Native grid_sampler_3d("grid_sampler_3d", grid_sample<3>);
const Native grid_sampler_2d_backward("grid_sampler_2d_backward", grid_sample_backward<2>);
const Native grid_sampler_3d_backward("grid_sampler_3d_backward", grid_sample_backward<3>);

}  // namespace
}  // namespace singa::aten
