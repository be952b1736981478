// Samples from each row of weights, by inverting the row's running sum: a sample is the number of running sums that do
// not exceed a uniform share of the total. That takes one draw for a sample, where eager takes one for each weight.
// Several samples without replacement are the largest weights, after each is divided by an exponential draw.
#include <cfloat>

#include "aten/ops/creation/draws.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;

// The sums are doubles, so that a small weight beside large ones keeps its share. That takes more memory than the CPU's
// kernel does, so larger calls are left to it.
constexpr int64_t kMostWeights = 1 << 22;

constexpr const char* kBadWeight = "probability tensor contains either `inf`, `nan` or element < 0";
constexpr const char* kZeroTotal = "invalid multinomial distribution (sum of probabilities <= 0)";

// Raises the message for an int64 flag of one, and turns a flag of zero into a zero that depends on the check.
Tensor checked(const char* name, const Tensor& wrong, const char* message) {
  Tensor zeros = empty(wrong.sizes(), at::kLong);
  record(name, {Op::Offsets, Indexing{.extent = 1, .error = Error::Kind::Runtime, .message = message}}, {wrong},
         {zeros});
  return zeros;
}

const Native multinomial("multinomial", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t num_samples = call.integer(1);
  const bool replacement = call.flag(2);
  const auto generator = call[3].toOptional<at::Generator>();
  if (num_samples < 1 || !self.is_floating_point() || self.dim() < 1 || self.dim() > 2 || self.numel() == 0 ||
      self.numel() > kMostWeights || (!replacement && num_samples > self.size(-1)))
    return false;
  const int64_t categories = self.size(-1);
  const at::DimVector per_row = with_size(self.sizes(), self.dim() - 1, 1);

  const Tensor weights = empty(self.sizes(), at::kDouble);
  const Tensor has_bad_weight = empty(per_row, at::kLong);
  const Tensor is_all_zero = empty(per_row, at::kLong);
  Expression check(call.name, self.sizes(), at::kDouble);
  const Term weight = check.load(self);
  check.store(weights, weight);
  check.reduce(has_bad_weight, ReduceOp::Max, apply(F::Ne, apply(F::Clamp, weight, 0, DBL_MAX), weight));
  check.reduce(is_all_zero, ReduceOp::Min, apply(F::Not, weight));
  check.record();
  const Tensor first_check = checked(call.name, has_bad_weight, kBadWeight);
  const Tensor second_check = checked(call.name, is_all_zero, kZeroTotal);

  if (num_samples > 1 && !replacement) {
    const Tensor keys = weights.div(empty(self.sizes(), at::kDouble).exponential_(1, generator));
    return call.returns(std::get<1>(keys.topk(num_samples)).add(first_check).add(second_check));
  }

  const Tensor draws =
      filled_with_draws(call.name, empty(with_size(per_row, self.dim() - 1, num_samples), at::kDouble), generator);
  const Tensor sums = empty(self.sizes(), at::kDouble);
  const at::DimVector rows{self.numel() / categories, categories, 1};
  record(call.name, {Op::Scan}, {reshaped(weights, rows)}, {reshaped(sums, rows)});

  if (num_samples > 1) {
    const Tensor shares = sums.div(sliced(sums, -1, categories - 1, 1));
    return call.returns(search_rows(call.name, shares, draws, F::Gt).add(first_check).add(second_check));
  }

  Tensor samples = empty(per_row, at::kLong);
  Expression e(call.name, self.sizes(), at::kDouble);
  // The last share is exactly one, and so above every draw.
  const Term share = e.load(sums) / e.load(sliced(sums, -1, categories - 1, 1));
  const Term is_before = e.cast(apply(F::Le, share, e.load(draws)), at::kLong);
  e.reduce(samples, ReduceOp::Sum, is_before + e.load(first_check, at::kLong) + e.load(second_check, at::kLong));
  e.record();
  return call.returns(std::move(samples));
});

}  // namespace
}  // namespace singa::aten
