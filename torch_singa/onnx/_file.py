"""Reads an ONNX file and its external data."""

import math
from pathlib import Path

import numpy
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from torch_singa.onnx._ops.dtypes import dtype_of


def read(path: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(Path(path).read_bytes())
    except DecodeError as error:
        raise ValueError(f"{path} is truncated, or is not an ONNX model: {error}") from None
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise ValueError(f"{path} is truncated, or is not an ONNX model: it lacks a version, outputs or an opset.")
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise ValueError(f"{path} is damaged: its functions cannot be expanded: {error}") from None
    in_nodes = [field.t for node in model.graph.node for field in node.attribute if field.HasField("t")]
    for tensor in [*model.graph.initializer, *in_nodes]:
        if external_data_helper.uses_external_data(tensor):
            _read_external(tensor, Path(path).parent)
    return model


def _read_external(tensor: onnx.TensorProto, folder: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"The external data of {tensor.name!r}, {location!r},"
    if "\0" in location or not (file := (folder / location).resolve()).is_relative_to(folder.resolve()):
        raise ValueError(f"{what} is outside the model's folder, {folder.resolve()}.")
    if not file.is_file():
        raise ValueError(f"{what} is missing from the model's folder, {folder.resolve()}.")
    offset, length = entries.get("offset", "0"), entries.get("length", "0")
    if not (offset.isdecimal() and length.isdecimal()):
        raise ValueError(f"{what} has the offset {offset!r} and the length {length!r}.")
    size = int(length) or math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize
    if size < 0 or int(offset) + size > file.stat().st_size:
        raise ValueError(f"{what} is truncated: it has {file.stat().st_size} bytes, and needs {int(offset) + size}.")
    with file.open("rb") as data:
        data.seek(int(offset))
        tensor.raw_data = data.read(size)
    tensor.data_location = onnx.TensorProto.DEFAULT


def to_tensor(proto: onnx.TensorProto) -> torch.Tensor:
    dtype = dtype_of(proto.data_type)
    try:
        array = numpy_helper.to_array(proto)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The model is damaged: the data of {proto.name!r} do not fit its sizes: {error}") from None
    # As bytes, because NumPy's own dtypes do not include the narrow floats.
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = array.reshape(-1).view(numpy.uint8)
    return tensor
