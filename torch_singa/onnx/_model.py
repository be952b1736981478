"""The module that runs an imported graph.

Sizes, and the small integer tensors that a graph computes from them, stay on the host, where reading them is no flush.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_singa.onnx._ops import OPS
from torch_singa.onnx._ops.table import HOST_ELEMENTS


@dataclass
class Step:
    op: str
    name: str
    inputs: list[str]  # an empty name is one that is left out
    outputs: list[str]
    attributes: dict[str, Any]

    @property
    def operands(self) -> list[str]:
        """The inputs that are computed with, and not read as numbers."""
        return [name for index, name in enumerate(self.inputs) if name and not OPS[self.op].reads(index)]


class Model(nn.Module):
    """Takes the graph's inputs in order or by name, and returns its output, or a tuple if it has several.

    `outputs=` asks for other values in their place: one of `value_names`, or a list of them.
    """

    def __init__(
        self,
        steps: list[Step],
        inputs: list[str],
        outputs: list[str],
        weights: dict[str, Tensor],
        on_host: dict[str, Tensor],
    ) -> None:
        super().__init__()
        self.input_names, self.output_names = inputs, outputs
        self.value_names = [*inputs, *(name for step in steps for name in step.outputs if name)]
        self._steps, self._on_host = steps, on_host
        self._plans: dict[tuple[str, ...], list[tuple[Step, list[str]]]] = {}
        self._keys: dict[str, str] = {}
        self.weights = nn.Module()
        for name, tensor in weights.items():
            key = re.sub(r"\W", "_", name, flags=re.ASCII)
            while not key or hasattr(self.weights, key):
                key += "_"
            self._keys[name] = key
            if isinstance(tensor, nn.Parameter):
                self.weights.register_parameter(key, tensor)
            else:
                self.weights.register_buffer(key, tensor)
        self._place: Tensor  # follows `to`, for a graph with no weights and no inputs
        self.register_buffer("_place", torch.empty(0, device="cpu"), persistent=False)

    def forward(self, /, *inputs: Tensor, outputs: str | Sequence[str] | None = None, **named: Tensor) -> Any:
        given = dict(zip(self.input_names, inputs, strict=False))
        if len(inputs) + len(named) != len(self.input_names) or set(given | named) != set(self.input_names):
            raise TypeError(f"The model takes {self.input_names}, and got {len(inputs)} in order and {list(named)}.")
        given |= named
        weights = {name: getattr(self.weights, key) for name, key in self._keys.items()}
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"The input {name!r} must be a tensor, and is a {type(tensor).__name__}.")
        device = next(iter((weights or given).values()), self._place).device
        if strays := [name for name, tensor in given.items() if tensor.device != device]:
            raise RuntimeError(
                f"The input {strays[0]!r} is on {given[strays[0]].device}, and the model is on {device}."
            )

        names = self.output_names if outputs is None else [outputs] if isinstance(outputs, str) else outputs
        values = self._on_host | weights | given
        for step, dying in self._plan(tuple(names)):
            try:
                results = self._run(step, [values[name] if name else None for name in step.inputs], device)
            except Exception as error:
                error.add_note(f"in the {step.op} node {step.name!r} of an ONNX model")
                raise
            values.update(zip(step.outputs, results, strict=False))
            del results
            for name in dying:  # so that the scheduler need not store them
                values.pop(name, None)
        found = tuple(values[name].to(device, copy=values[name].numel() <= HOST_ELEMENTS) for name in names)
        return found[0] if isinstance(outputs, str) or (outputs is None and len(found) == 1) else found

    def _plan(self, names: tuple[str, ...]) -> list[tuple[Step, list[str]]]:
        """The steps that these values need, each with the values that no later one does."""
        if names not in self._plans:
            known = {*self.value_names, *self._keys, *self._on_host}
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"The model has no value {unknown[0]!r}. Its value_names lists those that it has.")
            needed, plan = set(names), []
            for step in reversed(self._steps):
                if needed.intersection(step.outputs):
                    plan.append((step, [name for name in step.inputs + step.outputs if name not in needed]))
                    needed.update(filter(None, step.inputs))
            self._plans[names] = plan[::-1]
        return self._plans[names]

    def _run(self, step: Step, arguments: list[Any], device: torch.device) -> Sequence[Tensor]:
        op = OPS[step.op]
        moving = [index for index, value in enumerate(arguments) if value is not None and op.moves(index)]
        if any(not arguments[index].is_cpu for index in moving):
            for index in moving:
                arguments[index] = arguments[index].to(device)
        arguments = [v.tolist() if v is not None and op.reads(index) else v for index, v in enumerate(arguments)]
        context = {name: value for name, value in (("training", self.training), ("device", device)) if op.takes(name)}
        results = op.function(*arguments, **step.attributes, **context)
        results = [results] if isinstance(results, Tensor) else results
        if any(step.outputs[len(results) :]):
            raise NotImplementedError(
                f"{step.op} gives {len(results)} outputs here, and {len(step.outputs)} are named."
            )
        return [result.to(device) if result.numel() > HOST_ELEMENTS else result for result in results]
