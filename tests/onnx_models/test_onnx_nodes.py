"""The onnx package's own cases for each op, on singa. Run as a script, it prints how many pass."""

import collections
import functools
import tempfile
import warnings

import numpy
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

import torch_singa
from torch_singa.onnx._file import to_tensor
from torch_singa.onnx._ops import OPS

NOT_IN_TORCH = {"STRING", "INT4", "UINT4", "INT2", "UINT2", "FLOAT4E2M1", "FLOAT6E2M3", "FLOAT6E3M2"}
# Part of a case's name, and why it fails.
KNOWN = {
    "training_dropout": "it expects NumPy's draws",
    "bernoulli": "it expects NumPy's draws",
    "sce_small_loss": "it expects more digits near zero than log(sum(exp)) has, in PyTorch too",
    "dft_inverse": "it expects zeros to float64's precision",
    "roialign_mode_max": "that mode is not supported",
    "test_scan_sum": "Scan of opset 8 is not supported",
    "small_log_probability": "it expects more digits near zero than log(sum(exp)) has, in PyTorch too",
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True": "it counts the overhang, and ONNX Runtime does not",
    "e8m0": "that type is not supported",
    "attention_4d_causal_fp16_expanded": "one unit of float16's last place",
    "geglu_tanh_expanded": "1 + tanh cancels",
}
# The package has no case of one such node on tensors alone. The other files test these.
WITHOUT_CASES = {"GlobalLpPool", "MaxRoiPool", "Multinomial", *(op for op in OPS if "Sequence" in op or "Random" in op)}
WITHOUT_CASES.add("com.microsoft.MatMulNBits")


def in_torch(value):
    kind = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)
    return value.type.HasField("tensor_type") and kind not in NOT_IN_TORCH


@functools.cache
def cases():
    """By the op, for a case of one node. The others are functions expanded into simpler ops."""
    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases(None)
    found = collections.defaultdict(list)
    for case in everything:
        graph = case.model.graph
        if all(node.op_type in OPS for node in graph.node) and all(map(in_torch, [*graph.input, *graph.output])):
            found[graph.node[0].op_type if len(graph.node) == 1 else "expanded"].append(case)
    return found


def as_tensor(value):
    return to_tensor(value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(numpy.array(value)))


def run(case):
    with tempfile.NamedTemporaryFile() as file:
        onnx.save(case.model, file.name)
        model = torch_singa.onnx.load(file.name).to("singa")
    for inputs, outputs in case.data_sets:
        results = model(*(as_tensor(value).to("singa") for value in inputs), outputs=model.output_names)
        for result, expected in zip(results, map(as_tensor, outputs), strict=True):
            assert (result.device.type, result.dtype) == ("singa", expected.dtype)
            rtol = max(case.rtol, 2**-6 * (expected.dtype == torch.bfloat16))  # as onnx's own runner has it
            pair = [t.cpu().double() if t.is_floating_point() else t.cpu() for t in (result, expected)]
            torch.testing.assert_close(*pair, rtol=rtol * pair[0].is_floating_point(), atol=case.atol, equal_nan=True)


def failures(op):
    found = {}
    for case in cases()[op]:
        try:
            run(case)
        except Exception as error:
            found[case.name] = f"{type(error).__name__}: {error}"
    return found


@pytest.mark.parametrize("op", [*sorted(OPS.keys() - WITHOUT_CASES), "expanded"])
def test_cases(op):
    assert cases()[op]
    assert not {name: error for name, error in failures(op).items() if not any(part in name for part in KNOWN)}


if __name__ == "__main__":
    for title, ops in (("single nodes", sorted(OPS)), ("expanded functions", ["expanded"])):
        failed = {name: error for op in ops for name, error in failures(op).items()}
        for name, error in failed.items():
            print(name, " ".join(error.split())[:200])
        total = sum(len(cases()[op]) for op in ops)
        print(f"{title}: {total - len(failed)} of {total} pass")
