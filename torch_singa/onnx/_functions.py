"""Expands the functions that a model defines, once it is known that the result is within the limits."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from torch_singa.onnx._limits import MAX_EXPANDED_NODES, MAX_NESTING, MAX_REPEATED_BYTES

_NAME_BYTES = 64  # what a node's input or output takes once it is loaded, however short it is in the file


@dataclass
class _Expansion:
    """The size of some nodes once their calls are expanded, and how often they then have each name and attribute."""

    nodes: int = 0
    size: int = 0  # in bytes
    depth: int = 0
    names: collections.Counter[str] = field(default_factory=collections.Counter)
    attributes: collections.Counter[str] = field(default_factory=collections.Counter)


def inline(model: onnx.ModelProto) -> onnx.ModelProto:
    functions = _Functions(model)
    expansion = _Expansion()
    functions.add(expansion, model.graph.node, times=1, depth=0)
    if expansion.nodes > MAX_EXPANDED_NODES + len(model.graph.node):
        raise ValueError(f"The model's functions expand past the limit of {MAX_EXPANDED_NODES:,} nodes.")
    own_size = sum(function.ByteSize() for function in model.functions)
    if expansion.size > MAX_REPEATED_BYTES + own_size:
        raise ValueError(f"The model's functions expand past the limit of {MAX_REPEATED_BYTES >> 20} MiB.")
    functions.pass_defaults()
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, DecodeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"The model is damaged: its functions cannot be expanded: {error}") from None


class _Functions:
    """Measures each function once, so that the work is linear in the file however large its expansion is."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._defined = {
            _id(function.domain, function.name, function.overload): function for function in model.functions
        }
        self._measured: dict[str, _Expansion] = {}
        self._callers = [""]  # the functions that are being measured
        # Each call, with its caller and the function that it calls. Those within a function come before those of it.
        self._calls: list[tuple[onnx.NodeProto, str, str]] = []
        self._references: collections.Counter[tuple[str, str]] = collections.Counter()  # by function and attribute

    def pass_defaults(self) -> None:
        """The inliner drops an attribute that a call leaves out, even if the function has a default for it.

        A function may also pass an attribute on to one that has a default, and so inherits that.
        """
        inherited: dict[str, dict[str, list[onnx.AttributeProto | None]]] = collections.defaultdict(dict)
        for call, caller, called in self._calls:
            defaults = {name: self._only(called, name, found) for name, found in inherited[called].items()}
            defaults |= {default.name: default for default in self._defined[called].attribute_proto}
            given = {attribute.name: attribute.ref_attr_name for attribute in call.attribute}
            for name, default in defaults.items():
                if given.get(name):
                    inherited[caller].setdefault(given[name], []).append(default)
                elif name not in given:
                    if default is None:
                        raise NotImplementedError(f"{called} is given no {name}, whose uses have different defaults.")
                    call.attribute.append(_renamed(default, name))

    def _only(self, function: str, name: str, found: list[onnx.AttributeProto | None]) -> onnx.AttributeProto | None:
        """The default that all uses of the attribute have, if there is one."""
        values = [None if default is None else _renamed(default, name) for default in found]
        is_shared = len(values) == self._references[function, name] and all(value == values[0] for value in values)
        return values[0] if is_shared else None

    def add(self, total: _Expansion, nodes: Iterable[onnx.NodeProto], times: int, depth: int) -> None:
        _check_depth(depth)
        total.depth = max(total.depth, depth)
        for node in nodes:
            total.nodes += times
            for name in [*node.input, *node.output]:
                total.names[name] += times
                total.size += times * _NAME_BYTES
            called = _id(node.domain, node.op_type, node.overload)
            if called in self._defined:
                self._add_call(total, node, called, times, depth)
            else:
                for attribute in node.attribute:
                    self._add_attribute(total, attribute, times, depth)

    def _add_call(self, total: _Expansion, call: onnx.NodeProto, called: str, times: int, depth: int) -> None:
        function, body = self._defined[called], self._measure(called, depth + 1)
        _check_depth(depth + 1 + body.depth)
        self._calls.append((call, self._callers[-1], called))
        total.depth = max(total.depth, depth + 1 + body.depth)
        total.nodes += times * body.nodes
        total.size += times * body.size
        # The caller's names and attributes are written out wherever the body has the function's own.
        for formal, actual in [
            *zip(function.input, call.input, strict=False),
            *zip(function.output, call.output, strict=False),
        ]:
            total.names[actual] += times * body.names[formal]
            total.size += times * body.names[formal] * len(actual)
        for attribute in call.attribute:
            repeats = times * max(body.attributes[attribute.name], 1)
            total.size += repeats * attribute.ByteSize()
            self._add_attribute(total, attribute, repeats, depth + 1 + body.depth)

    def _add_attribute(self, total: _Expansion, attribute: onnx.AttributeProto, times: int, depth: int) -> None:
        if attribute.ref_attr_name:
            total.attributes[attribute.ref_attr_name] += times
            self._references[self._callers[-1], attribute.ref_attr_name] += 1
        for graph in [attribute.g, *attribute.graphs] if attribute.HasField("g") else attribute.graphs:
            self.add(total, graph.node, times, depth + 1)
            for output in graph.output:
                total.names[output.name] += times

    def _measure(self, called: str, depth: int) -> _Expansion:
        if called not in self._measured:
            function = self._defined[called]
            body = _Expansion(size=function.ByteSize())
            self._callers.append(called)
            self.add(body, function.node, times=1, depth=depth)
            for default in function.attribute_proto:  # counted as if no call gave another value
                repeats = max(body.attributes[default.name], 1)
                body.size += repeats * default.ByteSize()
                self._add_attribute(body, default, repeats, depth)
            self._callers.pop()
            for value in function.value_info:
                body.names[value.name] += 1
            body.depth -= depth
            self._measured[called] = body
        return self._measured[called]


def _id(domain: str, name: str, overload: str) -> str:
    """The inliner's own key for a function."""
    key = f"{'' if domain == 'ai.onnx' else domain}::{name}"
    return f"{key}::{overload}" if overload else key


def _renamed(attribute: onnx.AttributeProto, name: str) -> onnx.AttributeProto:
    copy = onnx.AttributeProto()
    copy.CopyFrom(attribute)
    copy.name = name
    return copy


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"The model's functions call themselves, or nest past the limit of {MAX_NESTING} levels.")
