"""Operands on which the candidates of a product or an attention are checked and timed, and the right results.

The reference is PyTorch's own kernel in float64. A product's factors are small integers, so that its sums are exact in
any order, and any difference is a fault. Its epilogue is run by itself, as a generated kernel with no tensor cores.
"""

import dataclasses
import math
import struct
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from torch_singa._extension import native
from torch_singa_triton.codegen.program import compute_type_of
from torch_singa_triton.elementwise.epilogue import result_matrix, with_result
from torch_singa_triton.ir.attributes import AttentionOptions, Window
from torch_singa_triton.ir.task import ANCHOR_RESULT, Instruction, Task, View

OPS = ("matmul", "conv", "conv_input_grad", "conv_weight_grad", "attention", "attention_grad")

# Of an output's largest element, where it is not exact: a few roundings to bfloat16.
_TOLERANCE = 2**-5
_LARGEST_COMPARED = 1e30  # a tile's sum in float32 overflows where the reference's does not
_MOST_SCORES = 1 << 24  # that the reference holds at once


def _bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def epilogue_alone(task: Task, dtype: str = "float32") -> Task:
    """The task's epilogue as a task of its own, whose last input is the product, in this dtype."""
    first, matrix = len(task.inputs) - task.epilogue_inputs, result_matrix(task)

    def moved(step: Instruction) -> Instruction:
        if step.kind == "load" and step.index == ANCHOR_RESULT:
            return Instruction("load", dtype, task.epilogue_inputs)
        return dataclasses.replace(step, index=step.index - first) if step.kind in ("load", "gather") else step

    program = tuple(map(moved, with_result(task)))
    op = "reduce" if any(step.kind == "store" and step.function for step in program) else "map"
    return Task(op, (*task.inputs[first:], matrix._replace(dtype=dtype)), (matrix, *task.outputs[1:]), program)


