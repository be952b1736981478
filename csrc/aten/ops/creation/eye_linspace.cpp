// eye and linspace, as programs over positions.
#include "aten/native.h"

namespace singa::aten {
namespace {

using F = Formula;

const Native eye("eye.out eye.m_out", [](Call& call) {
  const int64_t n = call.integer(0);
  const int64_t m = call.size() > 2 ? call.integer(1) : n;
  const Tensor& out = call.tensor(call.size() - 1);
  if (n < 0 || m < 0 || out.numel() != 0) return false;
  resize_tensor(out, {n, m}, std::nullopt);
  // A small one is a single program, which its readers can fuse.
  constexpr int64_t kMostCompared = 1 << 16;
  if (out.numel() > kMostCompared) {
    out.zero_().diagonal().fill_(1);
    return call.returns(out);
  }
  Expression e(call.name, {n, m}, at::kLong);
  e.store(out, apply(F::Eq, e.load(iota(call.name, n).unsqueeze(1)), e.load(iota(call.name, m))));
  e.record();
  return call.returns(out);
});

// As on the CPU, the second half is counted back from the end, so that both ends are exact.
const Native linspace("linspace.out", [](Call& call) {
  const c10::Scalar start = call.scalar(0);
  const c10::Scalar end = call.scalar(1);
  const int64_t steps = call.integer(2);
  const Tensor& out = call.tensor(3);
  const ScalarType dtype = out.scalar_type();
  if ((dtype != at::kFloat && dtype != at::kDouble) || !fits(start, dtype) || !fits(end, dtype) || steps < 2 ||
      out.sizes() != IntArrayRef(steps) || !out.is_contiguous())
    return false;
  const Tensor positions = iota(call.name, steps);
  Expression e(call.name, {steps}, dtype);
  const Term first = e.constant(start), last = e.constant(end), position = e.load(positions, at::kLong);
  const Term step = (last - first) / (steps - 1);
  const Term forwards = apply(F::AddScaled, first, step, position);
  const Term backwards = apply(F::SubScaled, last, step, (steps - 1) - position);
  e.store(out, apply(F::Where, e.cast(apply(F::Lt, position, steps / 2), dtype), forwards, backwards));
  e.record();
  return call.returns(out);
});

}  // namespace
}  // namespace singa::aten
