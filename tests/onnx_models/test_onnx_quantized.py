"""Models that ONNX Runtime's own tool has quantized."""

import numpy
import onnx
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_node
from onnx_support import assert_like_runtime, floats, save, save_node
from onnxruntime.quantization import QuantType, quantize_dynamic
from support import assert_same

from torch_singa.onnx import load


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization(per_channel, tmp_path):
    plain = save(tmp_path, [make_node("MatMul", ["x", "w"], ["y"])], weights={"w": floats(600, 21) / 25})
    options = {"weight_type": QuantType.QUInt8, "extra_options": {"DefaultTensorType": TensorProto.FLOAT}}
    quantize_dynamic(plain, path := tmp_path / "quantized.onnx", per_channel=per_channel, **options)
    assert_like_runtime(path, torch.randn(2, 5, 600))


def test_the_largest_sums_of_bytes_are_exact(tmp_path):
    others = [numpy.full((1001, 3), 255, numpy.uint8), numpy.uint8([0, 255]), numpy.uint8([0, 1, 2])]
    model = load(save_node(tmp_path, "MatMulInteger", 13, others, {}, x_type=TensorProto.UINT8)).to("singa")
    x = torch.tensor([[255], [0]], dtype=torch.uint8).expand(2, 1001)
    expected = torch.tensor([[255], [-255]]) * torch.tensor([255, 254, 253]) * 1001
    assert_same(model(x.to("singa")), expected.int())


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, None), (8, "packed")])
@pytest.mark.parametrize(("depth", "block_size"), [(96, 32), (70, 16)])
def test_weights_in_blocks(bits, depth, block_size, zeros, tmp_path):
    columns, blocks = 21, -(-depth // block_size)
    random_bytes = lambda *sizes: numpy.random.default_rng(0).integers(256, size=sizes, dtype=numpy.uint8)  # noqa: E731
    weights = {
        "codes": random_bytes(columns, blocks, block_size * bits // 8),
        "scales": floats(columns * blocks) / 2**bits,
    }
    if zeros:
        packed = random_bytes(columns * -(-blocks * bits // 8))
        weights["zeros"] = packed if zeros == "packed" else floats(columns * blocks) + 8
    options = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    path = save(
        tmp_path, [make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **options)], weights=weights
    )
    model = onnx.load(path)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)
    with torch.no_grad():
        assert_like_runtime(path, torch.randn(2, 3, depth))
