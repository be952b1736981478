"""Inference in float32, from a host input to a host result, beside ONNX Runtime and OpenVINO if installed."""

import copy
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import timm
import torch
import transformers
from torch import Tensor, nn

Request = Callable[[], Tensor]
SETTLING_SECONDS = 0.25  # for the last runner's threads to stop spinning


class _Pooled(nn.Module):
    def __init__(self, config: transformers.PretrainedConfig) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_config(config)

    def forward(self, ids: Tensor) -> Tensor:
        return torch.as_tensor(self.encoder(input_ids=ids).last_hidden_state).mean(1)


def _text(kind: str, batch: int, length: int, **sizes: int) -> tuple[nn.Module, Tensor]:
    return _Pooled(transformers.AutoConfig.for_model(kind, **sizes)), torch.randint(5, 1000, (batch, length))


def _image(name: str, batch: int) -> tuple[nn.Module, Tensor]:
    """One step in training mode gives batch norm real statistics, without which a deep result ignores its input."""
    model = timm.create_model(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.constant_(module.weight, 0.5)
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model, torch.randn(batch, 3, 224, 224)


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
REQUESTS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    **{
        f"{name} x {batch}": partial(_image, name, batch)
        for name, batch in [
            ("resnet50", 1),
            ("resnet18", 16),
            ("mobilenetv3_large_100", 1),
            ("vit_small_patch16_224", 1),
            ("efficientnet_b0", 1),
            ("convnext_tiny", 1),
            ("resnet34", 4),
        ]
    },
    "minilm x 1 x 24": partial(_text, "bert", 1, 24, **_MINILM),
    "minilm x 16 x 128": partial(_text, "bert", 16, 128, **_MINILM),
    "distilbert x 1 x 64": partial(_text, "distilbert", 1, 64),
    "electra x 4 x 256": partial(_text, "electra", 4, 256),
}


def _in_torch(model: Callable[[Tensor], Tensor], x: Tensor, device: str) -> Request:
    return torch.no_grad()(lambda: model(x.to(device)).cpu())


def _in_onnxruntime(path: Path, x: Tensor) -> Request:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _in_openvino(path: Path, x: Tensor) -> Request:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it would report its use
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(path, "CPU", settings | {"ENABLE_CPU_PINNING": False})
    return lambda: torch.from_numpy(compiled(x.numpy())[0])


_RUNTIMES = {"onnxruntime": _in_onnxruntime, "openvino": _in_openvino}


def installed(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def _runners(model: nn.Module, x: Tensor, folder: Path) -> dict[str, Request]:
    eager = cast(Any, copy.deepcopy(model)).to(memory_format=torch.channels_last)  # torch 2.11 has no type for this
    runners = {"eager": _in_torch(eager, x, "cpu")}
    if runtimes := [name for name in _RUNTIMES if installed(name, "onnxscript")]:
        torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], verbose=False)
        runners |= {name: _RUNTIMES[name](folder / "model.onnx", x) for name in runtimes}
    runners["singa"] = _in_torch(copy.deepcopy(model).to("singa"), x, "singa")
    torch.compiler.reset()
    runners["singa compiled"] = _in_torch(torch.compile(copy.deepcopy(model).to("singa"), backend="singa"), x, "singa")
    return runners


def _median_seconds(request: Request, seconds: float) -> float:
    time.sleep(SETTLING_SECONDS)
    request()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        request()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(name: str, rounds: int, seconds: float) -> dict[str, Any]:
    """Each runner's seconds in each round. The runners take turns in this process."""
    torch.manual_seed(0)
    model, x = REQUESTS[name]()
    with tempfile.TemporaryDirectory() as folder:
        runners = _runners(model.eval(), x, Path(folder))
    expected = runners["eager"]()
    for runner, request in runners.items():
        for _ in range(3):
            assert (request() - expected).norm() <= 1e-3 * expected.norm(), f"{runner} does not give eager's result"
    turns = [{runner: _median_seconds(request, seconds) for runner, request in runners.items()} for _ in range(rounds)]
    return {"name": name, "seconds": {runner: [turn[runner] for turn in turns] for runner in runners}}
