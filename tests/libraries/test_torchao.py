"""Models that torchao has quantized give the CPU's results."""

import copy

import pytest
import torch
from support import assert_same
from torch import nn
from torchao import quantization

pytestmark = pytest.mark.filterwarnings("ignore")

CONFIGS = {
    "int8_weights": quantization.Int8WeightOnlyConfig(),
    "int8_dynamic": quantization.Int8DynamicActivationInt8WeightConfig(),
    "int4_groups": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
}


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_a_quantized_layer_runs_in_one_flush_with_no_fallback(config, rows):
    model, x = nn.Sequential(nn.Linear(128, 72), nn.GELU()), torch.randn(rows, 128)
    quantization.quantize_(model, config)
    moved = copy.deepcopy(model).to("singa")
    torch.singa.synchronize()
    torch.singa.reset_stats()
    assert_same(moved(x.to("singa")), model(x))
    assert torch.singa.stats()["flushes"] == {"to_host": 1}
    assert torch.singa.stats()["fallbacks"] == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_grouped_weights_are_never_expanded(dtype):
    model, x = nn.Linear(128, 72, dtype=dtype), torch.randn(1, 128, dtype=dtype)
    quantization.quantize_(model, CONFIGS["int4_groups"])
    moved, on_device = copy.deepcopy(model).to("singa"), x.to("singa")
    report = torch.singa.explain(lambda: moved(on_device), html=None)
    assert any(kernel["name"].startswith("quantized_matmul") for kernel in report.flushes[0]["kernels"])
    torch.testing.assert_close(report.result.cpu(), model(x))
