"""One direction of an LSTM or a GRU over a packed sequence, and its gradients, as in csrc/cpu/kernels/recurrent/.

Each step is one launch, in which a program takes some members of the batch and some hidden units, with all their gates.
It multiplies whole rows that earlier launches wrote, and writes only its own elements of other rows and of the state.
The engine repeats that launch for the steps of each batch, so new lengths are not lowered again.
"""

import triton
import triton.language as tl

from torch_singa_triton.codegen.scalar_math import sigmoid, tanh
from torch_singa_triton.ir.attributes import Recurrence
from torch_singa_triton.ir.task import Target, Task
from torch_singa_triton.launch.launches import STEP, STEP_BEFORE, Argument, Launches

# A step is short and waits for the last one, so blocks are as small as tl.dot allows, to spread it over the GPU.
_MEMBERS = tl.constexpr(16)
_FORWARD_UNITS = tl.constexpr(8)
_BACKWARD_UNITS = tl.constexpr(16)
_DEPTH = tl.constexpr(32)  # of one product
_SLOTS = tl.constexpr(4)  # for a unit's gates in the packed weight. A GRU leaves one empty.
_COLUMNS = tl.constexpr(_FORWARD_UNITS.value * _SLOTS.value)
_STAGES = 4  # the products are too short to hide a load's latency with fewer


@triton.jit
def _block(units: tl.tensor, size: tl.constexpr) -> tuple:
    """This program's batch members as a column, its units as a row, and the number of its block of units."""
    blocks = tl.cdiv(units, size)
    block = tl.program_id(0) % blocks
    member = tl.program_id(0) // blocks * _MEMBERS + tl.arange(0, _MEMBERS).to(tl.int64)
    return member[:, None], block * size + tl.arange(0, size)[None, :], block


@triton.jit
def _product(
    rows: tl.tensor,
    has_row: tl.tensor,
    columns: tl.tensor,
    has_column: tl.tensor,
    stride: tl.tensor,
    depth: tl.tensor,
) -> tl.tensor:
    """Multiplies contiguous rows by columns whose elements lie `stride` apart. Each is given by its first address."""
    result = tl.full((rows.shape[0], columns.shape[1]), 0, tl.float32)
    for start in range(0, depth, _DEPTH):
        inner = start + tl.arange(0, _DEPTH)
        a = tl.load(rows + inner[None, :], has_row & (inner[None, :] < depth), 0.0)
        b = tl.load(columns + inner[:, None].to(tl.int64) * stride, has_column & (inner[:, None] < depth), 0.0)
        result = tl.dot(a, b, result, input_precision="ieee")
    return result


@triton.jit
def pack_weight(weight: tl.tensor, packed: tl.tensor, units: tl.tensor, gates: tl.constexpr) -> None:
    """[gate, unit, old unit] -> [block of units, old unit, unit, slot], so that a program reads one contiguous run."""
    block, column = tl.program_id(0).to(tl.int64), tl.arange(0, _COLUMNS)[None, :]
    unit, gate = block * _FORWARD_UNITS + column // _SLOTS, column % _SLOTS
    old = tl.program_id(1) * _DEPTH + tl.arange(0, _DEPTH)[:, None]
    values = tl.load(weight + (gate * units + unit) * units + old, (gate < gates) & (unit < units) & (old < units), 0.0)
    tl.store(packed + (block * units + old) * _COLUMNS + column, values, old < units)


@triton.jit
def step_forward(
    input_gates: tl.tensor,
    packed: tl.tensor,
    first_h: tl.tensor,
    first_c_or_bias: tl.tensor,
    all_h: tl.tensor,
    last_state: tl.tuple,
    saved_rows: tl.tensor,
    n: tl.tensor,
    step: tl.tuple,
    before: tl.tuple,
    gates: tl.constexpr,
) -> None:
    first_row, count = step
    first_before, count_before = before
    member, unit, block = _block(n, _FORWARD_UNITS)
    inside, row, own = (member < count) & (unit < n), first_row + member, member * n + unit
    running = member < count_before  # the others start from their first state
    old_rows = tl.where(running, all_h + (first_before + member) * n, first_h + member * n)
    columns = packed + block.to(tl.int64) * n * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    hidden = _product(old_rows, member < count, columns, True, _COLUMNS, n)
    even, odd = tl.split(tl.reshape(hidden, _MEMBERS, _FORWARD_UNITS, 2, 2))
    hidden_0, hidden_2 = tl.split(even)
    hidden_1, hidden_3 = tl.split(odd)

    x, old_h = input_gates + row * gates * n + unit, tl.load(old_rows + unit, inside)
    x_0, x_1, x_2 = tl.load(x, inside), tl.load(x + n, inside), tl.load(x + 2 * n, inside)
    if gates == 4:
        old_c = tl.load(tl.where(running, last_state[1], first_c_or_bias) + own, inside)
        in_gate, forget, candidate = sigmoid(x_0 + hidden_0), sigmoid(x_1 + hidden_1), tanh(x_2 + hidden_2)
        out_gate = sigmoid(tl.load(x + 3 * n, inside) + hidden_3)
        c = forget * old_c + in_gate * candidate
        h = out_gate * tanh(c)
        parts = in_gate, forget, candidate, out_gate, old_c, old_h
        tl.debug_barrier()  # more threads than the one that writes an element may read it
        tl.store(last_state[1] + own, c, inside)
    else:
        bias = first_c_or_bias + unit
        reset = sigmoid(x_0 + (hidden_0 + tl.load(bias, unit < n)))
        update = sigmoid(x_1 + (hidden_1 + tl.load(bias + n, unit < n)))
        hidden_candidate = hidden_2 + tl.load(bias + 2 * n, unit < n)
        candidate = tanh(x_2 + reset * hidden_candidate)
        h = tl.fma(old_h - candidate, update, candidate)
        parts = reset, update, candidate, hidden_candidate, old_h  # type: ignore[assignment]
    tl.store(all_h + row * n + unit, h, inside)
    tl.store(last_state[0] + own, h, inside)
    if saved_rows is not None:
        for part in tl.static_range(gates + 2):
            tl.store(saved_rows + (row * (gates + 2) + part) * n + unit, parts[part], inside)


