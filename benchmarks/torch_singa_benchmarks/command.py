"""Checks and times kernels, whole models, inference and decoding, and writes a table, JSON and a plot."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from torch_singa import _device, _settings
from torch_singa_benchmarks import decoding, inference, kernels, models, report
from torch_singa_benchmarks.kernel_cases import CASES
from torch_singa_benchmarks.workloads import PEERS, Setup

USUAL_GROUPS = ("kernels", "models")  # the others run only for a filter that these do not match


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torch_singa bench", description=__doc__)
    parser.add_argument(
        "filters", nargs="*", help=f"one of {', '.join(report.TABLES)}, or part of a name; the first two by default"
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["eager", "inductor"], help="for the models")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each runner takes")
    parser.add_argument("--seconds", type=float, default=3, help="the least time that is counted in a model's turn")
    parser.add_argument("--read-early", action="store_true", help="also read the loss before backward")
    parser.add_argument("--out", type=Path, default=Path("singa_bench"), help="the folder for the results")
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.rounds < 1 or not options.seconds >= 0:
        parser.error("--rounds must be at least 1, and --seconds at least 0")
    peers = [peer for peer in PEERS if peer in options.peers]
    jobs: dict[tuple[str, str], Callable[[], dict[str, Any]]] = {
        **{("kernels", name): partial(kernels.measure, name, options.rounds) for name in CASES},
        **{
            ("models", name): partial(
                models.measure, name, peers, options.rounds, options.seconds, Setup("singa", options.read_early)
            )
            for name in models.MODELS
        },
        **{
            ("inference", name): partial(inference.measure, name, options.rounds, options.seconds / 8)
            for name in inference.REQUESTS
        },
        **{
            ("decoding", f"decode {width}"): partial(decoding.measure, width, options.rounds)
            for width in decoding.widths()
        },
    }
    chosen = set()
    for text in options.filters or USUAL_GROUPS:
        found = {(group, name) for group, name in jobs if text == group or (text in name and group in USUAL_GROUPS)}
        found = found or {(group, name) for group, name in jobs if text in name}
        if not found:
            parser.error(f"no benchmark has {text!r} in its name; there are: {'; '.join(name for _, name in jobs)}")
        chosen |= found
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {options.out}: {error.strerror}")

    machine = (
        f"{_device.get_device_name()}, {torch.get_num_threads()} threads, {_settings.instruction_set()},"
        f" torch {torch.__version__}"
    )
    results: dict[str, Any] = {"machine": machine} | {group: [] for group in report.TABLES}
    failures = 0
    kernels.keep_freed_pages()
    for group, name in (progress := tqdm([job for job in jobs if job in chosen], unit="benchmark")):
        progress.set_description(name)
        try:
            results[group].append(jobs[group, name]())
        except (AssertionError, RuntimeError) as error:
            tqdm.write(f"{name} has no figure. {error}", file=sys.stderr)
            failures += 1
        _device.empty_cache()
        # After each one, so that an interrupted run keeps what it measured.
        (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        (options.out / "results.md").write_text(report.tables(results))
    if failures < len(chosen):
        if any(results[group] for group in USUAL_GROUPS):
            report.plot(results, options.out / "results.png")
        print(report.tables(results), f"The results are in {options.out}", sep="\n")
    return 1 if failures else 0
