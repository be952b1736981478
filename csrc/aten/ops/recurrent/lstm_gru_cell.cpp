// The fused LSTM and GRU cells, which PyTorch asks of every accelerator and has no CPU kernel for.
// Gates are [batch, gate * hidden]. A forward call leaves a workspace for its backward.
#include "aten/native.h"

namespace singa::aten {
namespace {

using F = Formula;

// Checks a cell's tensors against its state, and cuts them into gates.
class Cell {
 public:
  Cell(const char* name, const Tensor& state) : name_(name), state_(state) {
    TORCH_CHECK(state.dim() == 2 && state.is_floating_point(), name_,
                ": expected a floating-point state of two dimensions, and got ", state.scalar_type(), " of sizes ",
                state.sizes());
  }

  // Raises unless the tensor is undefined, or is a matrix or a bias with this many gates.
  void check(const Tensor& tensor, int64_t gates, bool is_bias = false) const {
    const at::DimVector matrix{state_.size(0), gates * state_.size(1)};
    const IntArrayRef sizes = IntArrayRef(matrix).slice(is_bias);
    TORCH_CHECK(!tensor.defined() || (tensor.sizes() == sizes && tensor.dtype() == state_.dtype()), name_,
                ": expected ", state_.scalar_type(), " of sizes ", sizes, ", and got ", tensor.scalar_type(),
                " of sizes ", tensor.sizes());
  }

  Tensor allocate(int64_t gates) const { return empty({state_.size(0), gates * state_.size(1)}, state_.scalar_type()); }
  Tensor gate(const Tensor& tensor, int64_t index) const {
    return sliced(tensor, -1, index * state_.size(1), state_.size(1));
  }

  Term load(Expression& e, const Tensor& gates, const Tensor& bias, int64_t index) const {
    const Term value = e.load(gate(gates, index));
    return bias.defined() ? value + e.load(gate(bias, index)) : value;
  }

