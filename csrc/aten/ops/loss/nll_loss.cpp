// The negative log likelihood. PyTorch composes cross-entropy of log-softmax and this.
#include <ATen/core/Reduction.h>

#include "aten/native.h"
#include "aten/ops/indexing/indexing.h"
#include "aten/ops/reduction/long_rows.h"

namespace singa::aten {
namespace {

using F = Formula;

// The scores are [N, C] or [N, C, H, W], and the target has those sizes without C.
struct Likelihood {
  Likelihood(const char* name, const Tensor& scores, const Tensor& target, const Tensor& weight, int64_t ignore_index)
      : name(name),
        scores(scores),
        target(target),
        weight(weight),
        rule{.has_ignored = true, .ignored = ignore_index} {}

  bool valid(int64_t rank) const {
    if (scores.dim() != rank || scores.numel() == 0 || !scores.is_floating_point() || target.scalar_type() != at::kLong)
      return false;
    return target.sizes() == scores.select(1, 0).sizes() &&
           (!weight.defined() || (weight.sizes() == scores.sizes().slice(1, 1) && weight.dtype() == scores.dtype()));
  }

  // Each label's weight, or zero if it is ignored.
  Term weights(Expression& e, const Tensor& labels) const {
    if (!weight.defined())
      return e.cast(apply(F::Ne, e.load(labels, at::kLong), e.constant(rule.ignored, at::kLong)),
                    computed_as(scores.scalar_type()));
    const Tensor table = (scores.dim() == 2 ? weight : weight.view({-1, 1, 1})).expand(scores.sizes());
    return e.gather(look_up(name, table, 1, labels, rule));
  }

  // One where a score is its label's, and zero elsewhere. `e` runs over the scores.
  Term is_labelled(Expression& e, const Tensor& labels) const {
    const int64_t count = scores.size(1);
    const ScalarType counter = counter_for(scores.scalar_type(), count);
    const at::DimVector ones(scores.dim(), 1);
    const Tensor classes = iota(name, count).as_strided(with_size(ones, 1, count), ones);
    const Tensor wanted = converted(name, look_up(name, classes, 1, labels, rule).offsets, counter);
    const Term found = apply(F::Eq, e.load(converted(name, classes, counter), counter), e.load(wanted, counter));
    return e.cast(found, computed_as(scores.scalar_type()));
  }

  // Each label's score. A sum along the row, unlike a gather, fuses with the log-softmax that makes the scores.
  Term picked(Expression& e, const Tensor& labels) const {
    if (scores.dim() != 2 || !streams_rows(scores.size(1))) return e.gather(look_up(name, scores, 1, labels, rule));
    const Tensor sums = empty(labels.sizes(), computed_as(scores.scalar_type()));
    Expression row(name, scores.sizes(), scores.scalar_type());
    row.reduce(sums, ReduceOp::Sum, apply(F::Where, is_labelled(row, labels), row.load(scores), 0));
    row.record();
    return e.load(sums);
  }

  const char* name;
  const Tensor& scores;
  const Tensor& target;
  const Tensor& weight;
  Indexing rule;
};

template <int64_t rank>
bool likelihood(Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& target = call.tensor(1);
  const Tensor& weight = call.tensor(2);
  const int64_t reduction = call.integer(3);
  const int64_t ignore_index = call.integer(4);
  const Likelihood l(call.name, self, target, weight, ignore_index);
  if (!l.valid(rank)) return false;
  const ScalarType dtype = self.scalar_type();
  const Tensor labels = target.unsqueeze(1);
  const Tensor total_weight = empty({}, dtype);
  Expression e(call.name, labels.sizes(), dtype);
  const Term picked = l.picked(e, labels);
  const Term weights = l.weights(e, labels);
  const Term losses = 0 - picked * weights;
  if (reduction == at::Reduction::None) {
    const Tensor out = empty(target.sizes(), dtype);
    e.store(out.unsqueeze(1), losses);
    e.record();
    record_fill(call.name, total_weight, 0);
    return call.returns(out, total_weight);
  }
  const Tensor total = empty({}, computed_as(dtype));
  const Tensor count = empty({}, computed_as(dtype));
  const Tensor out = empty({}, dtype);
  e.reduce(total, ReduceOp::Sum, losses);
  e.record();
  // The count is kept apart from the scores, so that their gradient need not wait for the whole loss.
  Expression counting(call.name, labels.sizes(), dtype);
  counting.reduce(count, ReduceOp::Sum, l.weights(counting, labels));
  counting.record();
  record_copy(call.name, total_weight, count);
  Expression last(call.name, {}, dtype);
  last.store(out, reduction == at::Reduction::Mean ? last.load(total) / last.load(count) : last.load(total));
  last.record();
  return call.returns(out, total_weight);
}

template <int64_t rank>
bool likelihood_backward(Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const Tensor& target = call.tensor(2);
  const Tensor& weight = call.tensor(3);
  const int64_t reduction = call.integer(4);
  const int64_t ignore_index = call.integer(5);
  const Tensor& total_weight = call.tensor(6);
  const Likelihood l(call.name, self, target, weight, ignore_index);
  const bool unreduced = reduction == at::Reduction::None;
  if (!l.valid(rank) || grad_output.dtype() != self.dtype() || total_weight.dim() != 0 ||
      (unreduced ? grad_output.sizes() != target.sizes() : grad_output.dim() != 0))
    return false;
  const Tensor labels = target.unsqueeze(1);
  const Tensor values = empty(labels.sizes(), grad_output.scalar_type());
  Expression e(call.name, labels.sizes(), grad_output.scalar_type());
  const Term share = e.load(unreduced ? grad_output.unsqueeze(1) : grad_output);
  e.store(values, 0 - (reduction == at::Reduction::Mean ? share / e.load(total_weight) : share) * l.weights(e, labels));
  e.record();

  // A comparison with each class, unlike a scatter into zeros, fuses into the softmax's gradient.
  const Tensor out = empty(self.sizes(), grad_output.scalar_type());
  Expression one_hot(call.name, out.sizes(), out.scalar_type());
  one_hot.store(out, apply(F::Where, l.is_labelled(one_hot, labels), one_hot.load(values), 0));
  one_hot.record();
  return call.returns(out);
}

const Native nll("nll_loss_forward", likelihood<2>);
const Native nll_backward("nll_loss_backward", likelihood_backward<2>);
const Native nll2d("nll_loss2d_forward", likelihood<4>);
const Native nll2d_backward("nll_loss2d_backward", likelihood_backward<4>);

}  // namespace
}  // namespace singa::aten
