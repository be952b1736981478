"""The measured figures as Markdown tables and as a plot. Speeds are singa's, so above 1 it is the faster."""

import operator
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = list[dict[str, Any]]


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] + ["--:"] * (len(header) - 1), *rows])


def _speed(ratios: list[float]) -> str:
    spread = f" ({ratios[0]:.2f} to {ratios[-1]:.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}x{spread}" if ratios else ""


def _kernel_table(rows: Rows) -> str:
    rates = {key: rate / 1e9 for key, rate in rows[-1]["machine"].items()}
    cells = [
        [
            row["name"],
            f"{row['seconds']['singa'] * 1e3:.3g}",
            f"{row['roofline']:.0%} of {row['bound']}",
            *(_speed(row["speed"].get(peer, [])) for peer in ("torch", "numpy")),
        ]
        for row in rows
    ]
    return (
        f"FMA peak {rates['flops']:.0f} GFLOP/s; bandwidth {rates['read']:.1f} GB/s reading, and"
        f" {rates['triad']:.1f} GB/s reading and writing.\n\n"
        + _markdown(["kernel", "ms", "roofline", "against torch", "against NumPy"], cells)
    )


def model_table(rows: Rows) -> str:
    peers = list(rows[0]["speed"])
    runners = ["singa", *peers]
    header = ["model", "ms", *(f"against {peer}" for peer in peers)]
    header += [f"{title}: {' / '.join(runners)}" for title in ("first step, s", "peak MiB")]
    cells = [
        [
            row["name"],
            f"{row['seconds']['singa'] * 1e3:.4g}",
            *(_speed(row["speed"][peer]) for peer in peers),
            " / ".join(f"{row['first'][runner]:.2f}" for runner in runners),
            " / ".join(f"{row['mib'][runner]:.0f}" for runner in runners),
        ]
        for row in rows
    ]
    return _markdown(header, cells)


def _inference_table(rows: Rows) -> str:
    runners = list(rows[0]["seconds"])
    ours = [runner for runner in runners if runner.startswith("singa")]
    cells = []
    for row in rows:
        fastest = list(map(min, zip(*(row["seconds"][peer] for peer in runners if peer not in ours), strict=True)))
        ratios = (sorted(map(operator.truediv, fastest, row["seconds"][runner])) for runner in ours)
        cells.append([row["name"], *(f"{median(row['seconds'][r]) * 1e3:.3g}" for r in runners), *map(_speed, ratios)])
    return _markdown(
        ["request", *(f"{r}, ms" for r in runners), *(f"{r} against the fastest peer" for r in ours)], cells
    )


def _decoding_table(rows: Rows) -> str:
    runners = list(rows[0]["writing"])
    cells = [[row["name"], *(f"{row['writing'][r]:.1f} ({row['prompt'][r]:.0f})" for r in runners)] for row in rows]
    return _markdown(["tokens a second in writing (in the prompt)", *runners], cells)


TABLES = {"kernels": _kernel_table, "models": model_table, "inference": _inference_table, "decoding": _decoding_table}


def tables(results: dict[str, Any]) -> str:
    parts = [table(results[key]) for key, table in TABLES.items() if results.get(key)]
    return "\n\n".join([results["machine"], *parts]) + "\n"


def _bars(axes: Axes, title: str, rows: Rows, series: dict[str, list[float]]) -> None:
    height = 0.8 / len(series)
    for number, (label, values) in enumerate(series.items()):
        bars = axes.barh([i - 0.4 + (number + 0.5) * height for i in range(len(rows))], values, height, label=label)
        axes.bar_label(bars, [f"{value:.2f}" if value else "" for value in values], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)


def plot(results: dict[str, Any], path: Path) -> None:
    groups = [key for key in ("models", "kernels") if results[key]]
    heights = [1.2 + 0.36 * len(results[key]) for key in groups]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    figure.suptitle(results["machine"], fontsize=9)
    for key, (left, right) in zip(
        groups, figure.subplots(len(groups), 2, squeeze=False, height_ratios=heights), strict=True
    ):
        rows = results[key]
        peers = list(dict.fromkeys(peer for row in rows for peer in row["speed"]))
        speeds = {f"against {peer}": [median(row["speed"].get(peer, [0])) for row in rows] for peer in peers}
        _bars(left, "singa's speed (more is better)", rows, speeds)
        if key == "models":
            memory = [row["mib"]["singa"] / max(row["mib"][peers[0]], 1) for row in rows]
            _bars(right, "singa's peak memory (less is better)", rows, {f"against {peers[0]}": memory})
        else:
            _bars(right, "share of the roofline", rows, {"singa": [row["roofline"] for row in rows]})
        right.set_yticks([])
    figure.savefig(path, dpi=110)
