"""LSTM, GRU and RNN. Each direction runs as PyTorch's whole-sequence op where that fits, and otherwise step by step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_singa.onnx._ops.table import OPS, op

_Direction = Literal["forward", "reverse", "bidirectional"]
_Activation = Literal["Sigmoid", "Tanh", "Relu", "Softsign", "Softplus", "HardSigmoid", "LeakyRelu", "Elu"]
_States = tuple[Tensor, ...]


@dataclass
class _Cell:
    """One direction. Gates are in ONNX's order."""

    weight: Tensor
    recurrence: Tensor
    bias: Tensor
    hidden_bias: Tensor
    activations: Sequence[str]
    clip: float | None

    def activate(self, which: int, gate: Tensor) -> Tensor:
        return OPS[self.activations[which]].function(gate if self.clip is None else gate.clamp(-self.clip, self.clip))

    def reordered(self, gates: Sequence[int]) -> list[Tensor]:
        tensors = (self.weight, self.recurrence, self.bias, self.hidden_bias)
        return [torch.cat([tensor.chunk(len(gates))[gate] for gate in gates]) for tensor in tensors]


def _lstm_step(peepholes: Tensor | None, cell: _Cell, gates: Tensor, states: _States) -> _States:
    hidden, memory = states
    enter, leave, forget, update = (gates + F.linear(hidden, cell.recurrence, cell.hidden_bias)).chunk(4, -1)
    at_enter, at_leave, at_forget = (0, 0, 0) if peepholes is None else peepholes.chunk(3)
    kept = cell.activate(0, forget + at_forget * memory) * memory
    memory = kept + cell.activate(0, enter + at_enter * memory) * cell.activate(1, update)
    return cell.activate(0, leave + at_leave * memory) * OPS[cell.activations[2]].function(memory), memory


def _gru_step(linear_before_reset: int, cell: _Cell, gates: Tensor, states: _States) -> _States:
    (hidden,), own = states, gates.chunk(3, -1)
    weights, biases = cell.recurrence.chunk(3), cell.hidden_bias.chunk(3)
    keep, reset = (cell.activate(0, own[gate] + F.linear(hidden, weights[gate], biases[gate])) for gate in (0, 1))
    past = F.linear(hidden if linear_before_reset else reset * hidden, weights[2], biases[2])
    return (torch.lerp(cell.activate(1, own[2] + (reset * past if linear_before_reset else past)), hidden, keep),)


def _rnn_step(cell: _Cell, gates: Tensor, states: _States) -> _States:
    return (cell.activate(0, gates + F.linear(states[0], cell.recurrence, cell.hidden_bias)),)


def _step_by_step(
    step: Callable[..., _States], cell: _Cell, x: Tensor, states: _States, live: Tensor | None
) -> _States:
    outputs = []
    for time, gates in enumerate(F.linear(x, cell.weight, cell.bias)):
        after = step(cell, gates, states)
        outputs.append(after[0] if live is None else torch.where(live[time], after[0], 0))
        if live is not None:
            after = tuple(torch.where(live[time], new, old) for new, old in zip(after, states, strict=True))
        states = after
    return torch.stack(outputs), *states


def _whole(function: Callable[..., _States], gates: Sequence[int], cell: _Cell, x: Tensor, states: _States) -> _States:
    first: Any = [state[None] for state in states] if len(states) > 1 else states[0][None]
    outputs, *last = function(x, first, cell.reordered(gates), True, 1, 0.0, torch.is_grad_enabled(), False, False)
    return outputs, *(state[0] for state in last)


def _recur(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    steps: Sequence[Callable[..., _States]],
    whole: Callable[..., _States] | None,
    usual: list[str],
    activations: Sequence[str],
    clip: float | None,
    direction: str,
    layout: int,
) -> list[Tensor]:
    x, weights, recurrences, biases, lengths = tensors
    x = x.transpose(0, 1) if layout else x
    live = None if lengths is None else (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None]
    passes = []
    for side, (weight, recurrence) in enumerate(zip(weights, recurrences, strict=True)):
        names = activations[side * len(usual) : (side + 1) * len(usual)] if activations else usual
        bias, hidden_bias = (weight.new_zeros(2 * len(weight)) if biases is None else biases[side]).chunk(2)
        cell = _Cell(weight, recurrence, bias, hidden_bias, names, clip)
        states = tuple(
            x.new_zeros(x.shape[1], recurrence.shape[1]) if s is None else s.select(layout, side) for s in initial
        )
        turn = (lambda tensor: tensor.flip(0)) if side or direction == "reverse" else (lambda tensor: tensor)
        if whole and names == usual and clip is None and live is None:
            outputs, *last = whole(cell, turn(x), states)
        else:
            outputs, *last = _step_by_step(steps[side], cell, turn(x), states, None if live is None else turn(live))
        passes.append((turn(outputs), *last))
    every, *lasts = zip(*passes, strict=True)
    joined = torch.stack(every, 1)
    return [joined.permute(2, 0, 1, 3) if layout else joined, *(torch.stack(states, layout) for states in lasts)]


@op("LSTM")
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[_Activation] = (),
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: int = 0,
) -> list[Tensor]:
    steps = [
        functools.partial(_lstm_step, side) for side in ([None, None] if peepholes is None else peepholes.unbind())
    ]
    whole = functools.partial(_whole, torch.lstm, (0, 2, 3, 1)) if peepholes is None else None
    tensors, usual = (x, weights, recurrences, biases, lengths), ["Sigmoid", "Tanh", "Tanh"]
    return _recur(tensors, (hidden, memory), steps, whole, usual, activations, clip, direction, layout)


@op("GRU")
def gru(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activations: Sequence[_Activation] = (),
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    steps = [functools.partial(_gru_step, linear_before_reset)] * 2
    whole = functools.partial(_whole, torch.gru, (1, 0, 2)) if linear_before_reset else None
    tensors, usual = (x, weights, recurrences, biases, lengths), ["Sigmoid", "Tanh"]
    return _recur(tensors, (hidden,), steps, whole, usual, activations, clip, direction, layout)


@op("RNN")
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activations: Sequence[_Activation] = (),
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    tensors = (x, weights, recurrences, biases, lengths)
    return _recur(tensors, (hidden,), [_rnn_step] * 2, None, ["Tanh"], activations, clip, direction, layout)
