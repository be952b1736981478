"""What `explain` returns, as text and as a page."""

import collections
import dataclasses
import json
from pathlib import Path
from typing import Any

from torch_singa._explain.advice import advice

_Kernel = dict[str, Any]

_SLOWEST = 15  # rows of the printed table of kernels
_MOST_FLUSHES = 10  # that are printed
_MIB = 2**20


def _shapes(shapes: list[list[int]]) -> str:
    return ", ".join(dict.fromkeys("x".join(map(str, sizes)) or "scalar" for sizes in shapes))


def _title(kernel: _Kernel) -> str:
    return f"{'recomputed ' * kernel['is_repeat']}{kernel['name']}({', '.join(dict.fromkeys(kernel['ops']))})"


def _source(kernel: _Kernel, other_modules: int = 0) -> str:
    module = kernel["module"] + (f" and {other_modules} more" if other_modules else "")
    place = " at ".join(filter(None, [module, kernel["line"]]))
    return f"backward of {place}" if kernel["is_backward"] else place


def _rows_of(runs: list[_Kernel]) -> list[str]:
    """Of kernels that do the same work for the same line."""
    first, seconds = runs[0], sum(run["seconds"] for run in runs)
    is_known = first["least_seconds"] is not None and seconds > 0
    share = f"{sum(run['least_seconds'] for run in runs) / seconds:.0%}" if is_known else ""
    shapes = f"{_shapes(first['input_shapes'])} -> {_shapes(first['shapes'])}".strip()
    source = _source(first, len({run["module"] for run in runs}) - 1)
    return [f"{share:>8}{seconds * 1e3:10.3f}{len(runs):6}  {_title(first)}: {shapes}", f"{'':28}{source}".rstrip()]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """`result` is what the function returned. `str()` gives the printed text."""

    result: Any
    name: str
    flushes: list[dict[str, Any]]
    fallbacks: dict[str, int]
    _seconds: float = 0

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

    @property
    def seconds(self) -> dict[str, float]:
        """The call's time in `Python`, which includes recording, in `planning` and in `kernels`."""
        planning = sum(flush["planning_seconds"] for flush in self.flushes)
        kernels = sum(kernel["seconds"] for kernel in self._kernels())
        return {"Python": max(self._seconds - planning - kernels, 0), "planning": planning, "kernels": kernels}

    @property
    def advice(self) -> list[str]:
        return advice(self.flushes, self.fallbacks, self.seconds)

    def _kernels(self) -> list[_Kernel]:
        return [kernel for flush in self.flushes for kernel in flush["kernels"] if kernel["name"] != "hand_over"]

    def _summary(self) -> list[str]:
        fallbacks = ", ".join(f"{op} x{count}" for op, count in self.fallbacks.items())
        seconds = self.seconds
        return [
            f"{self.ops_recorded} ops recorded, {self.kernels_launched} kernels run,"
            f" in {seconds['kernels'] * 1e3:.2f} ms",
            "time: " + ", ".join(f"{time * 1e3:.2f} ms in {part}" for part, time in seconds.items()),
            f"peak memory: {self.planned_peak_bytes / _MIB:.1f} MiB planned,"
            f" {self.unplanned_peak_bytes / _MIB:.1f} MiB unplanned",
            f"fallbacks: {fallbacks or 'none'}",
            *self._recomputed_lines(),
        ]

    def _recomputed_lines(self) -> list[str]:
        repeats = [kernel for kernel in self._kernels() if kernel["is_repeat"]]
        if not repeats:
            return []
        counts = collections.Counter(kernel["name"].partition("+")[0] for kernel in repeats)
        seconds = sum(kernel["seconds"] for kernel in repeats)
        return [
            f"recomputed to fit the memory: {', '.join(f'{name} x{count}' for name, count in counts.most_common())};"
            f" {seconds * 1e3:.2f} ms, or {seconds / self.seconds['kernels']:.0%} of the kernels' time"
        ]

    def _flush_lines(self) -> list[str]:
        return [
            f"{flush['reason']} at {flush['line'] or 'the end of the call'}: {flush['ops']} ops,"
            f" {sum(kernel['name'] != 'hand_over' for kernel in flush['kernels'])} kernels"
            + (f", {flush['deferred']} deferred" if flush["deferred"] else "")
            + (", cached plan" if flush["plan_hit"] else f", planned in {flush['planning_seconds'] * 1e3:.2f} ms")
            for flush in self.flushes
        ]

    def _kernel_table(self) -> list[str]:
        groups = collections.defaultdict(list)
        for kernel in self._kernels():
            groups[_title(kernel), str(kernel["input_shapes"]), kernel["line"]].append(kernel)
        slowest = sorted(groups.values(), key=lambda runs: -sum(run["seconds"] for run in runs))
        rows = [row for runs in slowest[:_SLOWEST] for row in _rows_of(runs) if row]
        if rest := [run["seconds"] for runs in slowest[_SLOWEST:] for run in runs]:
            rows.append(f"{sum(rest) * 1e3:18.3f}{len(rest):6}  all others")
        return [f"roofline{'ms':>10}{'runs':>6}  kernel", *rows]

    def _peak_lines(self) -> list[str]:
        flushes = [flush for flush in self.flushes if flush["kernels"]]
        if not flushes:
            return []
        highest = max(flushes, key=lambda flush: max(kernel["bytes"] for kernel in flush["kernels"]))
        return ["largest values at the peak:", *(f"  {line}" for line in _largest_values(highest))]

    def __str__(self) -> str:
        flushes = [f"flush {number}: {line}" for number, line in enumerate(self._flush_lines()[:_MOST_FLUSHES], 1)]
        if len(self.flushes) > _MOST_FLUSHES:
            flushes.append(f"and {len(self.flushes) - _MOST_FLUSHES} more flushes")
        hints = [f"advice: {line}" for line in self.advice]
        return "\n".join([*self._summary(), *flushes, *self._kernel_table(), *self._peak_lines(), *hints])

    def __repr__(self) -> str:
        return f"<Explanation of {self.name}: {self._summary()[0]}>"


def _largest_values(flush: dict[str, Any]) -> list[str]:
    lines = []
    for value in flush["largest"]:
        kernel = flush["kernels"][value["kernel"]]
        lines.append(
            f"{value['bytes'] / _MIB:.1f} MiB, {value['dtype']} {_shapes([value['shape']])},"
            f" {'first used' if value['is_older'] else 'made'} by {_title(kernel)}, {_source(kernel)}".rstrip(", ")
        )
    return lines


def page(explanation: Explanation) -> str:
    flushes = [
        flush | {"title": line, "largest": _largest_values(flush)}
        for flush, line in zip(explanation.flushes, explanation._flush_lines(), strict=True)
    ]
    data = {
        "name": explanation.name,
        "summary": explanation._summary(),
        "advice": explanation.advice,
        "flushes": flushes,
    }
    # With no "<" in it, nothing from the user's program can end the script element.
    text = json.dumps(data).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text(encoding="utf-8").replace("/*DATA*/null", text)
