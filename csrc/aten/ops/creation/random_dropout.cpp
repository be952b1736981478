// Random fills and dropout, as elementwise transforms of Philox draws.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>

#include <cfloat>
#include <numbers>

#include "aten/ops/creation/draws.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;

// Fills `out` with transform(e, draw), where each call of draw() is a fresh uniform term.
void record_random(const char* name, const Tensor& out, const std::optional<at::Generator>& generator,
                   const auto& transform) {
  const ScalarType dtype = out.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  Expression e(name, out.sizes(), dtype);
  const auto draw = [&] { return e.load(filled_with_draws(name, empty_like(out, dtype), generator)); };
  e.store(out, transform(e, draw));
  e.record();
}

// The same for an op in place. Returns as a recorder does.
bool fill_random(Call& call, const Tensor& self, const std::optional<at::Generator>& generator, const auto& transform) {
  if (at::has_internal_overlap(self) == at::MemOverlap::Yes) return false;
  record_random(call.name, self, generator, transform);
  return call.returns(self);
}

const Native uniform("uniform_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const double from = call.real(1);
  const double to = call.real(2);
  const auto generator = call[3].toOptional<at::Generator>();
  const ScalarType dtype = self.scalar_type();
  if (!c10::isFloatingType(dtype) || !(from <= to) || !std::isfinite(to - from) || !fits(from, dtype) ||
      !fits(to, dtype) || !fits(to - from, dtype)) {
    return false;
  }
  return fill_random(call, self, generator, [&](Expression& e, auto draw) {
    const Term value = e.cast(apply(F::AddScaled, e.constant(from), draw(), to - from), dtype);
    // Rounding can reach `to`, which the range excludes.
    return apply(F::Where, apply(F::Lt, value, e.constant(to, dtype)), value, from);
  });
});

// The Box-Muller transform.
Term standard_normal(const auto& draw) {
  const Term radius = apply(F::Sqrt, apply(F::Log, 1 - draw()) * -2);
  return radius * apply(F::Cos, draw() * (2 * std::numbers::pi));
}

const Native normal("normal_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const double mean = call.real(1);
  const double deviation = call.real(2);
  const auto generator = call[3].toOptional<at::Generator>();
  if (!self.is_floating_point() || !(deviation >= 0)) return false;
  return fill_random(call, self, generator, [&](Expression& e, auto draw) {
    return apply(F::AddScaled, e.constant(mean), standard_normal(draw), deviation);
  });
});

const Native normal_of_tensors("normal.Tensor_Tensor", [](Call& call) {
  const Tensor& mean = call.tensor(0);
  const Tensor& deviation = call.tensor(1);
  const auto generator = call[2].toOptional<at::Generator>();
  if (!mean.is_floating_point() || mean.dtype() != deviation.dtype() || mean.sizes() != deviation.sizes() ||
      mean.numel() == 0)
    return false;
  const Tensor wrong = empty({}, at::kBool);
  Expression check(call.name, deviation.sizes(), deviation.scalar_type());
  check.reduce(wrong, ReduceOp::Max, check.cast(apply(F::Not, apply(F::Ge, check.load(deviation), 0)), at::kBool));
  check.record();
  const Tensor zero = zero_unless(call.name, wrong, "normal expects all elements of std >= 0.0");
  Tensor out = empty(mean.sizes(), mean.scalar_type());
  record_random(call.name, out, generator, [&](Expression& e, auto draw) {
    return apply(F::AddScaled, e.load(mean) + e.load(zero), standard_normal(draw), e.load(deviation));
  });
  return call.returns(std::move(out));
});

const Native exponential("exponential_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const double rate = call.real(1);
  const auto generator = call[2].toOptional<at::Generator>();
  if (!self.is_floating_point() || !(rate >= FLT_MIN && rate <= FLT_MAX)) return false;
  // Programs divide by the result or take its logarithm, so a draw of zero is replaced by the next one up.
  const double least_draw = (self.scalar_type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON) / 2;
  return fill_random(call, self, generator, [&](Expression&, auto draw) {
    return apply(F::Log1p, apply(F::Neg, apply(F::Max, draw(), least_draw))) / -rate;
  });
});

