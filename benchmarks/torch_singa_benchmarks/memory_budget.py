"""Step time against peak memory: singa under budgets, eager with checkpointing, and Inductor under its own budget.

Each point has a process of its own, and its memory is as in models.py. A budget is given as a share of what singa holds
without one.
"""

import argparse
import dataclasses
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn
from torch._functorch import config as inductor_config
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from torch_singa_benchmarks import models
from torch_singa_benchmarks.agreement import disagreement
from torch_singa_benchmarks.workloads import Setup

MIB = 2**20
Point = dict[str, Any]


@dataclasses.dataclass
class Checkpointed(Setup):
    """Recomputes each of the model's repeated blocks, as `gradient_checkpointing_enable` does."""

    def place(self, model: nn.Module) -> Callable[..., Any]:
        for module in model.modules():
            if type(module).__name__.endswith(("Bottleneck", "InvertedResidual", "Block", "DecoderLayer")):
                module.forward = lambda *a, run=module.forward, **k: checkpoint(run, *a, use_reentrant=False, **k)
        return super().place(model)


def _run(name: str, runner: str, amount: float | None, seconds: float) -> Point:
    if runner == "singa":
        import torch_singa  # noqa: F401

        device = torch.get_device_module("singa")
        with device.config(memory_budget="none" if amount is None else amount * MIB):
            run = models.run_here(name, Setup(runner, False), seconds)
        return run | {"held": device.max_memory_allocated() / MIB}
    inductor_config.activation_memory_budget = 1.0 if amount is None else amount
    return models.run_here(
        name, Checkpointed("eager", False) if runner == "checkpoint" else Setup(runner, False), seconds
    )


def point(name: str, runner: str, amount: float | None, seconds: float) -> Point:
    """`amount` is singa's budget in MiB, or Inductor's share of the activations."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_run, (name, runner, amount, seconds)) | {"runner": runner, "amount": amount}


def measure(name: str, options: argparse.Namespace) -> list[Point]:
    points = [point(name, runner, None, options.seconds) for runner in ("eager", "singa")]
    jobs: list[tuple[str, float | None]] = [("singa", round(share * points[1]["held"])) for share in options.shares]
    jobs += [("checkpoint", None), *(("inductor", share) for share in options.inductor)]
    for runner, amount in tqdm(jobs, desc=name, leave=False):
        try:
            points.append(point(name, runner, amount, options.seconds))
        except torch.OutOfMemoryError as error:
            tqdm.write(f"{name}: {error}")
    for each in points:
        if difference := disagreement(each, points[0]):
            raise AssertionError(f"Beside eager, {name} on {each['runner']} at {each['amount']} {difference}")
    return points


def plot(results: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(1 + 4 * len(results), 3.6), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for runner in dict.fromkeys(each["runner"] for each in points):
            line = sorted((each["mib"], each["seconds"]) for each in points if each["runner"] == runner)
            axes.plot(*zip(*line, strict=True), "o-", label=runner)
        axes.set(title=name, xlabel="resident peak, MiB", ylabel="seconds a step", xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def time_planning(layers: int) -> None:
    from torch_singa._explain import trace_flushes

    device = torch.get_device_module("singa")
    model = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU())))
    model, x = model.to("singa"), torch.randn(1024, 16).to("singa")
    budget: int | str = "none"
    for _ in range(2):
        for step in ("first", "second"):
            model.zero_grad()
            device.reset_peak_memory_stats()
            with device.config(memory_budget=budget):
                flushes = trace_flushes(lambda: model(x).square().mean().backward()).flushes
            ops, seconds = (sum(flush[key] for flush in flushes) for key in ("ops", "planning_seconds"))
            peak = device.max_memory_allocated()
            print(f"Budget {budget}, {step} step: {ops} ops planned in {seconds:.2f} s; peak {peak / MIB:.0f} MiB.")
        budget = peak // 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "mobilenet"], help=f"of: {', '.join(models.MODELS)}")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.85, 0.7, 0.6, 0.5], help="singa's budgets")
    parser.add_argument("--inductor", type=float, nargs="*", default=[1.0, 0.3], help="its activation_memory_budget")
    parser.add_argument("--seconds", type=float, default=3.0, help="the least time spent on counted steps")
    parser.add_argument("--plot", type=Path, help="also draw the points into this file")
    parser.add_argument("--planning", type=int, metavar="LAYERS", help="only time the planning of so deep a network")
    options = parser.parse_args()
    if unknown := set(options.names) - set(models.MODELS):
        parser.error(f"there is no model named {min(unknown)!r}")
    if options.planning:
        return time_planning(options.planning)
    results = {}
    print("| model | runner | budget | peak MiB | of eager's | ms | speed |\n| --- | --- |" + " --: |" * 5)
    for name in options.names:
        eager, *_ = results[name] = measure(name, options)
        for each in results[name]:
            print(
                f"| {name} | {each['runner']} | {each['amount'] or ''} | {each['mib']:.0f} |"
                f" {each['mib'] / eager['mib']:.2f} | {each['seconds'] * 1e3:.0f} |"
                f" {eager['seconds'] / each['seconds']:.2f}x |",
                flush=True,
            )
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
