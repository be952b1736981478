"""Runs one FX node through the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import Node, map_arg

from torch_singa import _device
from torch_singa._compiler import traced


def _save_state_and_run(op: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Tensor, Any]:
    return _device.get_rng_state(), op(*arguments, **keywords)


def _run_with_state(state: Tensor, op: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    now = _device.get_rng_state()
    _device.set_rng_state(state)
    try:
        return op(*arguments, **keywords)
    finally:
        _device.set_rng_state(now)


# Activation checkpointing repeats its draws with these, and PyTorch's own have a closed list of devices.
_ON_DEVICE: dict[object, Callable[..., Any]] = {
    run_and_save_rng_state: _save_state_and_run,
    run_with_rng_state: _run_with_state,
}


def in_order(value: Any, order: list[int] | None) -> Any:
    if order is None or not isinstance(value, Tensor) or value.dim() != len(order):
        return value
    if value.permute(order).is_contiguous():
        return value
    return torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device).copy_(value)


class Call:
    def __init__(self, node: Node, to_device: bool = False) -> None:
        """`to_device` is for a node that was traced on the CPU, and is to run on singa."""
        assert callable(node.target)
        self.node, self._function, self._keywords = node, node.target, dict(node.kwargs)
        if to_device and traced.is_aten(node) and any(a.name == "device" for a in node.target._schema.arguments):  # type: ignore[attr-defined]
            self._keywords["device"] = torch.device("singa")
        if not all(traced.lies_on(other, "cpu") for other in (node, *node.all_input_nodes)):
            self._function = _ON_DEVICE.get(node.target, node.target)
        # The graph's views hold only for the strides that were traced, and a real kernel's can differ.
        results = () if traced.is_alias(node) else node.meta.get("val")
        self._orders = list(map(traced.memory_order, results if isinstance(results, (tuple, list)) else [results]))

    def run(self, values: dict[Node, Any]) -> Any:
        arguments, keywords = map_arg((self.node.args, self._keywords), values.__getitem__)
        result = self._function(*arguments, **keywords)
        if not any(self._orders):
            return result
        if isinstance(result, (tuple, list)):
            return [in_order(value, order) for value, order in zip(result, self._orders, strict=True)]
        return in_order(result, self._orders[0])
