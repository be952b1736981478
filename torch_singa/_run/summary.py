"""The lines that `run` prints at exit: what fell back, and which source lines forced the most flushes."""

import atexit
import collections
import os
import sys

import torch

from torch_singa import _launcher
from torch_singa._call_site import FORCED_FLUSHES, users_line
from torch_singa._extension import native

_MOST_LINES, _MOST_FALLBACKS = 3, 5

_flushes: collections.Counter[tuple[str, str]] = collections.Counter()


def _count_flush(reason: str) -> None:
    if reason in FORCED_FLUSHES:
        _flushes[users_line(), reason] += 1


def _lines() -> list[str]:
    stats = native.stats()
    if not stats["ops_recorded"] and not _flushes:
        advice = "" if _launcher.sets_default_device() else " If the script names no device, pass --default-device."
        return [f"no op ran on singa in this process.{advice}"] if _launcher.is_first_process() else []
    fallbacks = collections.Counter(stats["fallbacks"])
    names = [f"{op} x{count:,}" for op, count in fallbacks.most_common(_MOST_FALLBACKS)]
    if len(fallbacks) > _MOST_FALLBACKS:
        names.append(f"and {len(fallbacks) - _MOST_FALLBACKS} more")
    lines = [
        f"{stats['ops_recorded']:,} ops ran as {stats['kernels_launched']:,} kernels,"
        f" in {sum(stats['flushes'].values()):,} flushes",
        f"fallbacks: {', '.join(names) or 'none'}",
    ]
    for (line, reason), count in _flushes.most_common(_MOST_LINES):
        lines.append(f"{count:,} {'flush' if count == 1 else 'flushes'} for {reason} at {line or 'no line of Python'}")
    return lines


def _print_summary(pid: int) -> None:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_first_rank = torch.distributed.get_rank() == 0 if distributed else os.environ.get("RANK", "0") == "0"
    if os.getpid() == pid and is_first_rank and sys.stderr and not sys.stderr.closed:
        sys.stderr.write("".join(f"singa: {line}\n" for line in _lines()))


def install() -> None:
    native.observe_flushes(_count_flush)
    atexit.register(_print_summary, os.getpid())
