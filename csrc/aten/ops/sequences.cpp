// LSTM and GRU over whole sequences, padded or packed, composed of ops that autograd knows.
//
// PyTorch's own form for accelerators multiplies the input step by step, and slices it so that each
// step's gradient is as large as the whole sequence. Here one product serves all steps, and is split.
#include <ATen/ops/_thnn_fused_gru_cell.h>
#include <ATen/ops/_thnn_fused_lstm_cell.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>

#include "aten/native.h"

namespace singa::aten {
namespace {

// The hidden state, and an LSTM's cell state after it.
using State = std::vector<Tensor>;

State rows_of(State state, int64_t begin, int64_t end) {
  for (Tensor& part : state) part = end - begin == part.size(0) ? part : part.slice(0, begin, end);
  return state;
}

State joined(const std::vector<State>& states, Tensor (*join)(const std::vector<Tensor>&)) {
  State result;
  for (size_t i = 0; i < states[0].size(); ++i) {
    std::vector<Tensor> parts;
    for (const State& state : states) parts.push_back(state[i]);
    result.push_back(join(parts));
  }
  return result;
}

Tensor concatenate(const std::vector<Tensor>& parts) { return parts.size() == 1 ? parts[0] : at::cat(parts); }

// One direction of one layer. `input` has the steps' rows one after the other; `state` ends as the last.
Tensor run_direction(const Tensor& input, IntArrayRef batch_sizes, c10::ArrayRef<Tensor> weights, bool backwards,
                     State& state) {
  const bool is_lstm = state.size() == 2, has_biases = weights.size() == 4;
  // An LSTM's two biases only ever appear as their sum. A GRU's second one is inside its reset gate.
  const Tensor bias = !has_biases ? Tensor() : is_lstm ? weights[2].add(weights[3]) : weights[2];
  const Tensor hidden_bias = has_biases && !is_lstm ? weights[3] : Tensor();
  const std::vector<Tensor> gates = at::linear(input, weights[0], bias).split_with_sizes(batch_sizes);
  const Tensor recurrent = weights[1].t().contiguous();
  const int64_t steps = std::ssize(batch_sizes);
  const State first = state;
  std::vector<State> finished;
  std::vector<Tensor> outputs(steps);
  state = rows_of(first, 0, batch_sizes[backwards ? steps - 1 : 0]);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t t = backwards ? steps - 1 - i : i, rows = batch_sizes[t], running = state[0].size(0);
    if (rows > running) state = joined({state, rows_of(first, running, rows)}, concatenate);
    if (rows < running) finished.push_back(rows_of(state, rows, running)), state = rows_of(state, 0, rows);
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
  state = joined(finished, concatenate);
  return concatenate(outputs);
}

// The arguments are (input, [batch_sizes,] hx, params, has_biases, num_layers, dropout, train, bidirectional,
// [batch_first]).
bool run_layers(Call& call, bool packed) {
  const size_t first = packed ? 2 : 1;
  const State initial = call[first].isTensor() ? State{call.tensor(first)} : call[first].toTensorVector();
  const std::vector<Tensor> weights = call[first + 1].toTensorVector();
  const int64_t per_direction = call.flag(first + 2) ? 4 : 2, layers = call.integer(first + 3),
                directions = call.flag(first + 6) ? 2 : 1;
  const bool batch_first = !packed && call.flag(first + 7);
  Tensor x = call.tensor(0);
  // Projections, and anything odd, are left to PyTorch's form.
  if (!x.is_floating_point() || x.key_set().has(c10::DispatchKey::Python) || x.dim() != 3 - packed || x.numel() == 0 ||
      layers < 1 || std::ssize(weights) != per_direction * layers * directions ||
      initial.size() != (call[first].isTensor() ? 1 : 2))
    return false;
  if (batch_first) x = x.transpose(0, 1);
  std::vector<int64_t> batch_sizes(packed ? 0 : x.size(0), x.size(1));
  if (packed) {
    const Tensor given = call.tensor(1).contiguous();
    if (given.scalar_type() != at::kLong || given.numel() == 0) return false;
    batch_sizes.assign(given.const_data_ptr<int64_t>(), given.const_data_ptr<int64_t>() + given.numel());
  }
  for (const Tensor& part : initial) {
    if (part.dim() != 3 || part.size(0) != layers * directions || part.size(1) != batch_sizes[0]) return false;
  }
  if (!std::ranges::is_sorted(batch_sizes, std::greater())) return false;

  x = x.flatten(0, -2);
  std::vector<State> finals;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (layer > 0) x = at::dropout(x, call.real(first + 4), call.flag(first + 5));
    std::vector<Tensor> outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t number = layer * directions + direction;
      State& state = finals.emplace_back();
      for (const Tensor& part : initial) state.push_back(part[number]);
      outputs.push_back(run_direction(
          x, batch_sizes, c10::ArrayRef(weights).slice(number * per_direction, per_direction), direction == 1, state));
    }
    x = directions == 1 ? outputs[0] : at::cat(outputs, 1);
  }
  if (!packed) x = x.view({std::ssize(batch_sizes), batch_sizes[0], -1}).transpose(0, batch_first);
  const State last = joined(finals, [](const std::vector<Tensor>& parts) { return at::stack(parts); });
  return last.size() == 2 ? call.returns(x, last[0], last[1]) : call.returns(x, last[0]);
}

void sequence(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Call call("", *stack, schema.arguments().size());
  const bool packed = schema.overload_name() == "data";
  // Both forms read these through the raw pointer.
  TORCH_CHECK(!packed || call.tensor(1).is_cpu(), schema.name(), ": batch_sizes should always be on CPU, and is on ",
              call.tensor(1).device());
  if (schema.name().starts_with("aten::rnn_") || !run_layers(call, packed))
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);  // reaches the composite kernel
}

void register_sequences(torch::Library& library) {
  for (const char* name : {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.data", "rnn_relu.data"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&sequence>());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { register_sequences(library); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { register_sequences(library); }

}  // namespace singa::aten
