"""`info` describes the build; `check` compares a short training run with the CPU; `bench` runs the benchmarks."""

import argparse
import sys

import torch

import torch_singa
from torch_singa import _check, _device, _engine, _settings


def info() -> int:
    settings = _settings.current()
    rows = {
        "torch_singa": torch_singa.__version__,
        "built for torch": torch.__version__,
        "engine": _engine.name,
        **({"no GPU, because": _engine.why_no_gpu} if _engine.why_no_gpu else {}),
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


def check() -> int:
    difference = _check.largest_difference()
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
