"""Times inference with imported ONNX models on singa, beside ONNX Runtime on as many threads."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

import torch_singa

ROUNDS, CALLS = 7, 5


def minilm(_folder: Path) -> tuple[str, list[Tensor]]:
    """Eight padded sentences of up to 128 tokens."""
    ids = torch.randint(1000, 30000, (8, 128))
    mask = (torch.arange(128) < torch.randint(32, 129, (8, 1))).long()
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), [ids, mask, torch.zeros_like(ids)]


def resnet18(folder: Path) -> tuple[str, list[Tensor]]:
    """Eight images, with pretrained weights, exported from singa."""
    model, images = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(8, 3, 224, 224)
    torch.onnx.export(model.to("singa"), (images.to("singa"),), folder / "resnet18.onnx", verbose=False)
    return str(folder / "resnet18.onnx"), [images]


MODELS = {"all-MiniLM-L6-v2": minilm, "ResNet-18": resnet18}


def _seconds(call: Callable[[], Any]) -> float:
    time.sleep(0.3)  # until the other runner's threads have stopped spinning
    call()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


@torch.no_grad()
def compare(path: str, inputs: list[Tensor]) -> str:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, model = onnxruntime.InferenceSession(path, options), torch_singa.onnx.load(path).to("singa")
    feeds = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    theirs = functools.partial(session.run, None, feeds)

    def ours() -> Tensor:
        return model(*(x.to("singa") for x in inputs)).cpu()

    error = (ours() - torch.from_numpy(theirs()[0])).abs().max()
    rounds = [(_seconds(ours), _seconds(theirs)) for _ in range(ROUNDS)]
    own, other = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    ratios = sorted(base / mine for mine, base in rounds)
    ratio = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return f"{own:.0f} | {other:.0f} | {ratio} | {error:.0e}"


if __name__ == "__main__":
    print("| model | singa, ms | ONNX Runtime, ms | ratio | largest difference |\n| --- | --: | --: | --: | --: |")
    for name, make in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {compare(*make(Path(folder)))} |")
