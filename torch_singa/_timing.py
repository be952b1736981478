"""Makes PyTorch's profiler and its benchmark timer see work that runs later than its call."""

import functools
import timeit
from types import ModuleType
from typing import Any

from torch.autograd import ProfilerActivity, ProfilerState, profiler

from torch_singa._extension import native

_FLUSH = "_singa_flush"


def adapt_profiler() -> None:
    """In this mode, it asks the device for each op's time; see csrc/aten/profiler.cpp."""
    set_up = profiler.profile.__init__

    @functools.wraps(set_up)
    def init(profile: profiler.profile, *arguments: Any, **options: Any) -> None:
        set_up(profile, *arguments, **options)
        if profile.enabled and profile.use_device in (None, "singa"):
            profile.use_device, profile.use_cpu = "singa", True
            profile.profiler_kind = ProfilerState.KINETO_PRIVATEUSE1_FALLBACK
            profile.kineto_activities = {ProfilerActivity.CPU}

    profiler.profile.__init__ = init  # type: ignore[method-assign,assignment]


class _FlushingTimer:
    """Runs each repetition's work by itself, even if it drops its result. The scheduler would else skip or share it."""

    def __init__(self, plain: timeit.Timer, statement: str, setup: str, names: dict[str, Any]) -> None:
        names[_FLUSH] = functools.partial(native.flush, "synchronize")
        self._plain = plain
        self._flushing = timeit.Timer(f"{statement}\n{_FLUSH}()", setup, vars(plain)["timer"], names)
        self._uses_device = True

    def timeit(self, number: int) -> float:
        before = native.stats()["ops_recorded"]
        native.keep_results(True)
        try:
            return (self._flushing if self._uses_device else self._plain).timeit(number)
        finally:
            native.keep_results(False)
            # A statement that is only for the CPU pays for the flushes in its warm-up alone.
            self._uses_device = native.stats()["ops_recorded"] != before


def adapt_timer(module: ModuleType) -> None:
    set_up = module.Timer.__init__

    @functools.wraps(set_up)
    def init(timer: Any, *arguments: Any, **options: Any) -> None:
        set_up(timer, *arguments, **options)
        if type(plain := timer._timer) is timeit.Timer:
            task = timer._task_spec
            timer._timer = _FlushingTimer(plain, task.stmt, task.setup, vars(plain)["inner"].__globals__)

    module.Timer.__init__ = init
