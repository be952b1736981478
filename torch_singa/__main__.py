"""`info` describes the build; `check` compares a short training run with the CPU; `bench` runs the benchmarks."""

import argparse
import copy
import sys

import torch
from torch import nn

import torch_singa
from torch_singa import _device, _settings


def info() -> int:
    settings = _settings.current()
    rows = {
        "torch_singa": torch_singa.__version__,
        "built for torch": torch.__version__,
        "engine": "cpu",
        "processor": _device.get_device_name(),
        "instruction set": _settings.instruction_set(),
        "threads": torch.get_num_threads(),
        "schedule": settings.schedule,
        "strict": settings.strict,
        "passes left out": ", ".join(sorted(settings.disable)) or "none",
    }
    for name, value in rows.items():
        print(f"{name:17}{value}")
    return 0


def _train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, device: str) -> torch.Tensor:
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(images.to(device)), labels.to(device)))
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def check() -> int:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), nn.GELU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(500, 10)
    )
    data = torch.randn(16, 3, 12, 12), torch.randint(10, (16,))
    with _device.config(strict=True):
        difference = (_train(model, *data, "singa") - _train(model, *data, "cpu")).abs().max().item()
    agrees = difference < 1e-4
    print(
        f"{'ok' if agrees else 'FAILED'}: after three training steps, weights differ from the CPU's by {difference:.1e}"
    )
    return 0 if agrees else 1


def bench(arguments: list[str]) -> int:
    try:
        from torch_singa_benchmarks.command import main
    except ModuleNotFoundError as error:
        sys.exit(f"The benchmarks need {error.name}. Run: pip install matplotlib timm tqdm transformers")
    return main(arguments)


if __name__ == "__main__":
    if sys.argv[1:2] == ["bench"]:
        sys.exit(bench(sys.argv[2:]))
    commands = {"info": info, "check": check}
    parser = argparse.ArgumentParser(prog="python -m torch_singa", description=__doc__)
    parser.add_argument("command", choices=[*commands, "bench"])
    sys.exit(commands[parser.parse_args().command]())
