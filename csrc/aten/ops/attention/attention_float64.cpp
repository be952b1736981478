// Attention on doubles, as matrix products around a stored matrix of scores.
#include <ATen/ExpandUtils.h>

#include "aten/fallback/decomposition.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

// The CPU's kernel stores no scores, so it is left the calls that have more than this many.
constexpr int64_t kMostStoredScores = 1 << 20;

struct DoubleAttention {
  // The arguments from `options` on are (dropout_p, is_causal, attn_mask, scale).
  DoubleAttention(const Call& call, size_t first, size_t options)
      : query(call.tensor(first)),
        key(call.tensor(first + 1)),
        value(call.tensor(first + 2)),
        mask(call.tensor(options + 2)),
        dropout_p(call.real(options)),
        is_causal(call.flag(options + 1)),
        given_scale(call[options + 3].toOptional<double>()) {}

  static bool holds_doubles(const Tensor& t) { return is_plain(t) && t.scalar_type() == at::kDouble && t.numel() > 0; }

  bool valid() const {
    if (!holds_doubles(query) || !holds_doubles(key) || !holds_doubles(value) || query.dim() != 4 || key.dim() != 4 ||
        key.sizes() != value.sizes() || key.sizes().slice(0, 2) != query.sizes().slice(0, 2) ||
        key.size(3) != query.size(3) || dropout_p != 0 || !engine().supports(Op::MatMul, DType::F64))
      return false;
    const at::DimVector sizes{query.size(0), query.size(1), query.size(2), key.size(2)};
    if (mask.defined() && (!holds_doubles(mask) || !at::is_expandable_to(mask.sizes(), sizes))) return false;
    return c10::multiply_integers(sizes) <= kMostStoredScores || !may_prefer_fallback();
  }

  double scale() const { return given_scale.value_or(1 / std::sqrt(query.size(3))); }

  Tensor scores(const char* name) const {
    Tensor result = query.matmul(key.mT()).mul(scale());
    if (is_causal) result.masked_fill_(iota(name, key.size(2)).gt(iota(name, query.size(2)).unsqueeze(1)), -INFINITY);
    return mask.defined() ? result.add(mask) : result;
  }

  const Tensor &query, &key, &value, &mask;
  double dropout_p;
  bool is_causal;
  std::optional<double> given_scale;
};

// As in the CPU's results, the heads of one position lie together.
Tensor heads_together(const char* name, const Tensor& tensor) {
  return contiguous(name, tensor.transpose(1, 2), at::kDouble).transpose(1, 2);
}

const Decomposition double_attention("_scaled_dot_product_flash_attention_for_cpu", [](Call& call) {
  const DoubleAttention a(call, 0, 3);
  if (!a.valid()) return false;
  const Tensor scores = a.scores(call.name);
  // A row whose keys are all masked gives zeros.
  const Tensor logsumexp = scores.logsumexp(-1).nan_to_num(NAN, INFINITY, 0);
  const Tensor out = empty_like(a.query, at::kDouble);
  record_copy(call.name, out, scores.sub(logsumexp.unsqueeze(-1)).exp().matmul(a.value));
  return call.returns(out, heads_together(call.name, logsumexp));
});

const Decomposition double_attention_backward("_scaled_dot_product_flash_attention_for_cpu_backward", [](Call& call) {
  const Tensor& grad_out = call.tensor(0);
  const Tensor& out = call.tensor(4);
  const Tensor& logsumexp = call.tensor(5);
  const DoubleAttention a(call, 1, 6);
  if (!a.valid() || !is_plain(grad_out) || !alike_floats(a.query, grad_out, out) || !a.holds_doubles(logsumexp) ||
      logsumexp.sizes() != out.sizes().slice(0, 3))
    return false;
  const Tensor weights = a.scores(call.name).sub(logsumexp.unsqueeze(-1)).exp();
  const Tensor score_grads =
      grad_out.matmul(a.value.mT()).sub(grad_out.mul(out).sum(-1, true)).mul(weights).mul(a.scale());
  return call.returns(heads_together(call.name, score_grads.matmul(a.key)),
                      heads_together(call.name, score_grads.mT().matmul(a.query)),
                      heads_together(call.name, weights.mT().matmul(grad_out)));
});

}  // namespace
}  // namespace singa::aten
