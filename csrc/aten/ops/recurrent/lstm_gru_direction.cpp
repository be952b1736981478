// One direction of one layer runs as one Recurrent primitive, with a gradient of its own. Calls that the primitive
// cannot take (other dtypes, torch.func, gradients of gradients) go step by step, through ops that autograd knows.
#include "aten/ops/recurrent/lstm_gru_direction.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_thnn_fused_gru_cell.h>
#include <ATen/ops/_thnn_fused_lstm_cell.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "aten/expression.h"

namespace singa::aten {
namespace {

using torch::autograd::AutogradContext;
using Tensors = std::vector<Tensor>;

// With fewer rows in all, packing the weight costs more than it saves.
constexpr int64_t kLeastRows = 8;

State rows_of(State state, int64_t begin, int64_t end) {
  for (Tensor& part : state) part = end - begin == part.size(0) ? part : part.slice(0, begin, end);
  return state;
}

Tensor concatenate(const std::vector<Tensor>& parts) { return parts.size() == 1 ? parts[0] : at::cat(parts); }

State joined(const std::vector<State>& states) {
  State result;
  for (size_t i = 0; i < states[0].size(); ++i) {
    std::vector<Tensor> parts;
    for (const State& state : states) parts.push_back(state[i]);
    result.push_back(concatenate(parts));
  }
  return result;
}

// Returns the input's part of the gates, and the bias that is left for the hidden part. An LSTM's two
// biases only ever appear as their sum. A GRU's second one is inside its reset gate.
std::pair<Tensor, Tensor> input_gates(const Tensor& input, c10::ArrayRef<Tensor> weights, bool is_lstm) {
  if (weights.size() == 2) return {at::linear(input, weights[0]), {}};
  if (is_lstm) return {at::linear(input, weights[0], weights[2].add(weights[3])), {}};
  return {at::linear(input, weights[0], weights[2]), weights[3]};
}

Tensor run_by_steps(const Tensor& input, IntArrayRef batch_sizes, c10::ArrayRef<Tensor> weights, bool reversed,
                    State& state) {
  const bool is_lstm = state.size() == 2;
  const auto [all_gates, hidden_bias] = input_gates(input, weights, is_lstm);
  const std::vector<Tensor> gates = all_gates.split_with_sizes(batch_sizes);
  const Tensor recurrent = weights[1].t();
  const int64_t steps = std::ssize(batch_sizes);
  const State first = state;
  std::vector<State> finished;
  std::vector<Tensor> outputs(steps);
  state = rows_of(first, 0, batch_sizes[reversed ? steps - 1 : 0]);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t t = reversed ? steps - 1 - i : i;
    const int64_t rows = batch_sizes[t];
    const int64_t running = state[0].size(0);
    if (rows > running) state = joined({state, rows_of(first, running, rows)});
    if (rows < running) {
      finished.push_back(rows_of(state, rows, running));
      state = rows_of(state, 0, rows);
    }
    const Tensor hidden = hidden_bias.defined() ? hidden_bias.addmm(state[0], recurrent) : state[0].mm(recurrent);
    if (is_lstm) {
      std::tie(state[0], state[1], std::ignore) = at::_thnn_fused_lstm_cell(gates[t], hidden, state[1]);
    } else {
      state[0] = std::get<0>(at::_thnn_fused_gru_cell(gates[t], hidden, state[0]));
    }
    outputs[t] = state[0];
  }
  finished.push_back(state);
  std::ranges::reverse(finished);
  state = joined(finished);
  return concatenate(outputs);
}

bool is_plain_float(const Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.scalar_type() == at::kFloat && tensor.layout() == at::kStrided &&
         !tensor.is_neg() && !tensor._is_zerotensor() && !at::isTensorSubclassLike(tensor) &&
         !tensor._fw_grad(0).defined();
}

bool is_transformed() {
  return at::autocast::is_autocast_enabled(the_device.type()) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

// A direction's tensors in one list: the input, the state, the weights.
struct DirectionOperands {
  const Tensor& input() const { return all[0]; }
  at::TensorList state() const { return all.slice(1, 1 + rule.is_lstm); }
  at::TensorList weights() const { return all.slice(2 + rule.is_lstm); }
  const char* name() const { return rule.is_lstm ? "aten::lstm" : "aten::gru"; }
  Tensor dense(const Tensor& tensor) const { return contiguous(name(), tensor, at::kFloat); }
  int64_t units() const { return all[1].size(1); }
  Tensor rows_of(int64_t parts) const { return empty({input().size(0), parts * units()}, at::kFloat); }

  bool suit_primitive() const {
    const int64_t width = rule.gates() * units();
    const auto has = [](at::TensorList tensors, IntArrayRef sizes) {
      return std::ranges::all_of(tensors, [&](const Tensor& tensor) { return tensor.sizes() == sizes; });
    };
    return !is_transformed() && std::ranges::all_of(all, is_plain_float) && width > 0 && batch_sizes.back() > 0 &&
           input().size(0) >= kLeastRows && input().size(0) == c10::sum_integers(batch_sizes) &&
           has(state(), {batch_sizes[0], units()}) && has(weights()[0], {width, input().size(1)}) &&
           has(weights()[1], {width, units()}) && has(weights().slice(2), {width});
  }

  // Records the primitive. Returns `outputs`, with new tensors for the final state inserted after the first of them.
  Tensors run(Op op, const Tensor& first, at::TensorList state, const Tensor& last, Tensors outputs) const {
    Tensors inputs{dense(first), dense(weights()[1])};
    for (const Tensor& part : state) {
      inputs.push_back(dense(part));
      outputs.insert(outputs.begin() + 1, empty(part.sizes(), at::kFloat));
    }
    inputs.push_back(dense(last));
    record(name(), {op, Recurrence{rule.is_lstm, rule.reversed, batch_sizes.vec()}}, inputs, outputs);
    return outputs;
  }

  at::TensorList all;
  IntArrayRef batch_sizes;
  Recurrence rule;
};

// Runs the direction again by steps, and differentiates that.
Tensors gradients_by_steps(const DirectionOperands& given, const Tensors& grads) {
  const bool creates_graph = c10::GradMode::is_enabled();
  const c10::AutoGradMode with_grad(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  // Differentiating by aliases keeps out of each operand's gradient what reaches it through another operand.
  Tensors aliases;
  for (const Tensor& tensor : given.all)
    aliases.push_back(tensor.requires_grad() ? tensor.alias() : tensor.detach().set_requires_grad(true));
  const DirectionOperands o{aliases, given.batch_sizes, given.rule};
  State results = o.state().vec();
  const Tensor output = run_by_steps(o.input(), o.batch_sizes, o.weights(), o.rule.reversed, results);
  results.insert(results.begin(), output);
  return torch::autograd::grad(results, aliases, grads, creates_graph, creates_graph);
}

struct WholeSequence : torch::autograd::Function<WholeSequence> {
  // `all` repeats the operands' tensors, for autograd to see.
  static Tensors forward(AutogradContext* context, at::TensorList all, const DirectionOperands& o,
                         bool saves_for_backward) {
    auto [gates, hidden_bias] = input_gates(o.input(), o.weights(), o.rule.is_lstm);
    if (!o.rule.is_lstm && !hidden_bias.defined()) hidden_bias = gates.new_zeros({gates.size(1)});
    Tensors results{o.rows_of(1)};
    if (saves_for_backward) results.push_back(o.rows_of(o.rule.saved_parts()));
    results = o.run(Op::Recurrent, gates, o.state(), hidden_bias, results);
    if (!saves_for_backward) return results;
    Tensors saved = all.vec();
    saved.push_back(results.back());
    results.pop_back();
    context->save_for_backward(saved);
    context->saved_data["batch_sizes"] = o.batch_sizes;
    context->saved_data["reversed"] = o.rule.reversed;
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const Tensors saved = context->get_saved_variables();
    const std::vector<int64_t> batch_sizes = context->saved_data["batch_sizes"].toIntVector();
    const DirectionOperands o{at::TensorList(saved).slice(0, saved.size() - 1),
                              batch_sizes,
                              {grads.size() == 3, context->saved_data["reversed"].toBool()}};
    const bool plain = !c10::GradMode::is_enabled() && !is_transformed() &&
                       std::ranges::all_of(grads, is_plain_float) && std::ranges::all_of(saved, is_plain_float);
    Tensors result = plain ? gradients(o, grads, saved.back()) : gradients_by_steps(o, grads);
    result.resize(o.all.size() + 2);  // none for the other two arguments
    return result;
  }

  // Records the gradients of all operands. Those that nothing uses are dropped at the flush, and never computed.
  static Tensors gradients(const DirectionOperands& o, at::TensorList grads, const Tensor& saved_rows) {
    Tensors result{o.rows_of(o.rule.gates())};
    if (!o.rule.is_lstm) result.push_back(o.rows_of(o.rule.gates()));
    result = o.run(Op::RecurrentGrad, grads[0], grads.slice(1), saved_rows, result);
    const Tensor gates = result[0];
    const Tensor hidden_gates = o.rule.is_lstm ? gates : result.back();
    result.resize(grads.size());
    result[0] = gates.mm(o.weights()[0]);
    result.push_back(gates.t().mm(o.input()));
    result.push_back(hidden_gates.t().mm(saved_rows.slice(1, -o.units())));
    if (o.weights().size() == 4) result.insert(result.end(), {gates.sum(0), hidden_gates.sum(0)});
    return result;
  }
};

}  // namespace

Tensor run_direction(const Tensor& input, IntArrayRef batch_sizes, c10::ArrayRef<Tensor> weights, bool reversed,
                     State& state) {
  Tensors all{input};
  all.insert(all.end(), state.begin(), state.end());
  all.insert(all.end(), weights.begin(), weights.end());
  const DirectionOperands o{all, batch_sizes, {state.size() == 2, reversed}};
  if (!o.suit_primitive()) return run_by_steps(input, batch_sizes, weights, reversed, state);
  const bool saves_for_backward = c10::GradMode::is_enabled() && std::ranges::any_of(all, &Tensor::requires_grad);
  const Tensors results = WholeSequence::apply(o.all, o, saves_for_backward);
  state.assign(results.begin() + 1, results.end());
  return results[0];
}

}  // namespace singa::aten
