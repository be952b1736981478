#include <bit>

#include "aten/native.h"

namespace singa::aten {
namespace {

// Upsampling by whole factors repeats each pixel, so its gradient sums blocks.
struct Blocks {
  // The scales, if given, are the call's last two arguments.
  Blocks(const Call& call, IntArrayRef small, IntArrayRef large) {
    valid = small.size() == 4 && large.size() == 2 && c10::multiply_integers(small) > 0;
    for (int axis = 0; valid && axis < 2; ++axis) {
      const int64_t factor = large[axis] / small[2 + axis];
      // Eager finds the source by a float product, which for other factors can round to its neighbour.
      valid = factor > 0 && std::has_single_bit(static_cast<uint64_t>(factor)) &&
              factor * small[2 + axis] == large[axis] && large[axis] < (1 << 24) &&
              call[call.size() - 2 + axis].toOptional<double>().value_or(factor) == factor;
    }
    if (valid) sizes = {small[0], small[1], small[2], large[0] / small[2], small[3], large[1] / small[3]};
  }

  static Tensor spread(const Tensor& small) { return small.unsqueeze(3).unsqueeze(5); }

  bool valid;
  at::DimVector sizes;  // the large image's, with height and width split
};

const Native upsample("upsample_nearest2d", [](Call& call) {
  const Tensor self = call.tensor(0);
  const at::DimVector size = call.integers(1);
  const Blocks blocks(call, self.sizes(), size);
  if (!blocks.valid || !self.is_floating_point()) return false;
  const Tensor out =
      empty({self.size(0), self.size(1), size[0], size[1]}, self.scalar_type(), self.suggest_memory_format());
  record_copy(call.name, out.view(blocks.sizes), Blocks::spread(self));
  return call.returns(out);
});

const Native upsample_backward("upsample_nearest2d_backward", [](Call& call) {
  const Tensor grad = call.tensor(0);
  const at::DimVector large = call.integers(1), small = call.integers(2);
  const Blocks blocks(call, small, large);
  if (!blocks.valid || !grad.is_floating_point() || grad.sizes() != IntArrayRef{small[0], small[1], large[0], large[1]})
    return false;
  const Tensor out = empty(small, grad.scalar_type(), grad.suggest_memory_format());
  Expression e(call.name, blocks.sizes, grad.scalar_type());
  e.fold(Blocks::spread(out), Fold::Sum, e.load(grad.view(blocks.sizes)));
  e.record();
  return call.returns(out);
});

}  // namespace
}  // namespace singa::aten