 private:
  const char* name_;
  const Tensor& state_;
};

const Native lstm("_thnn_fused_lstm_cell", [](Call& call) {
  const Tensor& input_gates = call.tensor(0);
  const Tensor& hidden_gates = call.tensor(1);
  const Tensor& cx = call.tensor(2);
  const Tensor& input_bias = call.tensor(3);
  const Tensor& hidden_bias = call.tensor(4);
  const Cell cell(call.name, cx);
  cell.check(input_gates, 4);
  cell.check(hidden_gates, 4);
  cell.check(input_bias, 4, true);
  cell.check(hidden_bias, 4, true);
  const Tensor hy = cell.allocate(1);
  const Tensor cy = cell.allocate(1);
  const Tensor workspace = cell.allocate(4);
  Expression e(call.name, cx.sizes(), cx.scalar_type());
  const auto gate = [&](int64_t index, Formula activation) {
    const Term value = apply(
        activation, cell.load(e, input_gates, input_bias, index) + cell.load(e, hidden_gates, hidden_bias, index));
    e.store(cell.gate(workspace, index), value);
    return value;
  };
  const Term in = gate(0, F::Sigmoid);
  const Term forget = gate(1, F::Sigmoid);
  const Term candidate = gate(2, F::Tanh);
  const Term out = gate(3, F::Sigmoid);
  const Term c = forget * e.load(cx) + in * candidate;
  e.store(cy, c);
  e.store(hy, out * apply(F::Tanh, c));
  e.record();
  return call.returns(hy, cy, workspace);
});

const Native lstm_backward("_thnn_fused_lstm_cell_backward_impl", [](Call& call) {
  const Tensor& grad_hy = call.tensor(0);
  const Tensor& grad_cy = call.tensor(1);
  const Tensor& cx = call.tensor(2);
  const Tensor& cy = call.tensor(3);
  const Tensor& workspace = call.tensor(4);
  const bool has_bias = call.flag(5);
  const Cell cell(call.name, cx);
  cell.check(grad_hy, 1);
  cell.check(grad_cy, 1);
  cell.check(cy, 1);
  cell.check(workspace, 4);
  if (!grad_hy.defined() && !grad_cy.defined()) return call.returns(Tensor(), Tensor(), Tensor());
  const Tensor gates_grad = cell.allocate(4);
  const Tensor cx_grad = cell.allocate(1);
  Expression e(call.name, cx.sizes(), cx.scalar_type());
  const auto gate = [&](int64_t index) { return e.load(cell.gate(workspace, index)); };
  const Term in = gate(0);
  const Term forget = gate(1);
  const Term candidate = gate(2);
  const Term out = gate(3);
  const Term dh = e.load_or(grad_hy, 0);
  const Term squashed = apply(F::Tanh, e.load(cy));
  const Term dc = apply(F::TanhBackward, dh * out, squashed) + e.load_or(grad_cy, 0);
  e.store(cell.gate(gates_grad, 0), apply(F::SigmoidBackward, dc * candidate, in));
  e.store(cell.gate(gates_grad, 1), apply(F::SigmoidBackward, dc * e.load(cx), forget));
  e.store(cell.gate(gates_grad, 2), apply(F::TanhBackward, dc * in, candidate));
  e.store(cell.gate(gates_grad, 3), apply(F::SigmoidBackward, dh * squashed, out));
  e.store(cx_grad, dc * forget);
  e.record();
  return call.returns(gates_grad, cx_grad, has_bias ? gates_grad.sum(0) : Tensor());
});

// The workspace holds the reset, update and candidate gates, the old state, and the hidden part of the candidate.
const Native gru("_thnn_fused_gru_cell", [](Call& call) {
  const Tensor& input_gates = call.tensor(0);
  const Tensor& hidden_gates = call.tensor(1);
  const Tensor& hx = call.tensor(2);
  const Tensor& input_bias = call.tensor(3);
  const Tensor& hidden_bias = call.tensor(4);
  const Cell cell(call.name, hx);
  cell.check(input_gates, 3);
  cell.check(hidden_gates, 3);
  cell.check(input_bias, 3, true);
  cell.check(hidden_bias, 3, true);
  const Tensor hy = cell.allocate(1);
  const Tensor workspace = cell.allocate(5);
  Expression e(call.name, hx.sizes(), hx.scalar_type());
  const auto gate = [&](int64_t index) {
    return apply(F::Sigmoid,
                 cell.load(e, input_gates, input_bias, index) + cell.load(e, hidden_gates, hidden_bias, index));
  };
  const Term reset = gate(0);
  const Term update = gate(1);
  const Term recurrent = cell.load(e, hidden_gates, hidden_bias, 2);
  const Term old = e.load(hx);
  const Term candidate = apply(F::Tanh, cell.load(e, input_gates, input_bias, 2) + reset * recurrent);
  e.store(hy, apply(F::Normalize, old, candidate, update, candidate));
  int64_t index = 0;
  for (const Term& kept : {reset, update, candidate, old, recurrent}) e.store(cell.gate(workspace, index++), kept);
  e.record();
  return call.returns(hy, workspace);
});

const Native gru_backward("_thnn_fused_gru_cell_backward", [](Call& call) {
  const Tensor& grad_hy = call.tensor(0);
  const Tensor& workspace = call.tensor(1);
  const bool has_bias = call.flag(2);
  const Cell cell(call.name, grad_hy);
  cell.check(workspace, 5);
  const Tensor input_grad = cell.allocate(3);
  const Tensor hidden_grad = cell.allocate(3);
  const Tensor hx_grad = cell.allocate(1);
  Expression e(call.name, grad_hy.sizes(), grad_hy.scalar_type());
  const auto kept = [&](int64_t index) { return e.load(cell.gate(workspace, index)); };
  const Term dh = e.load(grad_hy);
  const Term reset = kept(0);
  const Term update = kept(1);
  const Term candidate = kept(2);
  const Term d_candidate = apply(F::TanhBackward, dh * (1 - update), candidate);
  const Term d_reset = apply(F::SigmoidBackward, d_candidate * kept(4), reset);
  const Term d_update = apply(F::SigmoidBackward, apply(F::CenteredProduct, kept(3), candidate, dh), update);
  for (const Tensor& gates : {input_grad, hidden_grad}) {
    e.store(cell.gate(gates, 0), d_reset);
    e.store(cell.gate(gates, 1), d_update);
  }
  e.store(cell.gate(input_grad, 2), d_candidate);
  e.store(cell.gate(hidden_grad, 2), d_candidate * reset);
  e.store(hx_grad, dh * update);
  e.record();
  const auto bias_grad = [&](const Tensor& gates) { return has_bias ? gates.sum(0) : Tensor(); };
  return call.returns(input_grad, hidden_grad, hx_grad, bias_grad(input_grad), bias_grad(hidden_grad));
});

}  // namespace
}  // namespace singa::aten