def _product(task: Task, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """With its channels last, as an epilogue sees it."""
    if task.op == "matmul":
        result = first @ second
    else:
        window, sizes = task.attributes_as(Window), task.outputs[0].sizes
        options = window.stride, window.padding, window.dilation, window.groups
        if task.op == "conv":
            result = F.conv2d(first, second, None, *options)
        elif task.op == "conv_input_grad":
            result = conv2d_input(sizes, second, first, *options)
        else:
            result = conv2d_weight(second, sizes, first, *options)
        result = result.permute(0, 2, 3, 1)
    result = result.round_().float().contiguous()
    return result if bias is None else result.add_(bias)


class Trial:
    def __init__(self, task: Task, device: torch.device, load: Callable[[Task], "native.Lowered"]) -> None:
        """`load` makes the launches of the task's epilogue."""
        self._task, self._device = task, device
        self._generator = torch.Generator(device).manual_seed(0)
        self._inputs = [self._drawn(number, view) for number, view in enumerate(task.inputs)]
        self._outputs = [self._memory(view) for view in task.outputs]
        self._expected = [self._memory(view) for view in task.outputs]
        self._is_exact = [not task.op.startswith("attention")] * len(task.outputs)
        self._scalars: list[int] = []
        self._attend() if task.op.startswith("attention") else self._multiply(load)

    def matches(self, lowered: "native.Lowered", exactly: bool = True) -> bool:
        for output in self._outputs:
            self._spoil(output)
        lowered.run(self._addresses(self._inputs, self._outputs), self._scalars)
        return all(map(self._agree, self._outputs, self._expected, (exactly and each for each in self._is_exact)))

    def seconds(self, lowered: "native.Lowered") -> float:
        return lowered.seconds(self._addresses(self._inputs, self._outputs), self._scalars)

    @staticmethod
    def _addresses(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[int]:
        return [tensor.data_ptr() for tensor in (*inputs, *outputs)]

    @staticmethod
    def _spoil(memory: Tensor) -> Tensor:
        """So that an element which is left unwritten, or written by mistake, shows."""
        return memory.fill_(math.nan if memory.is_floating_point() else 1)

    @staticmethod
    def _agree(actual: Tensor, expected: Tensor, is_exact: bool) -> bool:
        is_same = (actual == expected) | (actual.isnan() & expected.isnan())
        if not is_exact:
            sizes = expected.double().abs()
            is_huge = sizes > _LARGEST_COMPARED
            largest = sizes.masked_fill(is_huge | sizes.isnan(), 0).max().clamp(min=2**-10)
            is_same |= is_huge | ((actual.double() - expected.double()).abs() <= _TOLERANCE * largest)
        return bool(is_same.all())

    def _memory(self, view: View) -> Tensor:
        return self._spoil(torch.empty(view.extent, dtype=getattr(torch, view.dtype), device=self._device))

    def _drawn(self, number: int, view: View) -> Tensor:
        memory = self._memory(view)
        if view.dtype == "int64":
            return memory.zero_()  # it may be the offsets of a gather
        if self._task.op.startswith("attention"):
            return memory.normal_(generator=self._generator)
        if not memory.is_floating_point():
            return memory.random_(2, generator=self._generator)
        is_factor = number < len(self._task.inputs) - self._task.epilogue_inputs
        memory.random_(3, generator=self._generator)
        return memory.sub_(1) if is_factor else memory.add_(2).div_(4)

    @staticmethod
    def _viewed(memories: Sequence[Tensor], views: Sequence[View]) -> list[Tensor]:
        return [memory.as_strided(view.sizes, view.strides) for memory, view in zip(memories, views, strict=True)]

    def _multiply(self, load: Callable[[Task], "native.Lowered"]) -> None:
        task = self._task
        first = len(task.inputs) - task.epilogue_inputs
        product = _product(task, *(each.double() for each in self._viewed(self._inputs[:first], task.inputs[:first])))
        if not task.program:
            self._expected[0] = product.flatten()
            return
        for step in task.program:
            if step.kind == "scalar":
                self._scalars.append(1 if compute_type_of(step.dtype) == "int64" else _bits(0.5))
            elif step.kind == "store" and step.function:
                self._is_exact[step.index] = False
        load(epilogue_alone(task)).run(self._addresses([*self._inputs[first:], product], self._expected), self._scalars)

    def _attend(self) -> None:
        """A head and a block of queries at a time. Nothing is dropped, though the kernel draws its numbers."""
        task, options = self._task, self._task.attributes_as(AttentionOptions)
        inputs, expected = self._viewed(self._inputs, task.inputs), self._viewed(self._expected, task.outputs)
        query, key, value = inputs[:3]
        scale, group = query.shape[3] ** -0.5, query.shape[1] // key.shape[1]
        self._scalars = [_bits(scale), _bits(0.0), 0, 0]
        is_backward = task.op == "attention_grad"
        result, log_sums = inputs[4:6] if is_backward else expected
        key_grads = [key.new_zeros(key.shape, dtype=torch.float64) for _ in range(2 * is_backward)]
        block = max(1, _MOST_SCORES // (key.shape[0] * key.shape[2]))
        for head in range(query.shape[1]):
            k, v = key[:, head // group].double(), value[:, head // group].double()
            for first in range(0, query.shape[2], block):
                rows = slice(None), head, slice(first, first + block)
                q = query[rows].double()
                scores = q @ k.mT * scale + (inputs[-1][rows] if options.masked else 0)
                if options.causal:
                    scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(first + 1), -math.inf)
                weights = scores.softmax(-1)
                result[rows], log_sums[rows] = weights @ v, scores.logsumexp(-1)
                if is_backward:
                    grad = inputs[3][rows].double()
                    score_grad = weights * (grad @ v.mT - (grad * result[rows]).sum(-1, keepdim=True)) * scale
                    expected[0][rows] = score_grad @ k
                    key_grads[0][:, head // group] += score_grad.mT @ q
                    key_grads[1][:, head // group] += weights.mT @ grad
        for target, grad in zip(expected[1:], key_grads, strict=False):
            target.copy_(grad)
