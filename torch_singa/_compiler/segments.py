"""A segment runs consecutive nodes of a graph. Each `run` takes the inputs' values, and gives the outputs'."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_singa._compiler import traced
from torch_singa._compiler.calls import Call
from torch_singa._extension import native

_ABSOLUTE = ("as_strided", "storage_offset")  # parts of the names of ops that see where a tensor lies in its storage
# A shorter segment gains more from being fused with the ops around it than from being a window of its own.
_LEAST_NODES_OF_WINDOW = 96


def last_uses(uses: Sequence[Iterable[Node]], kept: Iterable[Node]) -> list[list[Node]]:
    """For each step, the nodes that it uses and no later one does."""
    seen, last = set(kept), []
    for nodes in reversed(uses):
        last.append([node for node in dict.fromkeys(nodes) if node not in seen])
        seen.update(last[-1])
    return last[::-1]


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) and value.device.type == "singa" else value


class Segment:
    """Calls each op through the dispatcher, at every run."""

    to_device = False

    def __init__(self, nodes: list[Node], wanted: Collection[Node]) -> None:
        inside = set(nodes)
        self.inputs = list(dict.fromkeys(used for node in nodes for used in node.all_input_nodes if used not in inside))
        self.outputs = [node for node in nodes if node in wanted]
        self.with_host_effects: set[Node] = set()
        self._calls = [Call(node, self.to_device) for node in nodes]
        self._dying = last_uses([(node, *node.all_input_nodes) for node in nodes], self.outputs)

    def run(self, arguments: list[Any]) -> list[Any]:
        return self._interpret(*arguments)

    def _interpret(self, *arguments: Any) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        with torch._C._DisableAutocast():  # the graph has its casts
            for call, dying in zip(self._calls, self._dying, strict=True):
                effects = native.host_effects()
                values[call.node] = call.run(values)
                if native.host_effects() != effects:
                    self.with_host_effects.add(call.node)
                for node in dying:
                    del values[node]
        return [values[node] for node in self.outputs]


class OnHost(Segment):
    """Calls each op of a graph that was traced on the CPU, there. Saved activations come from the device."""

    def run(self, arguments: list[Any]) -> list[Any]:
        return self._interpret(*map(_on_host, arguments))


class Replayed(Segment):
    """Calls each op once for each layout of the inputs. After that, what they recorded is recorded again natively."""

    def __init__(self, nodes: list[Node], wanted: Collection[Node], saves: bool) -> None:
        super().__init__(nodes, wanted)
        self._saves = saves
        is_absolute = any(part in str(node.target) for node in nodes for part in _ABSOLUTE)
        stands_alone = len(nodes) >= _LEAST_NODES_OF_WINDOW and not (saves or self.to_device)
        self._replays = native.Replays(is_absolute, stands_alone)

    def run(self, arguments: list[Any]) -> list[Any]:
        results = self._replays.replay(arguments)
        if results is None:
            results = self._replays.capture(arguments, self._interpret)
        if self._saves:
            native.expect_backward()
        return results


class OnHostMemory(Replayed):
    """For nodes that were traced on the CPU: runs them on the device, in the CPU tensors' own memory.

    Outputs that only backward reads stay on the device, where the scheduler lays them out, or never computes them.
    """

    to_device = True

    def __init__(self, nodes: list[Node], wanted: Collection[Node], saves: bool, for_host: Collection[Node]) -> None:
        super().__init__(nodes, wanted, saves)
        self.outputs.sort(key=lambda node: node not in for_host)
        self._host_count = sum(node in for_host for node in self.outputs)
        self._is_random = any(map(traced.is_random, nodes))
        # The host takes over its results' memory, which must not be that of an activation that is still saved.
        given_away = traced.storages_of(self.outputs[: self._host_count])
        self._shared = [index for index, node in enumerate(self.inputs) if traced.storages_of([node]) & given_away]

    def run(self, arguments: list[Any]) -> list[Any]:
        for index in self._shared:
            arguments[index] = _on_host(arguments[index])
        host_tensors = native.HostTensors()
        try:
            host_tensors.to_device(arguments)
            results = self._record(arguments)
            arguments.clear()
            host_tensors.to_host(results, self._host_count)
        except BaseException:
            host_tensors.cancel()
            raise
        return results

    def _record(self, arguments: list[Any]) -> list[Any]:
        if self._is_random:  # so that the CPU's generator decides the draws, as the program expects
            native.draw_from(torch.Generator("singa").manual_seed(int(torch.randint(2**62, (), device="cpu"))))
        try:
            return super().run(arguments)
        finally:
            native.draw_from(None)
