"""The ONNX ops, each as a function of tensors. Importing a file adds its ops to the table."""

from torch_singa.onnx._ops import dtypes, elementwise, indexing, layers, recurrent, reductions, resize, shapes, windows
from torch_singa.onnx._ops.table import OPS

__all__ = [
    "OPS",
    "dtypes",
    "elementwise",
    "indexing",
    "layers",
    "recurrent",
    "reductions",
    "resize",
    "shapes",
    "windows",
]
