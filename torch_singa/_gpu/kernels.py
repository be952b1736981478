"""Turns tasks into launches that the engine starts by itself: lowers them, compiles them, and chooses a candidate."""

import contextlib
import functools
import hashlib
import itertools
import warnings
from collections.abc import Iterator, Sequence

import torch
import triton

from torch_singa._extension import native
from torch_singa._gpu import disk_cache, tasks, trial, vendor
from torch_singa._gpu.library import Bound, Library
from torch_singa_triton import lowering
from torch_singa_triton.ir.task import Task
from torch_singa_triton.launch.compiler import Variant
from torch_singa_triton.launch.launches import Launches

_ROUNDS = 3  # the first also warms the GPU up


def _blocking(candidate: Launches) -> str:
    """What tells the candidate from its task's others."""
    if candidate.vendor_result:
        return "the vendor's"
    blocking = []
    for launch in candidate.launches:
        sizes = [value for value in launch.constants.values() if isinstance(value, (int, tuple))]
        if config := launch.constants.get("config"):
            sizes += [config.queries, config.keys, config.uses_tma]
        blocking.append((launch.warps, launch.stages, sizes))
    return repr(blocking)


def _tuning_key(candidates: list[Launches]) -> object:
    """Tasks of similar sizes share the result of tuning."""
    task, has_vendor = candidates[0].task, any(candidate.vendor_result for candidate in candidates)
    views = task.inputs + task.outputs
    shapes = [(v.dtype, [size.bit_length() for size in v.sizes], [stride == 1 for stride in v.strides]) for v in views]
    return native.chosen_gpu()[0], task.op, task.attributes, shapes, has_vendor


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch's pool or ours."""
    return "out of memory" in str(error)


def _ranked(candidates: list[Launches]) -> Launches | None:
    """The one that was fastest for a like task, if such a task has been timed."""
    ranking = disk_cache.load(_tuning_key(candidates)).splitlines()
    offered = {_blocking(candidate): candidate for candidate in reversed(candidates)}
    return next((offered[blocking] for blocking in ranking if blocking in offered), candidates[0] if ranking else None)


