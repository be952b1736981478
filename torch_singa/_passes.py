"""For work on the passes: what each one does to a program's graph."""

import itertools
from collections.abc import Callable

from torch_singa._explain import trace_flushes


def show(fn: Callable[[], object]) -> str:
    """The text of each graph that `fn` records, and again after each pass that changes it."""
    parts = []
    for flush in trace_flushes(fn, with_graphs=True).flushes:
        for text, passes in itertools.groupby(flush["graphs"], key=lambda named: named[1]):
            parts.append(f"# {next(passes)[0]}\n{text}")
    return "".join(parts)
