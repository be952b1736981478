"""`run` runs a script that was written for CUDA on singa; `info` describes the build; `check` compares a short training
run with the CPU; `bench` runs the benchmarks."""

import argparse
import sys
from importlib import metadata

import torch

import torch_singa
from torch_singa import _check, _device, _engine, _launcher, _settings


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


def check(precision: str = "float32") -> int:
    name, error = _check.largest_error(precision)
    tolerance = _check.TOLERANCES[precision]
    agrees = error < tolerance
    print(
        f"{'ok' if agrees else 'FAILED'}: after three training steps in {precision}, the largest relative difference"
        f" from the CPU is {error:.1e}, in {name}; {tolerance:.0e} is allowed"
    )
    return 0 if agrees else 1


def bench(arguments: list[str]) -> int:
    """The benchmarks are a package that depends on this one, and offers its command as an entry point."""
    try:
        main = metadata.entry_points(group="torch_singa.commands")["bench"].load()
    except KeyError:
        sys.exit("The benchmarks are not installed. Run `make build` in a checkout, or install torch_singa with pip.")
    except ModuleNotFoundError as error:
        sys.exit(f"The benchmarks need {error.name}. Run: pip install matplotlib timm tqdm transformers")
    return int(main(arguments))


if __name__ == "__main__":
    if sys.argv[1:2] == ["bench"]:
        sys.exit(bench(sys.argv[2:]))
    if sys.argv[1:2] == ["run"]:
        _launcher.launch(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="python -m torch_singa", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run")
    commands.add_parser("info")
    commands.add_parser("check").add_argument("--precision", choices=_check.TOLERANCES, default=["float32"], nargs="+")
    commands.add_parser("bench")
    options = parser.parse_args()
    sys.exit(int(any(map(check, options.precision))) if options.command == "check" else info())
