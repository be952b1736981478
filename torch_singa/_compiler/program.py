"""Cuts a graph into the segments that can be replayed, and those between them. Most graphs are one segment."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule, Node

from torch_singa._compiler import traced
from torch_singa._compiler.in_place import IN_PLACE_FORMS
from torch_singa._compiler.segments import OnHost, OnHostMemory, Replayed, Segment, last_uses


class Program:
    def __init__(
        self,
        module: GraphModule,
        inputs: list[Node],
        nodes: list[Node],
        results: Sequence[Any],
        first_saved: int | None = None,
    ) -> None:
        """`results` are nodes and constants. In a forward pass, those from `first_saved` on are for backward alone."""
        # A boxed call takes a list and empties it, so that a saved activation is freed at its last use. Dynamo's
        # wrapper would not copy this attribute from the class.
        self._boxed_call = True
        self._inputs, self._results, self._first_saved = inputs, results, first_saved
        self._constants = {
            node: operator.attrgetter(str(node.target))(module) for node in nodes if node.op == "get_attr"
        }
        self._device = "singa" if traced.uses_device(module.graph) else "cpu"
        # A list of results cannot pass between segments, so it is taken apart where it is made.
        position = {node: index for index, node in enumerate(nodes)}
        self._nodes = sorted(
            (node for node in nodes if node.op == "call_function"), key=lambda node: position.get(_producer(node), -1)
        )
        # The nodes that are called at every run, because they cannot be replayed.
        self._called = {node for node in self._nodes if not self._can_replay(_producer(node))}
        self._cut()

    @classmethod
    def of(cls, module: GraphModule, first_saved: int | None = None) -> Self:
        graph = module.graph
        inputs, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
        return cls(module, inputs, list(graph.nodes), results, first_saved)  # type: ignore[arg-type]

    def _can_replay(self, node: Node) -> bool:
        """Whether a tape can stand for the node, as far as can be told without running it."""
        if not all(traced.lies_on(other, self._device) for other in (node, *node.all_input_nodes)):
            return False
        if any(
            used.op == "get_attr" and not isinstance(self._constants[used], torch.Tensor)
            for used in node.all_input_nodes
        ):
            return False
        if not traced.is_aten(node):
            return traced.is_arithmetic(node)
        if traced.mutates(node):  # any other changes a tensor's layout or storage
            return node.target is torch.ops.aten.copy_.default or node.target in IN_PLACE_FORMS.values()
        reads_values = {torch.Tag.data_dependent_output} & set(node.target.tags)  # type: ignore[union-attr]
        return not (reads_values or node.kwargs.get("pin_memory") or node.target is torch.ops.aten._print.default)

    def _cut(self) -> None:
        wanted = {result for result in self._results if isinstance(result, Node)}
        for_host = {result for result in self._results[: self._first_saved] if isinstance(result, Node)}
        kept, saves = set(wanted), self._first_saved is not None
        segments: list[Segment] = []
        runs = [(called, list(run)) for called, run in itertools.groupby(self._nodes, self._called.__contains__)]
        for called, nodes in reversed(runs):
            if self._device == "singa":
                segments.append(Segment(nodes, wanted) if called else Replayed(nodes, wanted, saves))
            elif called or not any(map(traced.tensors_of, nodes)):
                segments.append(OnHost(nodes, wanted))
            else:
                segments.append(OnHostMemory(nodes, wanted, saves, for_host))
            wanted.update(segments[-1].inputs)
            for_host.update(segments[-1].inputs)
        segments.reverse()
        self._steps = list(zip(segments, last_uses([segment.inputs for segment in segments], kept), strict=True))
        self._whole = None
        if len(segments) == 1 and isinstance(whole := segments[0], Replayed) and not self._constants:
            # Where each result is among the outputs, the arguments and the constant results.
            positions = {node: index for index, node in enumerate([*whole.outputs, *self._inputs])}
            self._input_positions = [positions[node] - len(whole.outputs) for node in whole.inputs]
            self._result_positions = [
                positions[r] if isinstance(r, Node) else len(positions) + i for i, r in enumerate(self._results)
            ]
            self._whole = whole

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if whole := self._whole:  # the usual case, in which a small graph's call would be mostly bookkeeping
            found = [*whole.run([arguments[index] for index in self._input_positions]), *arguments, *self._results]
            arguments.clear()
            results = [found[index] for index in self._result_positions]
            self._call_from_now_on(whole.with_host_effects)
            return results
        values = dict(zip(self._inputs, arguments, strict=True)) | self._constants
        arguments.clear()
        for segment, dying in self._steps:
            arguments = [values[node] for node in segment.inputs]
            for node in dying:
                del values[node]
            values.update(zip(segment.outputs, segment.run(arguments), strict=True))
            self._call_from_now_on(segment.with_host_effects)
        return [values[result] if isinstance(result, Node) else result for result in self._results]

    def _call_from_now_on(self, nodes: set[Node]) -> None:
        if not nodes <= self._called:
            self._called |= {node for node in self._nodes if _producer(node) in nodes}
            self._cut()


class Backward(Program):
    def __call__(self, arguments: list[Any]) -> list[Any]:
        if not torch.is_grad_enabled():
            return super().__call__(arguments)
        return list(_NoDoubleBackward.apply(super().__call__, torch.empty(0, requires_grad=True), *arguments))


class _NoDoubleBackward(torch.autograd.Function):
    """Ties gradients to what they were made from, so that differentiating them raises, and does not give zero."""

    @staticmethod
    def forward(_context: Any, run: Callable[[list[Any]], list[Any]], _anchor: torch.Tensor, *arguments: Any) -> Any:
        return tuple(run(list(arguments)))

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError("torch.compile does not support double backward.")


def _producer(node: Node) -> Node:
    while traced.is_item(node):
        node = node.all_input_nodes[0]
    return node
