// Scaled dot-product attention. PyTorch asks the device which of its ops to call. Without dropout we
// name the CPU's fused one, so that autograd and torch.func treat it as they do there.
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include "aten/generator.h"
#include "aten/native.h"
#include "aten/ops/matmul/precision.h"

namespace singa::aten {
namespace {

// The position of the bias in `grad_input_mask`. Our kernel gives it no gradient.
constexpr size_t kBiasGrad = 3;

// One call's operands and options, and the primitives that record it.
struct Attention {
  at::DimVector score_sizes() const { return {query.size(0), query.size(1), query.size(2), key.size(2)}; }

  bool valid() const {
    const auto fits = [&](const Tensor& t) {
      return t.dim() == 4 && t.numel() > 0 && t.dtype() == query.dtype() && t.size(0) == query.size(0) &&
             t.size(3) == query.size(3);
    };
    return is_float_like(query.scalar_type()) && fits(query) && fits(key) && key.sizes() == value.sizes() &&
           fits(value) && query.size(1) % key.size(1) == 0 && dropout >= 0 && dropout < 1 &&
           (!mask.defined() ||
            (is_float_like(mask.scalar_type()) && at::is_expandable_to(mask.sizes(), score_sizes())));
  }

  ScalarType dtype() const { return factor_type(Op::Attention, query.scalar_type()); }
  Tensor as_rows(const Tensor& tensor) const { return as_rows(tensor, dtype()); }

  Tensor as_rows(const Tensor& tensor, ScalarType type) const {
    const Tensor widened = converted(name, tensor, type);
    return widened.stride(-1) == 1 ? widened : contiguous(name, tensor, type);
  }

  // In memory it is [batch, position, head, feature], so that a model's merging of the heads is a view.
  Tensor allocate_like(const Tensor& t) const {
    return empty({t.size(0), t.size(2), t.size(1), t.size(3)}, dtype()).transpose(1, 2);
  }

  void run(Op op, std::vector<Tensor> inputs, c10::ArrayRef<Tensor> outputs) const {
    inputs.insert(inputs.begin(), {as_rows(query), as_rows(key), as_rows(value)});
    if (mask.defined()) {
      at::DimVector sizes(mask.dim() > 0 ? mask.sizes() : IntArrayRef(key.sizes().slice(2, 1)));
      sizes.back() = key.size(2);
      inputs.push_back(
          as_rows(mask.expand(sizes), factor_type(Op::Attention, mask.scalar_type())).expand(score_sizes()));
    }
    record(name, {op, AttentionOptions{causal, mask.defined(), dropout > 0, allows_tf32(at::Float32Op::MATMUL)}},
           inputs, outputs,
           {{.real = scale.value_or(1 / std::sqrt(query.size(3)))},
            {.real = dropout},
            {.integer = static_cast<int64_t>(random.seed)},
            {.integer = static_cast<int64_t>(random.counter)}});
  }

  // The result, and each query's log-sum-exp.
  std::pair<Tensor, Tensor> forward() const {
    const Tensor alike = empty_like(query, dtype());
    const Tensor out = alike.stride(3) == 1 ? alike : allocate_like(query);
    const Tensor logsumexp = empty({query.size(0), query.size(2), query.size(1)}, at::kFloat).transpose(1, 2);
    run(Op::Attention, {}, {out, logsumexp});
    return {converted(name, out, query.scalar_type()), logsumexp};
  }

  bool takes(const Tensor& grad_out, const Tensor& out, const Tensor& logsumexp) const {
    return valid() && grad_out.sizes() == query.sizes() && out.sizes() == query.sizes() &&
           logsumexp.sizes() == query.sizes().slice(0, 3);
  }