@triton.jit
def step_back(
    h_grads: tl.tensor,
    weight: tl.tensor,
    last_grads: tl.tuple,
    saved_rows: tl.tensor,
    input_grads: tl.tensor,
    state_grads: tl.tuple,
    hidden_grads: tl.tensor,
    n: tl.tensor,
    step: tl.tuple,
    before: tl.tuple,
    gates: tl.constexpr,
) -> None:
    """The state's gradient first receives what the hidden gates of the step `before` pass back."""
    first_row, count = step
    first_before, count_before = before
    member, unit, _ = _block(n, _BACKWARD_UNITS)
    inside, row, own = (member < count) & (unit < n), first_row + member, member * n + unit
    running = member < count_before
    touched = (running | (member < count)) & (unit < n)
    passing = hidden_grads + (first_before + member) * gates * n
    passed = _product(passing, running, weight + unit, unit < n, n, gates * n)
    carried = tl.load(tl.where(running, state_grads[0], last_grads[0]) + own, touched)
    carried = tl.where(running, carried + passed, carried)
    dh = tl.load(h_grads + row * n + unit, inside) + carried

    saved, gate = saved_rows + row * (gates + 2) * n + unit, row * gates * n + unit
    candidate, old = tl.load(saved + 2 * n, inside), tl.load(saved + 4 * n, inside)
    slope = tl.fma(-candidate, candidate, 1.0)
    if gates == 4:
        in_gate, forget, out_gate = tl.load(saved, inside), tl.load(saved + n, inside), tl.load(saved + 3 * n, inside)
        tanh_c = tanh(forget * old + in_gate * candidate)
        dc = tl.load(tl.where(running, state_grads[1], last_grads[1]) + own, inside)
        dc += dh * out_gate * tl.fma(-tanh_c, tanh_c, 1.0)
        tl.debug_barrier()  # more threads than the one that writes an element may read it
        tl.store(input_grads + gate, dc * candidate * (1 - in_gate) * in_gate, inside)
        tl.store(input_grads + gate + n, dc * old * (1 - forget) * forget, inside)
        tl.store(input_grads + gate + 2 * n, dc * in_gate * slope, inside)
        tl.store(input_grads + gate + 3 * n, dh * tanh_c * (1 - out_gate) * out_gate, inside)
        tl.store(state_grads[1] + own, dc * forget, inside)
        direct = 0.0
    else:
        reset, update = tl.load(saved, inside), tl.load(saved + n, inside)
        hidden_candidate = tl.load(saved + 3 * n, inside)
        d_candidate = dh * (1 - update) * slope
        shared = d_candidate * hidden_candidate * (1 - reset) * reset, (old - candidate) * dh * (1 - update) * update
        tl.debug_barrier()
        for part in tl.static_range(2):
            tl.store(input_grads + gate + part * n, shared[part], inside)
            tl.store(hidden_grads + gate + part * n, shared[part], inside)
        tl.store(input_grads + gate + 2 * n, d_candidate, inside)
        tl.store(hidden_grads + gate + 2 * n, d_candidate * reset, inside)
        direct = dh * update
    tl.store(state_grads[0] + own, tl.where(member < count, direct, carried), touched)


def lower(task: Task, target: Target) -> list[Launches]:
    is_lstm = int(task.attributes_as(Recurrence).is_lstm)
    gates, units = 3 + is_lstm, task.inputs[1].sizes[-1]
    launches = Launches(task)
    inputs = [launches.input(index) for index in range(len(task.inputs))]
    outputs = [launches.output(index) for index in range(len(task.outputs))]
    state, last = tuple(outputs[1 : 2 + is_lstm]), outputs[-1] if len(outputs) > 2 + is_lstm else None

    operands: tuple[Argument, ...]
    if task.op == "recurrent_grad":
        kernel, blocks = step_back, triton.cdiv(units, _BACKWARD_UNITS.value)
        operands = *inputs[:2], tuple(inputs[2:-1]), inputs[-1], outputs[0], state, last or outputs[0]
    else:
        kernel, blocks = step_forward, triton.cdiv(units, _FORWARD_UNITS.value)
        packed = launches.scratch("float32", blocks * units * _COLUMNS.value)
        launches.add(pack_weight, (blocks, triton.cdiv(units, _DEPTH.value)), inputs[1], packed, units, gates=gates)
        operands = inputs[0], packed, inputs[2], inputs[3], outputs[0], state, last

    arguments = *operands, units, STEP, STEP_BEFORE
    launches.add(kernel, (blocks,), *arguments, stages=_STAGES, members_in_row=_MEMBERS.value, gates=gates)
    return [launches]
