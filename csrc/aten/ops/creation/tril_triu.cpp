#include "aten/native.h"

namespace singa::aten {
namespace {

// The triangle of each matrix on one side of a diagonal.
template <Formula keeps>
bool triangle(Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t diagonal = call.integer(1);
  constexpr int64_t kFar = int64_t{1} << 60;  // beyond any matrix, and safe to add a row's number to
  if (self.dim() < 2) return false;
  const Tensor out = empty(self.sizes(), self.scalar_type());
  const Tensor limits = iota(call.name, self.size(-2)).add(std::clamp(diagonal, -kFar, kFar));
  Expression e(call.name, self.sizes(), self.scalar_type());
  const Term kept =
      apply(keeps, e.load(iota(call.name, self.size(-1)), at::kLong), e.load(limits.unsqueeze(1), at::kLong));
  e.store(out, apply(Formula::Where, e.cast(kept, self.scalar_type()), e.load(self), 0));
  e.record();
  return call.returns(out);
}

const Native tril("tril", triangle<Formula::Le>);
const Native triu("triu", triangle<Formula::Ge>);

}  // namespace
}  // namespace singa::aten