  std::array<Tensor, 3> backward(const Tensor& grad_out, const Tensor& out, const Tensor& logsumexp) const {
    std::array<Tensor, 3> grads = {allocate_like(query), allocate_like(key), allocate_like(value)};
    run(Op::AttentionGrad, {as_rows(grad_out), as_rows(out), converted(name, logsumexp, at::kFloat)}, grads);
    for (Tensor& each : grads) each = converted(name, each, query.scalar_type());
    return grads;
  }

  const char* name;
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  Tensor mask;
  bool causal;
  std::optional<double> scale;
  double dropout = 0;
  PhiloxRange random{};
};

const Native for_cpu("_scaled_dot_product_flash_attention_for_cpu", [](Call& call) {
  const Tensor& query = call.tensor(0);
  const Tensor& key = call.tensor(1);
  const Tensor& value = call.tensor(2);
  const double dropout_p = call.real(3);
  const bool is_causal = call.flag(4);
  const Tensor& attn_mask = call.tensor(5);
  const auto scale = call[6].toOptional<double>();
  const Attention a{call.name, query, key, value, attn_mask, is_causal, scale};
  if (dropout_p != 0 || !a.valid()) return false;
  const auto [out, logsumexp] = a.forward();
  return call.returns(out, logsumexp);
});

const Native for_cpu_backward("_scaled_dot_product_flash_attention_for_cpu_backward", [](Call& call) {
  const Tensor& grad_out = call.tensor(0);
  const Tensor& query = call.tensor(1);
  const Tensor& key = call.tensor(2);
  const Tensor& value = call.tensor(3);
  const Tensor& out = call.tensor(4);
  const Tensor& logsumexp = call.tensor(5);
  const double dropout_p = call.real(6);
  const bool is_causal = call.flag(7);
  const Tensor& attn_mask = call.tensor(8);
  const auto scale = call[9].toOptional<double>();
  const Attention a{call.name, query, key, value, attn_mask, is_causal, scale};
  if (dropout_p != 0 || !a.takes(grad_out, out, logsumexp)) return false;
  const auto [query_grad, key_grad, value_grad] = a.backward(grad_out, out, logsumexp);
  return call.returns(query_grad, key_grad, value_grad);
});

// The random state goes from forward to backward as two numbers on the host.
Tensor host_word(uint64_t word) {
  Tensor tensor = at::detail::empty_cpu({}, at::kLong);
  *tensor.mutable_data_ptr<int64_t>() = static_cast<int64_t>(word);
  return tensor;
}

const Native with_dropout("_scaled_dot_product_fused_attention_overrideable", [](Call& call) {
  const Tensor& query = call.tensor(0);
  const Tensor& key = call.tensor(1);
  const Tensor& value = call.tensor(2);
  const Tensor& attn_bias = call.tensor(3);
  const double dropout_p = call.real(4);
  const bool is_causal = call.flag(5);
  const bool return_debug_mask = call.flag(6);
  const auto scale = call[7].toOptional<double>();
  Attention a{call.name, query, key, value, attn_bias, is_causal, scale, dropout_p};
  if (return_debug_mask || !a.valid()) return false;
  a.random = reserve_random({}, query.numel() / query.size(3) * ceil_div(key.size(2), 4));
  const auto [out, logsumexp] = a.forward();
  return call.returns(out, logsumexp, Tensor(), Tensor(), query.size(2), key.size(2), host_word(a.random.seed),
                      host_word(a.random.counter), Tensor());
});

const Native with_dropout_backward(
    "_scaled_dot_product_fused_attention_overrideable_backward",
    [](Call& call) {
      const Tensor& grad_out = call.tensor(0);
      const Tensor& query = call.tensor(1);
      const Tensor& key = call.tensor(2);
      const Tensor& value = call.tensor(3);
      const Tensor& attn_bias = call.tensor(4);
      const c10::List<bool> grad_input_mask = call[5].toBoolList();
      const Tensor& out = call.tensor(6);
      const Tensor& logsumexp = call.tensor(7);
      const double dropout_p = call.real(12);
      const bool is_causal = call.flag(13);
      const Tensor& philox_seed = call.tensor(14);
      const Tensor& philox_offset = call.tensor(15);
      const auto scale = call[16].toOptional<double>();
      Attention a{call.name, query, key, value, attn_bias, is_causal, scale, dropout_p};
      if (!a.takes(grad_out, out, logsumexp) || grad_input_mask[kBiasGrad]) return false;
      a.random = {static_cast<uint64_t>(philox_seed.item<int64_t>()),
                  static_cast<uint64_t>(philox_offset.item<int64_t>())};
      const auto [query_grad, key_grad, value_grad] = a.backward(grad_out, out, logsumexp);
      return call.returns(query_grad, key_grad, value_grad, Tensor());
    },
    Accepts::HostScalars);

// CUDA's own ops, which ring attention and the like call for the log-sum-exp. They are taken without dropout.
// Flash attention aligns a causal mask with the last key and ours with the first, which agree for square scores.
bool is_like_flash(const Attention& a) { return a.valid() && (!a.causal || a.query.size(2) == a.key.size(2)); }

const Native flash("_scaled_dot_product_flash_attention", [](Call& call) {
  const Tensor& query = call.tensor(0);
  const Tensor& key = call.tensor(1);
  const Tensor& value = call.tensor(2);
  const double dropout_p = call.real(3);
  const bool is_causal = call.flag(4);
  const bool return_debug_mask = call.flag(5);
  const auto scale = call[6].toOptional<double>();
  const Attention a{call.name, query, key, value, {}, is_causal, scale};
  if (dropout_p != 0 || return_debug_mask || !is_like_flash(a)) return false;
  const auto [out, logsumexp] = a.forward();
  const auto unused_state = [](IntArrayRef sizes) { return empty(sizes, at::kLong).zero_().view(at::kUInt64); };
  return call.returns(out, logsumexp.contiguous(), Tensor(), Tensor(), query.size(2), key.size(2), unused_state({2}),
                      unused_state({}), empty({0}, out.scalar_type()));
});

const Native flash_backward(
    "_scaled_dot_product_flash_attention_backward",
    [](Call& call) {
      const Tensor& grad_out = call.tensor(0);
      const Tensor& query = call.tensor(1);
      const Tensor& key = call.tensor(2);
      const Tensor& value = call.tensor(3);
      const Tensor& out = call.tensor(4);
      const Tensor& logsumexp = call.tensor(5);
      const double dropout_p = call.real(10);
      const bool is_causal = call.flag(11);
      const auto scale = call[14].toOptional<double>();
      const Attention a{call.name, query, key, value, {}, is_causal, scale};
      if (dropout_p != 0 || !is_like_flash(a) || !a.takes(grad_out, out, logsumexp)) return false;
      // Any dtype gets this far, because the random state is uint64.
      if (!alike_floats(query, grad_out, out) || logsumexp.scalar_type() != at::kFloat) return false;
      const auto [query_grad, key_grad, value_grad] = a.backward(grad_out, out, logsumexp);
      return call.returns(query_grad, key_grad, value_grad);
    },
    Accepts::AnyDtype);

const Native efficient("_scaled_dot_product_efficient_attention", [](Call& call) {
  constexpr int64_t kQueryBlock = 32;  // CUDA pads the log-sum-exp to a multiple of this
  const Tensor& query = call.tensor(0);
  const Tensor& key = call.tensor(1);
  const Tensor& value = call.tensor(2);
  const Tensor& attn_bias = call.tensor(3);
  const bool compute_log_sumexp = call.flag(4);
  const double dropout_p = call.real(5);
  const bool is_causal = call.flag(6);
  const auto scale = call[7].toOptional<double>();
  const Attention a{call.name, query, key, value, attn_bias, is_causal, scale};
  if (dropout_p != 0 || !a.valid()) return false;
  const auto [out, logsumexp] = a.forward();
  const int64_t queries = query.size(2);
  const int64_t width = compute_log_sumexp ? ceil_div(queries, kQueryBlock) * kQueryBlock : 0;
  const Tensor padded = empty({out.size(0), out.size(1), width}, at::kFloat).fill_(INFINITY);
  if (compute_log_sumexp) padded.narrow(2, 0, queries).copy_(logsumexp);
  return call.returns(out, padded, host_word(0), host_word(0));
});

const Native efficient_backward(
    "_scaled_dot_product_efficient_attention_backward",
    [](Call& call) {
      const Tensor& grad_out = call.tensor(0);
      const Tensor& query = call.tensor(1);
      const Tensor& key = call.tensor(2);
      const Tensor& value = call.tensor(3);
      const Tensor& attn_bias = call.tensor(4);
      const Tensor& out = call.tensor(5);
      const Tensor& padded_logsumexp = call.tensor(6);
      const double dropout_p = call.real(9);
      const c10::List<bool> grad_input_mask = call[10].toBoolList();
      const bool is_causal = call.flag(11);
      const auto scale = call[12].toOptional<double>();
      const Attention a{call.name, query, key, value, attn_bias, is_causal, scale};
      if (dropout_p != 0 || grad_input_mask[kBiasGrad] || !a.valid() || padded_logsumexp.dim() != 3) return false;
      const Tensor logsumexp = padded_logsumexp.slice(2, 0, query.size(2));
      if (!a.takes(grad_out, out, logsumexp)) return false;
      const auto [query_grad, key_grad, value_grad] = a.backward(grad_out, out, logsumexp);
      return call.returns(query_grad, key_grad, value_grad, Tensor());
    },
    Accepts::HostScalars);

// Whether the program has asked, with sdpa_kernel, for backends that only CUDA has.
bool wants_cudas_backends() {
  const at::Context& context = at::globalContext();
  return !context.userEnabledMathSDP() && (context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP());
}

// The conditions of the CPU's fused op. PyTorch's own test of them raises when only CUDA's backends are enabled.
bool can_fuse(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
              bool grouped) {
  const auto fits = [&](const Tensor& t) {
    return !t.is_nested() && t.dim() == 4 && t.sym_numel() > 0 && t.sym_stride(3) == 1 &&
           t.sym_size(0) == query.sym_size(0) && t.sym_size(3) == query.sym_size(3);
  };
  return is_float_like(query.scalar_type()) && fits(query) && fits(key) && fits(value) &&
         key.sym_sizes() == value.sym_sizes() &&
         (grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1)) &&
         (!mask || !mask->defined() || (!mask->requires_grad() && (mask->dim() == 2 || mask->dim() == 4)));
}

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
               double dropout, bool causal, std::optional<double> scale, bool grouped) {
  const auto ask = [&](double dropout_p) {
    if (wants_cudas_backends()) {
      const bool fuses = dropout_p == 0 && can_fuse(query, key, value, mask, grouped);
      return static_cast<int64_t>(fuses ? at::SDPBackend::flash_attention : at::SDPBackend::math);
    }
    return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout_p, causal, scale, grouped);
  };
  // torch.func and tracing cannot follow the random state of our op with dropout, so they get the decomposed form.
  const bool plain = !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
                     !query.key_set().has(c10::DispatchKey::Python);
  const bool ours = dropout > 0 && dropout < 1 && plain && is_float_like(query.scalar_type()) && query.numel() > 0 &&
                    key.sizes() == value.sizes() && query.size(0) == key.size(0);
  return ours && ask(0) == static_cast<int64_t>(at::SDPBackend::flash_attention)
             ? static_cast<int64_t>(at::SDPBackend::overrideable)
             : ask(dropout);
}

[[maybe_unused]] const bool choice_is_registered = [] {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
  return true;
}();

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { library.impl("_fused_sdp_choice", choose); }

}  // namespace singa::aten
