"""Turns an ONNX graph into a module: checks its nodes against the table of ops, and sorts its tensors."""

import collections
from typing import Any

import onnx
from onnx import AttributeProto
from torch import Tensor, nn

from torch_singa.onnx._file import to_tensor
from torch_singa.onnx._model import Model, Step
from torch_singa.onnx._ops import OPS
from torch_singa.onnx._ops.dtypes import dtype_of
from torch_singa.onnx._ops.table import HOST_ELEMENTS

_FIRST_OPSET = 7  # before it, broadcasting had other rules
_DOMAINS = ("", "ai.onnx")
_STATISTICS = (3, 4)  # among a batch norm's inputs
# A vector of one element is a weight to these. To any other op it is a constant, such as attention's scale.
_LAYERS = ("Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "InstanceNormalization", "MatMul", "PRelu")


def to_module(model: onnx.ModelProto) -> Model:
    graph = model.graph
    opset = max((entry.version for entry in model.opset_import if entry.domain in _DOMAINS), default=_FIRST_OPSET)
    unsupported = ["sparse initializers"] * bool(graph.sparse_initializer)
    unsupported += [f"the input {v.name!r} (not a tensor)" for v in graph.input if not v.type.HasField("tensor_type")]
    steps, stored = [], {}
    for node in graph.node:
        try:
            steps.append(_step(node, opset))
        except NotImplementedError as error:
            unsupported.append(str(error))
    for proto in graph.initializer:
        try:
            stored[proto.name] = to_tensor(proto)
        except NotImplementedError as error:
            unsupported.append(str(error))
    if unsupported:
        counts = sorted(collections.Counter(unsupported).items())
        listing = "; ".join(what if count == 1 else f"{what}, {count} times" for what, count in counts)
        raise NotImplementedError(f"The model has what torch_singa.onnx does not support: {listing}.")

    inputs = [value.name for value in graph.input if value.name not in stored]
    outputs = [value.name for value in graph.output]
    _check_order(steps, {*inputs, *stored}, outputs)
    steps = _separate_aliases(steps, stored)
    statistics = _separate_statistics(steps, stored)
    computed_with = {name for step in steps for name in step.operands} - statistics
    in_layers = {name for step in steps if step.op in _LAYERS for name in step.operands}
    weights = {
        name: nn.Parameter(tensor)
        for name, tensor in stored.items()
        if name in computed_with and tensor.is_floating_point() and tensor.dim() > 0
        if tensor.numel() > 1 or name in in_layers
    }
    stored |= {step.outputs[0]: OPS[step.op].function(**step.attributes) for step in steps if step.op == "Constant"}
    steps = [step for step in steps if step.op != "Constant"]

    def stays_on_host(name: str, tensor: Tensor) -> bool:
        if name in weights or name in statistics or tensor.numel() > HOST_ELEMENTS:
            return False
        return not (tensor.is_floating_point() and tensor.dim() > 0 and name in computed_with)

    on_host = {name: tensor for name, tensor in stored.items() if stays_on_host(name, tensor)}
    moving = {name: weights.get(name, tensor) for name, tensor in stored.items() if name not in on_host}
    return Model(steps, inputs, outputs, moving, on_host).eval()


def _step(node: onnx.NodeProto, opset: int) -> Step:
    if node.domain not in _DOMAINS or node.op_type not in OPS:
        raise NotImplementedError(node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}")
    if opset < _FIRST_OPSET and _has_changed(node.op_type, opset):
        raise NotImplementedError(f"{node.op_type} of opset {opset} (the oldest is {_FIRST_OPSET})")
    op = OPS[node.op_type]
    try:
        attributes = {field.name.lower(): _value(field) for field in node.attribute}
        op.check(attributes)
    except NotImplementedError as error:
        raise NotImplementedError(f"{node.op_type} with {error}") from None
    attributes |= {name: value for name, value in (("opset", opset), ("results", len(node.output))) if op.takes(name)}
    try:
        op.bind(len(node.input), attributes)
    except TypeError as error:
        raise ValueError(f"The model is damaged: in the {node.op_type} node {node.name!r}: {error}") from None
    if not node.output or (node.op_type == "Constant" and len(attributes) != 1):
        raise ValueError(f"The model is damaged: the {node.op_type} node {node.name!r} has no output or no value.")
    return Step(node.op_type, node.name, list(node.input), list(node.output), attributes)


def _has_changed(name: str, opset: int) -> bool:
    return not onnx.defs.has(name, _FIRST_OPSET) or onnx.defs.get_schema(name, _FIRST_OPSET).since_version > opset


def _value(field: AttributeProto) -> Any:
    if field.type == AttributeProto.TENSOR:
        return to_tensor(field.t)
    if field.type == AttributeProto.STRING:
        return field.s.decode(errors="replace")
    if field.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in field.strings]
    if field.type == AttributeProto.INT and field.name == "to":
        return dtype_of(field.i)
    if field.type in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS):
        return onnx.helper.get_attribute_value(field)
    raise NotImplementedError(f"the attribute {field.name}")


def _check_order(steps: list[Step], known: set[str], outputs: list[str]) -> None:
    for step in steps:
        if missing := [name for name in step.inputs if name and name not in known]:
            raise ValueError(f"The model is damaged: nothing makes {missing[0]!r} before the node {step.name!r}.")
        known.update(step.outputs)
    if missing := [name for name in outputs if name not in known]:
        raise ValueError(f"The model is damaged: nothing makes its output {missing[0]!r}.")


def _separate_aliases(steps: list[Step], stored: dict[str, Tensor]) -> list[Step]:
    """Some exporters store equal weights once, and name the others with Identity nodes. Returns the other steps."""
    rest = []
    for step in steps:
        if step.op == "Identity" and step.inputs[0] in stored:
            stored[step.outputs[0]] = stored[step.inputs[0]].clone()
        else:
            rest.append(step)
    return rest


def _separate_statistics(steps: list[Step], stored: dict[str, Tensor]) -> set[str]:
    """Others simply share them, but training updates each batch norm's own. Returns their names."""
    uses = collections.Counter(name for step in steps for name in step.inputs)
    statistics = set()
    for number, step in enumerate(steps):
        for index in _STATISTICS if step.op == "BatchNormalization" else ():
            name = step.inputs[index]
            if name in stored and uses[name] > 1:
                uses[name] -= 1
                step.inputs[index] = f"{name}#{number}.{index}"
                stored[step.inputs[index]] = stored[name].clone()
            statistics.add(step.inputs[index])
    return statistics
