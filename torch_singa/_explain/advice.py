"""What the user could change to make a traced call faster."""

import collections
from collections.abc import Iterator
from typing import Any

from torch_singa._call_site import FORCED_FLUSHES

_Flush = dict[str, Any]

_MANY_FLUSHES = 3
_MOST_OF_A_KIND = 5
# Shares of the call's time.
_MUCH_PLANNING, _MUCH_PYTHON = 0.2, 0.6
_FEWEST_OPS_TO_COMPILE = 50

_REMEDIES = {
    "item": "Keep the value on the device, or read several values at once.",
    "to_host": "Keep the tensors on the device, or join them there and copy once.",
    "fallback": "The op's result must be known at once. Move it out of the loop, or use one with fixed sizes.",
    "shared_memory": "A NumPy or DLPack array shares an operand's memory. Drop the array, or take it from `.cpu()`.",
}
_OTHER_REMEDY = "Wait once, at the end."


def _flushing_lines(flushes: list[_Flush]) -> Iterator[str]:
    counts = collections.Counter((f["line"], f["reason"]) for f in flushes if f["reason"] in FORCED_FLUSHES)
    for (line, reason), count in counts.most_common(_MOST_OF_A_KIND):
        if count >= _MANY_FLUSHES:
            yield f"{line} flushes {count} times ({reason}). {_REMEDIES.get(reason, _OTHER_REMEDY)}"


def _early_reads(flushes: list[_Flush]) -> Iterator[str]:
    has_backward = [any(kernel["is_backward"] for kernel in flush["kernels"]) for flush in flushes]
    first = has_backward.index(True) if any(has_backward) else 0
    if first > 0 and flushes[first - 1]["reason"] in ("item", "to_host"):
        yield (
            f"{flushes[first - 1]['line']} reads a value before backward(), which cuts the step into two graphs."
            " Read it after optimizer.step()."
        )


def _fallbacks(flushes: list[_Flush], fallbacks: dict[str, int]) -> Iterator[str]:
    kernels = [kernel for flush in flushes for kernel in flush["kernels"] if kernel["name"] == "fallback"]
    for op, count in collections.Counter(fallbacks).most_common(_MOST_OF_A_KIND):
        name = op.removeprefix("aten::")
        line = next((kernel["line"] for kernel in kernels if kernel["ops"] == [name]), "")
        yield (
            f"{op} falls back to PyTorch's kernel {'once' if count == 1 else f'{count} times'}"
            f"{f', first at {line}' if line else ''}, and nothing fuses across it."
        )


def advice(flushes: list[_Flush], fallbacks: dict[str, int], seconds: dict[str, float]) -> list[str]:
    """`seconds` has the time in Python, planning and kernels."""
    lines = [*_flushing_lines(flushes), *_early_reads(flushes), *_fallbacks(flushes, fallbacks)]
    total = sum(seconds.values())
    if seconds["planning"] > _MUCH_PLANNING * total and not all(flush["plan_hit"] for flush in flushes):
        lines.append("Plans are made once for each graph. Explain a later call to see the usual time.")
    elif seconds["Python"] > _MUCH_PYTHON * total and sum(flush["ops"] for flush in flushes) >= _FEWEST_OPS_TO_COMPILE:
        lines.append('Most of the time is Python\'s. Try a larger batch, or torch.compile(model, backend="singa").')
    return lines
