"""Checks nodes with the onnx package's checker and its type inference.

The checker for whole models wants what runtimes do without, such as the shapes of inputs, and stops at 2 GiB.
So each node is checked alone, and without its data.
"""

from collections.abc import Sequence

import onnx
from onnx import AttributeProto, TensorProto, helper

# ONNX Runtime has LayerNormalization in every opset. GroupNormalization was valid in 18, and was withdrawn later.
_CHECKED_FROM = {"LayerNormalization": 17, "GroupNormalization": 21}


class Checker:
    """Element types are TensorProto's codes. UNDEFINED stands for one that is not known, and for a sequence."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._checked: dict[tuple[bytes, tuple[int, ...]], list[int]] = {}

    def output_types(self, node: onnx.NodeProto, input_types: Sequence[int]) -> list[int]:
        """Raises a ValueError if the node is invalid."""
        # The installed package cannot tell what is valid in a later opset, or among a runtime's own ops.
        if self._opset > onnx.defs.onnx_opset_version() or node.domain not in ("", "ai.onnx"):
            return [TensorProto.UNDEFINED] * len(node.output)
        # Exporters write bfloat16 into opsets that allowed only the other floats.
        types = tuple(TensorProto.FLOAT16 if code == TensorProto.BFLOAT16 else code for code in input_types)
        outline = _outline(node)
        key = (outline.SerializeToString(), types)
        if key not in self._checked:
            try:
                self._checked[key] = self._check(outline, types)
            except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
                raise ValueError(str(error).partition("==> Context")[0].strip()) from None
        return self._checked[key]

    def _check(self, node: onnx.NodeProto, input_types: Sequence[int]) -> list[int]:
        opset = max(self._opset, _CHECKED_FROM.get(node.op_type, 0))
        context = onnx.checker.C.CheckerContext()
        context.ir_version = onnx.IR_VERSION
        context.opset_imports = {"": opset}
        onnx.checker.check_node(node, context)
        schema = onnx.defs.get_schema(node.op_type, opset)
        variadic = onnx.defs.OpSchema.FormalParameterOption.Variadic
        if schema.inputs and schema.inputs[-1].option == variadic and not all(node.input[len(schema.inputs) - 1 :]):
            raise ValueError("An input that it needs has no name.")

        given = {name: code for name, code in zip(node.input, input_types, strict=True) if name}
        if not all(given.values()) or any(attribute.HasField("g") for attribute in node.attribute):
            return [TensorProto.UNDEFINED] * len(node.output)
        types = {name: helper.make_tensor_type_proto(code, None) for name, code in given.items()}
        imports = [helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, opset_imports=imports)
        return [found.get(name, onnx.TypeProto()).tensor_type.elem_type for name in node.output]


def _outline(node: onnx.NodeProto) -> onnx.NodeProto:
    """The node without its names, data and subgraphs. Most of a graph's nodes then repeat an earlier one."""
    outline = onnx.NodeProto(
        op_type=node.op_type,
        input=[f"input {index}" if name else "" for index, name in enumerate(node.input)],
        output=[f"output {index}" if name else "" for index, name in enumerate(node.output)],
    )
    for attribute in node.attribute:
        if attribute.type == AttributeProto.TENSOR:
            code = attribute.t.data_type
            zero = bytes(helper.tensor_dtype_to_np_dtype(code).itemsize)
            tensor = TensorProto(data_type=code, dims=[1], raw_data=zero)
            outline.attribute.add(name=attribute.name, type=attribute.type, t=tensor)
        elif attribute.type == AttributeProto.GRAPH:
            outline.attribute.add(name=attribute.name, type=attribute.type, g=onnx.GraphProto(name="subgraph"))
        else:
            outline.attribute.append(attribute)
    return outline
