"""Turns an ONNX graph into steps, and refuses nodes that are invalid or are not in the table of ops."""

import collections
import itertools
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto
from torch import Tensor

from torch_singa.onnx._check import Checker
from torch_singa.onnx._file import TensorReader
from torch_singa.onnx._graph import Graph, Step
from torch_singa.onnx._ops import OPS
from torch_singa.onnx._ops.dtypes import dtype_of

_FIRST_OPSET = 7  # before it, broadcasting had other rules
_DOMAINS = ("", "ai.onnx")
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "softmax_precision")

# For each name in the file that a node can see, the name that its value has here.
_Scope = collections.ChainMap[str, str]


def to_graph(model: onnx.ModelProto, reader: TensorReader) -> tuple[Graph, dict[str, Tensor]]:
    """The graph, and the initializers of it and of its subgraphs."""
    opset = max((entry.version for entry in model.opset_import if entry.domain in _DOMAINS), default=_FIRST_OPSET)
    importer = _Importer(opset, reader)
    graph = importer.graph(model.graph, collections.ChainMap(), suffix="")
    unsupported = importer.unsupported
    unsupported += [
        f"the input {v.name!r} (not a tensor)" for v in model.graph.input if not v.type.HasField("tensor_type")
    ]
    if unsupported:
        counts = sorted(collections.Counter(unsupported).items())
        listing = "; ".join(what if count == 1 else f"{what}, {count} times" for what, count in counts)
        raise NotImplementedError(f"The model has what torch_singa.onnx does not support: {listing}.")
    return graph, importer.stored


class _Importer:
    def __init__(self, opset: int, reader: TensorReader) -> None:
        self._opset, self._reader, self._checker = opset, reader, Checker(opset)
        self._types: dict[str, int] = {}
        self._subgraph_numbers = itertools.count()
        self.stored: dict[str, Tensor] = {}
        self.unsupported: list[str] = []

    def graph(self, proto: onnx.GraphProto, scope: _Scope, suffix: str) -> Graph:
        """The suffix sets a subgraph's names apart from those of every other graph."""

        def define(name: str | bytes, element_type: int) -> str:
            unique = _text(name) + suffix
            if unique in self._types:
                raise ValueError(f"The model is damaged: it has two values named {name!r}.")
            scope[_text(name)], self._types[unique] = unique, element_type
            return unique

        self.unsupported += ["sparse initializers"] * bool(proto.sparse_initializer)
        for sparse in proto.sparse_initializer:
            define(sparse.values.name, TensorProto.UNDEFINED)
        initializers = {tensor.name: tensor for tensor in proto.initializer}
        for name, tensor in initializers.items():
            unique = define(name, tensor.data_type)
            try:
                self.stored[unique] = self._reader.read(tensor)
            except NotImplementedError as error:
                self.unsupported.append(str(error))
        inputs = [define(v.name, v.type.tensor_type.elem_type) for v in proto.input if v.name not in initializers]

        steps = []
        for node in proto.node:
            where = f"before the node {node.name!r}"
            operands = [_find(scope, name, where) if name else "" for name in node.input]
            try:
                step, types = self._step(node, operands, scope)
            except NotImplementedError as error:
                self.unsupported.append(str(error))
                step, types = (
                    Step(node.op_type, node.name, operands, [], {}),
                    [TensorProto.UNDEFINED] * len(node.output),
                )
            step.outputs = [define(name, code) if name else "" for name, code in zip(node.output, types, strict=True)]
            steps.append(step)
        return Graph(steps, inputs, [_find(scope, value.name, "for its outputs") for value in proto.output])

    def _step(self, node: onnx.NodeProto, inputs: list[str], scope: _Scope) -> tuple[Step, list[int]]:
        """The step, as yet without outputs, and their element types."""
        kind = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
        if kind not in OPS:
            raise NotImplementedError(kind)
        if node.domain in _DOMAINS and self._opset < _FIRST_OPSET and _has_changed(node.op_type, self._opset):
            raise NotImplementedError(f"{node.op_type} of opset {self._opset} (the oldest is {_FIRST_OPSET})")
        if node.op_type == "Scan" and self._opset < 9:
            raise NotImplementedError(f"Scan of opset {self._opset} (the oldest is 9)")
        op = OPS[kind]
        try:
            attributes = {field.name.lower(): self._value(field, scope) for field in node.attribute}
            op.check(attributes)
        except NotImplementedError as error:
            raise NotImplementedError(f"{node.op_type} with {error}") from None
        context = {"opset": self._opset, "results": len(node.output)}
        attributes |= {name: value for name, value in context.items() if op.takes(name)}
        try:
            op.bind(len(inputs), attributes)
            if not node.output or (node.op_type == "Constant" and len(attributes) != 1):
                raise ValueError("It has no output or no value.")
            types = self._checker.output_types(node, [self._types.get(name, TensorProto.UNDEFINED) for name in inputs])
        except (TypeError, ValueError) as error:
            raise ValueError(f"The model is damaged: in the {node.op_type} node {node.name!r}: {error}") from None
        subgraphs = {name: value for name, value in attributes.items() if isinstance(value, Graph)}
        attributes = {name: value for name, value in attributes.items() if name not in subgraphs}
        return Step(kind, node.name, inputs, [], attributes, tuple(subgraphs.items())), types

    def _value(self, field: AttributeProto, scope: _Scope) -> Any:
        if field.type == AttributeProto.TENSOR:
            return self._reader.read(field.t)
        if field.type == AttributeProto.GRAPH:
            return self.graph(field.g, scope.new_child(), suffix=f"#subgraph{next(self._subgraph_numbers)}")
        if field.type == AttributeProto.STRING:
            return field.s.decode(errors="replace")
        if field.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in field.strings]
        if field.type == AttributeProto.INT and field.name in _DTYPE_ATTRIBUTES:
            return dtype_of(field.i)
        if field.type in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS):
            return onnx.helper.get_attribute_value(field)
        raise NotImplementedError(f"the attribute {field.name}")


def _text(name: str | bytes) -> str:
    """Protobuf gives a name that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _find(scope: _Scope, name: str | bytes, where: str) -> str:
    if (unique := scope.get(_text(name))) is None:
        raise ValueError(f"The model is damaged: nothing makes {name!r} {where}.")
    return unique


def _has_changed(name: str, opset: int) -> bool:
    return not onnx.defs.has(name, _FIRST_OPSET) or onnx.defs.get_schema(name, _FIRST_OPSET).since_version > opset
