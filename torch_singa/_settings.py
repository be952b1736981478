"""The settings, and the `SINGA_*` variables that give their first values."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence

from torch_singa._extension import native
from torch_singa._sizes import MOST_BYTES, bytes_of

_SCHEDULES = ("memory", "serial", "bfs", "eager")  # in the order of csrc/graph/runtime/settings.h
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_ENGINES = ("auto", "cpu", "cuda", "interpreter")
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_MOST_DEVICES = 127  # PyTorch keeps a device's index in a signed byte


@dataclasses.dataclass(frozen=True)
class Settings:
    schedule: str = _SCHEDULES[0]
    strict: bool = False
    disable: frozenset[str] = frozenset()
    memory_budget: int = MOST_BYTES
    # These are for tests; see csrc/graph/runtime/settings.h.
    any_size: bool = False
    guard_bytes: bool = False
    verify: bool = False
    short_windows: bool = False
    least_memory: bool = False


_current = Settings()


def _choice(name: str, value: object, allowed: Sequence[str]) -> str:
    word = value.strip().lower() if isinstance(value, str) else value
    if word not in allowed:
        raise ValueError(f"{name} is {value!r}; it must be one of: {', '.join(allowed)}")
    return str(word)


def _variable(name: str, allowed: Sequence[str], default: str) -> str:
    return _choice(name, os.environ.get(name, "").strip() or default, allowed)


def _passes(name: str, value: str | Iterable[str]) -> frozenset[str]:
    words = value.replace(",", " ").split() if isinstance(value, str) else value
    return frozenset(_choice(f"a pass in {name}", word, native.pass_names()) for word in words)


def from_environment() -> Settings:
    return Settings(
        _variable("SINGA_SCHEDULE", _SCHEDULES, _SCHEDULES[0]),
        _variable("SINGA_STRICT", _TRUE + _FALSE, "0") in _TRUE,
        _passes("SINGA_DISABLE", os.environ.get("SINGA_DISABLE", "")),
        bytes_of("SINGA_MEMORY_BUDGET", os.environ.get("SINGA_MEMORY_BUDGET", "").strip() or "none"),
        verify=_variable("SINGA_VERIFY", _TRUE + _FALSE, "0") in _TRUE,
    )


def engine() -> str:
    return _variable("SINGA_ENGINE", _ENGINES, "auto")


def generate_from() -> int | None:
    value = os.environ.get("SINGA_GENERATE_FROM", "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"SINGA_GENERATE_FROM is {value!r}; it must be a number of elements")
    return min(int(value), 2**62) if value else None


def local_ranks() -> int:
    """How many processes the launcher has started on this machine."""
    value = os.environ.get("LOCAL_WORLD_SIZE", "").strip()
    return min(max(int(value), 1), _MOST_DEVICES) if value.isdecimal() else 1


def local_rank() -> int:
    """This process's number among those."""
    value = os.environ.get("LOCAL_RANK", "").strip()
    return int(value) if value.isdecimal() else 0


def instruction_set() -> str:
    """The widest set that the processor has and `SINGA_ISA` allows."""
    cap = _INSTRUCTION_SETS.index(_variable("SINGA_ISA", _INSTRUCTION_SETS, _INSTRUCTION_SETS[-1]))
    if allowed := [name for name in native.instruction_sets() if name in _INSTRUCTION_SETS[: cap + 1]]:
        return allowed[-1]
    raise ImportError(
        "torch_singa was built by `make demo` for one instruction set, which this processor or SINGA_ISA rules out."
        " Run `make build`."
    )


def current() -> Settings:
    return _current


def apply(settings: Settings) -> None:
    global _current
    _current = settings
    disabled = sum(1 << bit for bit, name in enumerate(native.pass_names()) if name in settings.disable)
    for_tests = settings.any_size, settings.guard_bytes, settings.verify, settings.short_windows, settings.least_memory
    native.configure(_SCHEDULES.index(settings.schedule), settings.strict, disabled, *for_tests)
    native.set_memory_budget(settings.memory_budget)


@contextlib.contextmanager
def config(
    *,
    schedule: str | None = None,
    strict: bool | None = None,
    disable: str | Iterable[str] | None = None,
    memory_budget: float | str | None = None,
) -> Iterator[None]:
    """Changes settings, for the whole process, within a `with` block.

    Args:
        schedule: `memory`, `serial`, `bfs`, or `eager`, which runs each op when it is called.
        strict: whether an op that would fall back to PyTorch's kernel raises instead.
        disable: the names of graph passes to leave out.
        memory_budget: the most that the device may hold, in bytes or as in `"600MiB"`; or `"none"`.
    """
    if strict not in (None, True, False):
        raise TypeError(f"strict is {strict!r}; it must be True or False")
    before = _current
    inside = dataclasses.replace(
        before,
        schedule=before.schedule if schedule is None else _choice("schedule", schedule, _SCHEDULES),
        strict=before.strict if strict is None else bool(strict),
        disable=before.disable if disable is None else _passes("disable", disable),
        memory_budget=before.memory_budget if memory_budget is None else bytes_of("memory_budget", memory_budget),
    )
    # Ops are planned at the flush, and must be planned as was asked when they were called.
    replans = dataclasses.replace(inside, strict=before.strict) != before
    if replans:
        native.flush("config")
    apply(inside)
    try:
        yield
        if replans:
            native.flush("config")
    finally:
        apply(before)