const Native bernoulli("bernoulli_.float", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const double p = call.real(1);
  const auto generator = call[2].toOptional<at::Generator>();
  if (!(p >= 0 && p <= 1)) return false;
  return fill_random(call, self, generator, [&](Expression&, auto draw) { return apply(F::Lt, draw(), p); });
});

const Native bernoulli_of_tensor("bernoulli_.Tensor", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& p = call.tensor(1);
  const auto generator = call[2].toOptional<at::Generator>();
  if (!p.is_floating_point() || self.numel() == 0 || !at::is_expandable_to(p.sizes(), self.sizes()) ||
      at::has_internal_overlap(self) == at::MemOverlap::Yes)
    return false;
  const Tensor zero =
      zero_unless(call.name, p.clamp(0, 1).ne(p).any(), "bernoulli: Expected p_in >= 0 && p_in <= 1 to be true");
  return fill_random(call, self, generator,
                     [&](Expression& e, auto draw) { return apply(F::Lt, draw(), e.load(p) + e.load(zero)); });
});

// Over a range of up to this many integers, a double's 53 bits leave a bias of less than one in a million.
constexpr int64_t kWidestRange = int64_t{1} << 32;

const Native random_integers("random_.from", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t from = call.integer(1);
  const auto to = call[2].toOptional<int64_t>();
  const auto generator = call[3].toOptional<at::Generator>();
  const ScalarType dtype = self.scalar_type();
  if (!c10::isIntegralType(dtype, false) || !to || from >= *to || from < -kWidestRange || from > kWidestRange ||
      *to > from + kWidestRange || !fits(from, dtype) || !fits(*to - 1, dtype) ||
      at::has_internal_overlap(self) == at::MemOverlap::Yes)
    return false;
  Expression e(call.name, self.sizes(), at::kDouble);
  const Term draw = e.load(filled_with_draws(call.name, empty_like(self, at::kDouble), generator));
  e.store(self, apply(F::Floor, draw * (*to - from)) + from);
  e.record();
  return call.returns(self);
});

// The order that sorts uniform draws. Beyond this length the CPU's shuffle, which is linear, is much faster.
constexpr int64_t kLongestSortedPermutation = 1 << 12;

const Native randperm("randperm.generator_out", [](Call& call) {
  const int64_t n = call.integer(0);
  const auto generator = call[1].toOptional<at::Generator>();
  const Tensor& out = call.tensor(2);
  // The choice must not depend on strict mode, because it decides what a seed gives.
  if (n < 0 || n > kLongestSortedPermutation || out.scalar_type() != at::kLong || out.sizes() != IntArrayRef(n) ||
      !out.is_contiguous())
    return false;
  if (n == 0) return call.returns(out);
  const Tensor draws = filled_with_draws(call.name, empty({n}, at::kDouble), generator);
  record_copy(call.name, out, std::get<1>(draws.sort(std::optional(true), 0, false)));
  return call.returns(out);
});

// This never falls back, because the CPU's kernel would draw from the CPU's generator, and only at the flush.
const Native dropout(
    "native_dropout",
    [](Call& call) {
      const Tensor& input = call.tensor(0);
      const double p = call.real(1);
      const bool train = call[2].toOptional<bool>().value_or(true);
      const double scale = p == 1 ? 0 : 1 / (1 - p);
      const Tensor mask = empty_like(input, at::kBool);
      if (!train) return call.returns(input.clone(), mask.fill_(true));
      TORCH_CHECK(p >= 0 && p <= 1, "native_dropout: dropout probability has to be between 0 and 1, but got ", p);
      TORCH_CHECK(input.is_floating_point() || input.is_complex() || input.numel() == 0,
                  "native_dropout: result type Float can't be cast to the desired output type ", input.scalar_type());
      mask.bernoulli_(1 - p);
      return call.returns(input.mul(mask).mul_(input.numel() == 0 ? c10::Scalar(true) : scale), mask);
    },
    Accepts::AnyDtype);

const Native dropout_backward(
    "native_dropout_backward",
    [](Call& call) {
      const Tensor& grad_output = call.tensor(0);
      const Tensor& mask = call.tensor(1);
      const double scale = call.real(2);
      return call.returns(grad_output.mul(mask).mul(scale));
    },
    Accepts::AnyDtype);

}  // namespace
}  // namespace singa::aten