class Tuner:
    """Triton has miscompiled kernels that use tensor cores, so none of those runs until it has matched a reference.

    That is done with PyTorch's kernels on `device`. Without one, the first candidate is taken as it is.
    """

    def __init__(self, library: Library, device: torch.device | None) -> None:
        self.library, self.device = library, device
        self._matched: set[Variant] = set()

    def lower(self, requests: Sequence["native.Request"]) -> list["native.Lowered | None"]:
        """Only the first request's failure is raised. The others will be made again if they are needed."""
        lowered: list[native.Lowered | None] = [None] * len(requests)
        shortlists = {}
        for number, request in enumerate(requests):
            with contextlib.suppress(*[Exception] * (number > 0)):
                shortlists[number] = self._shortlist(request)
        self.library.build_side_by_side(each for shortlist in shortlists.values() for each in self._needs(shortlist))
        for number, shortlist in shortlists.items():
            with contextlib.suppress(*[Exception] * (number > 0)):
                lowered[number] = self.library.load(self._choose(shortlist, requests[number]), requests[number])
        return lowered

    def _stand_ins(self, task: Task) -> Iterator[Bound]:
        return map(self.library.bind, lowering.stand_ins(task, self.library.target))

    def _shortlist(self, request: "native.Request") -> list[Bound]:
        task = tasks.read(request.describe())
        # With deterministic algorithms, the choice depends neither on timing nor on what has run before.
        if task.sizes_vary and not request.is_deterministic:
            for bound in self._stand_ins(task):
                if self.library.has(bound) and self._is_trusted(bound):
                    return [bound]
        candidates = lowering.candidates(task, self.library.target)
        if request.is_deterministic or self.device is None or len(candidates) == 1:
            return [self.library.bind(candidates[0])]
        if request.allows_vendor and (vendors := vendor.candidate(task, self.library.target)):
            candidates.append(vendors)
        return [*map(self.library.bind, [known] if (known := _ranked(candidates)) else candidates)]

    def _needs(self, shortlist: list[Bound]) -> list[Bound]:
        """All that choosing among these may have to compile."""
        task = shortlist[0].candidate.task
        if not task.program or all(map(self._is_trusted, shortlist)):
            return shortlist
        return [*shortlist, self._only_candidate(trial.epilogue_alone(task))]

    def _only_candidate(self, task: Task) -> Bound:
        return self.library.bind(lowering.candidates(task, self.library.target)[0])

    def _record_of(self, variant: Variant) -> object:
        return "matched", native.chosen_gpu()[0], hashlib.sha256(self.library.binaries[variant].image).hexdigest()

    def _is_trusted(self, bound: Bound) -> bool:
        if self.device is None or bound.candidate.task.op not in trial.OPS:
            return True
        if bound.candidate.vendor_result:
            return False  # it may refuse these very sizes
        for variant in set(bound.variants) - self._matched:
            if variant not in self.library.binaries or not disk_cache.load(self._record_of(variant)):
                return False
            self._matched.add(variant)
        return True

    def _passes(self, bound: Bound, operands: trial.Trial, request: "native.Request", faults: list[str]) -> bool:
        """Appends to `faults` why it does not."""
        if self._is_trusted(bound):
            return True
        candidate = bound.candidate
        try:
            matches = operands.matches(self.library.load(bound, request), exactly=not candidate.vendor_result)
        except Exception as error:  # it did not compile or load, or the vendor has no such kernel
            if _is_out_of_memory(error):
                raise
            faults.append(f"{type(error).__name__}: {error}")
            return False
        if not matches:
            faults.append("its results are wrong")
            message = f"A {candidate.task.op} kernel gives wrong results, and is not used: {_blocking(candidate)}"
            warnings.warn(f"{message}, with Triton {triton.__version__}", stacklevel=1)
        for variant in bound.variants if matches and not candidate.vendor_result else ():
            self._matched.add(variant)
            disk_cache.store(self._record_of(variant), "yes")
        return matches

    def _choose(self, shortlist: list[Bound], request: "native.Request") -> Bound:
        if len(shortlist) > 1 and (known := _ranked([bound.candidate for bound in shortlist])):
            shortlist = [bound for bound in shortlist if bound.candidate is known]  # a like task has just been timed
        if self.device is None or (len(shortlist) == 1 and self._is_trusted(shortlist[0])):
            return shortlist[0]
        try:
            return self._try_out(shortlist, request, self.device)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            task = shortlist[0].candidate.task
            if trusted := next(filter(self._is_trusted, self._stand_ins(task)), None):
                return trusted
            warnings.warn(f"The GPU has no room to check a new {task.op} kernel, so it runs unchecked", stacklevel=1)
            return self._only_candidate(task)
        finally:
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    def _try_out(self, shortlist: list[Bound], request: "native.Request", device: torch.device) -> Bound:
        task = shortlist[0].candidate.task
        operands = trial.Trial(task, device, lambda alone: self.library.load(self._only_candidate(alone)))
        faults: list[str] = []
        passes = functools.partial(self._passes, operands=operands, request=request, faults=faults)
        right = list(filter(passes, shortlist))
        if not right:
            tried = [bound.variants for bound in shortlist]
            right = [
                *itertools.islice(filter(passes, (b for b in self._stand_ins(task) if b.variants not in tried)), 1)
            ]
        if not right:
            raise RuntimeError(f"no candidate works with Triton {triton.__version__}. Of the first: {faults[0]}")
        if len(shortlist) > 1:

            def seconds(bound: Bound) -> float:
                lowered = self.library.load(bound, request)
                return min(operands.seconds(lowered) for _ in range(_ROUNDS))

            right.sort(key=seconds)
            ranking = "\n".join(_blocking(bound.candidate) for bound in right)
            disk_cache.store(_tuning_key([bound.candidate for bound in shortlist]), ranking)
        return right[0]
