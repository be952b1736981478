"""`torch.singa.explain`: what the scheduler did with one call, and where its time and memory went."""

import collections
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch_singa._explain import roofline
from torch_singa._explain.call_sites import CallSites
from torch_singa._explain.report import Explanation, page
from torch_singa._extension import native


class Trace(NamedTuple):
    result: Any
    flushes: list[dict[str, Any]]
    seconds: float  # without those that tracing took


def trace_flushes(fn: Callable[[], Any], with_graphs: bool = False) -> Trace:
    """Calls `fn`, and describes each flush of the work that it records."""
    native.flush("explain")
    sites = CallSites(below=trace_flushes.__code__)
    native.start_trace(sites, with_graphs)
    try:
        start = time.perf_counter()
        result = fn()
        native.flush("explain")
        seconds = time.perf_counter() - start
    finally:
        flushes = native.stop_trace()
        sites.close()
    for flush in flushes:
        for kernel in flush["kernels"]:
            kernel.update(sites[kernel.pop("call_site")]._asdict())
    return Trace(result, flushes, seconds - sites.seconds - sum(flush["describing_seconds"] for flush in flushes))


def explain(fn: Callable[[], Any], html: str | os.PathLike[str] | None = "singa_explain.html") -> Explanation:
    """Calls `fn` once, prints where its time and memory went and what would help, and writes the same as a page.

    Args:
        fn: takes no arguments. Earlier work runs before it, and what it leaves pending runs after it.
        html: where to write the page, or None for no page.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function to call, and got {type(fn).__name__}; pass `lambda: ...`")
    if html is not None and not Path(html).parent.is_dir():
        raise FileNotFoundError(f"explain cannot write {html}: there is no folder {Path(html).parent}")
    before = collections.Counter(native.stats()["fallbacks"])
    result, flushes, seconds = trace_flushes(fn)
    fallbacks = collections.Counter(native.stats()["fallbacks"]) - before
    for flush in flushes:
        for kernel in flush["kernels"]:
            kernel["least_seconds"] = roofline.least_seconds(kernel)
    name = getattr(fn, "__qualname__", type(fn).__name__)
    explanation = Explanation(result, name, flushes, dict(fallbacks), seconds)
    print(explanation)
    if html is not None:
        Path(html).write_text(page(explanation), encoding="utf-8")
        print(f"graph and memory over time: {Path(html).resolve()}")
    return explanation
