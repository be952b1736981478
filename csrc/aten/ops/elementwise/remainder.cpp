// The remainder of integers by a positive number. There is no formula for integer division, so it is done in double.
#include <bit>

#include "aten/native.h"

namespace singa::aten {
namespace {

using F = Formula;

// Up to this, what is left after a first division is exact in a double.
constexpr int64_t kLargestDivisor = int64_t{1} << 50;

// Takes away the divisor times the floor of the quotient. That is the remainder if the value is below 2^52. A larger
// value's quotient is rounded, which leaves a number within 2^12 of the remainder's range.
Term reduce_by(Expression& e, Term value, int64_t divisor) {
  const Term quotient = e.cast(apply(F::Floor, e.cast(value, at::kDouble) / divisor), at::kLong);
  return apply(F::SubScaled, value, quotient, e.constant(divisor));
}

const Native remainder("remainder.Scalar", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const c10::IValue& other = call[1];
  const ScalarType dtype = self.scalar_type();
  if (!c10::isIntegralType(dtype, false) || !other.isInt() || !fits(other.toScalar(), dtype)) return false;
  const int64_t divisor = other.toInt();
  if (divisor <= 0 || divisor > kLargestDivisor) return false;
  Tensor out = empty_beside({self, kNoTensor}, dtype);
  Expression e(call.name, self.sizes(), dtype);
  const Term value = e.load(self);
  if (std::has_single_bit(static_cast<uint64_t>(divisor))) {
    e.store(out, apply(F::BitAnd, value, e.constant(divisor - 1)));
  } else {
    const Term rest = reduce_by(e, value, divisor);
    e.store(out, dtype == at::kLong ? reduce_by(e, rest, divisor) : rest);
  }
  e.record();
  return call.returns(std::move(out));
});

}  // namespace
}  // namespace singa::aten
