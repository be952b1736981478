"""`torch.singa.explain`: what the scheduler did with one call."""

import collections
import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_singa import _call_site
from torch_singa._extension import native

_SLOWEST = 15  # rows of the printed table of kernels
_MIB = 2**20


def users_line() -> str:
    return _call_site.users_line(below=explain.__code__)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """`result` is what the function returned. `str()` gives the printed text."""

    result: Any
    name: str
    flushes: list[dict[str, Any]]
    fallbacks: dict[str, int]

    @property
    def ops_recorded(self) -> int:
        return sum(flush["ops"] for flush in self.flushes)

    @property
    def kernels_launched(self) -> int:
        return len(self._kernels())

    @property
    def planned_peak_bytes(self) -> int:
        return max((kernel["bytes"] for flush in self.flushes for kernel in flush["kernels"]), default=0)

    @property
    def unplanned_peak_bytes(self) -> int:
        return max((size for flush in self.flushes for size in flush["unplanned_bytes"]), default=0)

    def _kernels(self) -> list[dict[str, Any]]:
        return [kernel for flush in self.flushes for kernel in flush["kernels"] if kernel["name"] != "hand_over"]

    def _summary(self) -> list[str]:
        fallbacks = ", ".join(f"{op} x{count}" for op, count in self.fallbacks.items())
        return [
            f"{self.ops_recorded} ops recorded, {self.kernels_launched} kernels run,"
            f" in {sum(kernel['seconds'] for kernel in self._kernels()) * 1e3:.2f} ms",
            f"peak memory: {self.planned_peak_bytes / _MIB:.1f} MiB planned,"
            f" {self.unplanned_peak_bytes / _MIB:.1f} MiB unplanned",
            f"fallbacks: {fallbacks or 'none'}",
        ]

    def _flush_lines(self) -> list[str]:
        return [
            f"{flush['reason']} at {flush['line'] or 'the end of the call'}: {flush['ops']} ops,"
            f" {sum(kernel['name'] != 'hand_over' for kernel in flush['kernels'])} kernels"
            + (f", {flush['deferred']} deferred" if flush["deferred"] else "")
            + (", cached plan" if flush["plan_hit"] else f", planned in {flush['planning_seconds'] * 1e3:.2f} ms")
            for flush in self.flushes
        ]

    def __str__(self) -> str:
        times = collections.defaultdict(list)
        for kernel in self._kernels():
            times[f"{kernel['name']}({', '.join(dict.fromkeys(kernel['ops']))})"].append(kernel["seconds"] * 1e3)
        slowest = sorted(times.items(), key=lambda item: -sum(item[1]))
        rows = [f"{sum(runs):10.3f}{len(runs):6}  {name}" for name, runs in slowest[:_SLOWEST]]
        if rest := [time for _, runs in slowest[_SLOWEST:] for time in runs]:
            rows.append(f"{sum(rest):10.3f}{len(rest):6}  all others")
        flushes = [f"flush {number}: {line}" for number, line in enumerate(self._flush_lines(), 1)]
        return "\n".join([*self._summary(), *flushes, f"{'ms':>10}{'runs':>6}  kernel", *rows])

    def __repr__(self) -> str:
        return f"<Explanation of {self.name}: {self._summary()[0]}>"


def _page(explanation: Explanation) -> str:
    lines = explanation._flush_lines()
    data = {
        "name": explanation.name,
        "summary": explanation._summary(),
        "flushes": [flush | {"title": line} for flush, line in zip(explanation.flushes, lines, strict=True)],
    }
    # With no "<" in it, nothing from the user's program can end the script element.
    text = json.dumps(data).replace("<", "\\u003c")
    return Path(__file__).with_name("explain.html").read_text(encoding="utf-8").replace("/*DATA*/null", text)


def trace_flushes(fn: Callable[[], Any], with_graphs: bool = False) -> tuple[Any, list[dict[str, Any]]]:
    """What `fn` returns, and a description of each flush of the work that it records."""
    native.flush("explain")
    native.start_trace(with_graphs)
    try:
        result = fn()
        native.flush("explain")
    finally:
        flushes = native.stop_trace()
    return result, flushes


def explain(fn: Callable[[], Any], html: str | os.PathLike[str] | None = "singa_explain.html") -> Explanation:
    """Calls `fn` once, prints what the scheduler did with it, and writes the same as a page.

    Args:
        fn: takes no arguments. Earlier work runs before it, and what it leaves pending runs after it.
        html: where to write the page, or None for no page.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function to call, and got {type(fn).__name__}; pass `lambda: ...`")
    if html is not None and not Path(html).parent.is_dir():
        raise FileNotFoundError(f"explain cannot write {html}: there is no folder {Path(html).parent}")
    before = collections.Counter(native.stats()["fallbacks"])
    result, flushes = trace_flushes(fn)
    fallbacks = collections.Counter(native.stats()["fallbacks"]) - before
    explanation = Explanation(result, getattr(fn, "__qualname__", type(fn).__name__), flushes, dict(fallbacks))
    print(explanation)
    if html is not None:
        Path(html).write_text(_page(explanation), encoding="utf-8")
        print(f"graph and memory over time: {Path(html).resolve()}")
    return explanation
