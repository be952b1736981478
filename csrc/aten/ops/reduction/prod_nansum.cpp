// prod, nansum, aminmax, count_nonzero, equal, cummax and cummin, which are composed of the other reductions or of
// elementwise steps.
#include "aten/fallback/decomposition.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;

// Multiplies the two halves of the dimension until one element is left. Fusion joins several of these steps.
Tensor product_along(const char* name, Tensor factors, int64_t dim, ScalarType computed) {
  Tensor odd_ones;
  for (int64_t length = factors.size(dim); length > 1; length /= 2) {
    if (length % 2 == 1) {
      const Tensor last = converted(name, sliced(factors, dim, length - 1, 1), computed);
      odd_ones = odd_ones.defined() ? odd_ones.mul(last) : last;
    }
    const int64_t half = length / 2;
    factors = converted(name, sliced(factors, dim, 0, half), computed).mul(sliced(factors, dim, half, half));
  }
  return odd_ones.defined() ? factors.mul(odd_ones) : factors;
}

const Native prod("prod prod.dim_int", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const bool has_dim = call.size() > 2;
  const bool keepdim = has_dim && call.flag(2);
  const auto given_dtype = call[call.size() - 1].toOptional<ScalarType>();
  const ScalarType dtype = given_dtype.value_or(self.is_floating_point() ? self.scalar_type() : at::kLong);
  if (self.numel() == 0 || (has_dim && self.dim() == 0) || !dtype_of(dtype) || dtype == at::kBool) return false;
  const int64_t dim = has_dim ? c10::maybe_wrap_dim(call.integer(1), self.dim()) : 0;
  const Tensor factors = converted(call.name, has_dim ? self : self.reshape(-1), dtype);
  const Tensor product = product_along(call.name, factors, dim, computed_as(dtype));
  return call.returns(copied(call.name, keepdim ? product : product.squeeze(dim), dtype, at::MemoryFormat::Contiguous));
});

// The recorder in ops/cuda_only.cpp has the name, for complex numbers.
const Decomposition real_nansum("nansum", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector dim = call.integers(1);
  const bool keepdim = call.flag(2);
  const auto dtype = call[3].toOptional<ScalarType>();
  if (!is_plain(self)) return false;
  const Tensor terms = self.is_floating_point() ? self.nan_to_num(0, INFINITY, -INFINITY) : self;
  return call.returns(terms.sum(IntArrayRef(dim), keepdim, dtype));
});

const Native aminmax("aminmax", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector dim = call.integers(1);
  const bool keepdim = call.flag(2);
  return self.numel() > 0 && call.returns(self.amin(dim, keepdim), self.amax(dim, keepdim));
});

const Native count_nonzero("count_nonzero.dim_IntList", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector dim = call.integers(1);
  return call.returns(converted(call.name, self, at::kBool).sum(IntArrayRef(dim)));
});

const Native equal("equal", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& other = call.tensor(1);
  if (self.dtype() != other.dtype()) return false;
  return call.returns(self.sizes() == other.sizes() && (self.numel() == 0 || read_count(self.ne(other).sum()) == 0));
});

// A scan by doubling takes a pass for each bit of the length, so on many elements the CPU's one loop wins.
constexpr int64_t kMostScannedByDoubling = 1 << 12;

// As on the CPU, a later element wins a tie, and a NaN wins over any number.
template <Formula reaches>
bool running_extreme(Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& values = call.tensor(1);
  const Tensor& indices = call.tensor(2);
  const int64_t dim = call.integer(3);
  if (self.dim() == 0 || values.sizes() != self.sizes() || indices.sizes() != self.sizes() ||
      values.dtype() != self.dtype() || (self.numel() > kMostScannedByDoubling && may_prefer_fallback()))
    return false;
  const int64_t length = self.size(dim);
  record_copy(call.name, values, self);
  record_copy(call.name, indices, along(iota(call.name, length), c10::maybe_wrap_dim(dim, self.dim()), self.dim()));
  for (int64_t gap = 1; gap < length; gap *= 2) {
    const auto earlier = [&](const Tensor& tensor) { return sliced(tensor, dim, 0, length - gap); };
    const auto later = [&](const Tensor& tensor) { return sliced(tensor, dim, gap, length - gap); };
    Expression e(call.name, later(self).sizes(), self.scalar_type());
    const Term old = e.load(earlier(values)), own = e.load(later(values));
    const Term wins = apply(F::Or, apply(reaches, own, old), apply(F::Ne, own, own));
    const Term position = apply(F::Where, e.cast(wins, at::kLong), e.load(later(indices), at::kLong),
                                e.load(earlier(indices), at::kLong));
    e.store(later(values), apply(F::Where, wins, own, old));
    e.store(later(indices), position);
    e.record();
  }
  return true;
}

const Native cummax("_cummax_helper", running_extreme<F::Ge>);
const Native cummin("_cummin_helper", running_extreme<F::Le>);

}  // namespace
}  // namespace singa::aten
