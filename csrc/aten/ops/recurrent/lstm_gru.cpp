// LSTM and GRU over whole sequences, padded or packed: their layers and directions.
//
// PyTorch's composite kernel for accelerators multiplies the input step by step, and slices it so that each
// step's gradient is as large as the whole sequence. Here one product serves all steps.
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/stack.h>

#include "aten/native.h"
#include "aten/ops/recurrent/lstm_gru_direction.h"

namespace singa::aten {
namespace {

// The arguments are (input, [batch_sizes,] hx, params, has_biases, num_layers, dropout, train, bidirectional,
// [batch_first]).
bool run_layers(Call& call, const Tensor& packed_batch_sizes, bool packed) {
  const size_t first = packed ? 2 : 1;
  const Tensor& input = call.tensor(0);
  const bool is_gru = call[first].isTensor();
  const State hx = is_gru ? State{call.tensor(first)} : call[first].toTensorVector();
  const std::vector<Tensor> params = call[first + 1].toTensorVector();
  const bool has_biases = call.flag(first + 2);
  const int64_t num_layers = call.integer(first + 3);
  const double dropout = call.real(first + 4);
  const bool train = call.flag(first + 5);
  const bool bidirectional = call.flag(first + 6);
  const bool batch_first = !packed && call.flag(first + 7);

  const int64_t per_direction = has_biases ? 4 : 2;
  const int64_t directions = bidirectional ? 2 : 1;
  // An LSTM with projections has more parameters. It is left to PyTorch's composite kernel, as are invalid calls.
  if (!input.is_floating_point() || input.key_set().has(c10::DispatchKey::Python) || input.dim() != 3 - packed ||
      input.numel() == 0 || num_layers < 1 || std::ssize(params) != per_direction * num_layers * directions ||
      hx.size() != (is_gru ? 1 : 2))
    return false;
  Tensor x = input;
  if (batch_first) x = x.transpose(0, 1);
  std::vector<int64_t> batch_sizes(packed ? 0 : x.size(0), x.size(1));
  if (packed) {
    const Tensor given = packed_batch_sizes.contiguous();
    if (given.scalar_type() != at::kLong || given.numel() == 0) return false;
    batch_sizes.assign(given.const_data_ptr<int64_t>(), given.const_data_ptr<int64_t>() + given.numel());
  }
  for (const Tensor& part : hx) {
    if (part.dim() != 3 || part.size(0) != num_layers * directions || part.size(1) != batch_sizes[0]) return false;
  }
  if (!std::ranges::is_sorted(batch_sizes, std::greater())) return false;

  x = x.flatten(0, -2);
  std::vector<std::vector<Tensor>> finals(hx.size());
  for (int64_t layer = 0; layer < num_layers; ++layer) {
    if (layer > 0) x = at::dropout(x, dropout, train);
    std::vector<Tensor> outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t number = layer * directions + direction;
      State state;
      for (const Tensor& part : hx) state.push_back(part[number]);
      outputs.push_back(run_direction(
          x, batch_sizes, c10::ArrayRef(params).slice(number * per_direction, per_direction), direction == 1, state));
      for (size_t i = 0; i < state.size(); ++i) finals[i].push_back(state[i]);
    }
    x = directions == 1 ? outputs[0] : at::cat(outputs, 1);
  }
  if (!packed) x = x.view({std::ssize(batch_sizes), batch_sizes[0], -1}).transpose(0, batch_first);
  const Tensor hidden = at::stack(finals[0]);
  return finals.size() == 2 ? call.returns(x, hidden, at::stack(finals[1])) : call.returns(x, hidden);
}

void sequence(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const bool packed = schema.overload_name() == "data";
  const auto record = [&](Call& call) {
    const Tensor& batch_sizes = packed ? call.tensor(1) : kNoTensor;
    // Both our kernel and PyTorch's read these through the raw pointer.
    TORCH_CHECK(!packed || batch_sizes.is_cpu(), schema.name(), ": batch_sizes should always be on CPU, and is on ",
                batch_sizes.device());
    return !schema.name().starts_with("aten::rnn_") && run_layers(call, batch_sizes, packed);
  };
  if (!record_boxed("", *stack, schema.arguments().size(), record))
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
