"""The Triton kernels that the process has loaded, and the launches that the engine makes of them."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torch_singa._extension import native
from torch_singa_triton.ir.task import Target
from torch_singa_triton.launch import compiler, packing
from torch_singa_triton.launch.compiler import Signature, Variant
from torch_singa_triton.launch.launches import Blank, Launch, Launches, Pointer, Scalar

# The kinds of Lowered::Gap.
_ADDRESS, _SCALAR, _SCALAR_AS_FLOAT = range(3)
_BLANKS = {"failed_checks": 3, "guarding_checks": 4, "step": 5}
_WARP = 32
_TRAILING_BYTES = 16  # see packing.py
_MOST_THREADS = 16  # beyond this, the part of compiling that holds the GIL takes all the time


class Binary(NamedTuple):
    image: bytes
    name: str
    shared_bytes: int
    scratch_bytes: int = 0  # for each block


Build = Callable[[Launch, Variant, Target], Binary]


def compile_for_gpu(_: Launch, variant: Variant, target: Target) -> Binary:
    compiled = compiler.compile_variant(variant, target.capability)
    metadata = compiled.metadata
    return Binary(compiled.asm["cubin"], metadata.name, metadata.shared, metadata.global_scratch_size)


class Bound(NamedTuple):
    """A candidate, with the kernel that each of its launches uses."""

    candidate: Launches
    variants: list[Variant]


def _gap(parameter: packing.Parameter) -> tuple[int, int, int, int] | None:
    _, value, kind, position = parameter
    if isinstance(value, Pointer):
        return _ADDRESS, position, value.operand, value.offset
    if isinstance(value, Scalar):
        return _SCALAR_AS_FLOAT if kind == "fp32" else _SCALAR, position, value.index, 0
    return (_BLANKS[value.source], position, value.index, 0) if isinstance(value, Blank) else None


class Library:
    def __init__(self, build: Build, target: Target) -> None:
        self.target, self._build = target, build
        self.binaries: dict[Variant, Binary] = {}
        self._functions: dict[Variant, native.GpuFunction] = {}
        self._by_signature: dict[Signature, list[Variant]] = {}

    def bind(self, candidate: Launches) -> Bound:
        variants = [compiler.variant_of(launch, candidate.task.misaligned) for launch in candidate.launches]
        return Bound(candidate, [*map(self._for_any_size, variants)] if candidate.task.sizes_vary else variants)

    def _for_any_size(self, wanted: Variant) -> Variant:
        """A kernel that has been built and serves, or else one that will also serve the sizes seen before."""
        known = self._by_signature.get(wanted.signature, [])
        serving = [variant for variant in known if variant.multiples <= wanted.multiples]
        shared = [wanted._replace(multiples=variant.multiples & wanted.multiples) for variant in known]
        return max(serving or shared or [wanted], key=lambda variant: len(variant.multiples))

    def has(self, bound: Bound) -> bool:
        return all(variant in self.binaries for variant in bound.variants)

    def build_side_by_side(self, candidates: Iterable[Bound]) -> None:
        """A kernel that fails is left out, and raises when it is loaded."""
        missing = {
            variant: launch
            for candidate, variants in candidates
            for launch, variant in zip(candidate.launches, variants, strict=True)
            if variant not in self.binaries
        }
        if len(missing) < 2:
            return
        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        # No thread can start while the interpreter is shutting down.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads, "singa-compile") as pool:
            futures = {variant: pool.submit(self._build, missing[variant], variant, self.target) for variant in missing}
            for variant, future in futures.items():
                if not future.exception():
                    self._add(variant, future.result())

    def _add(self, variant: Variant, binary: Binary) -> None:
        self.binaries[variant] = binary
        self._by_signature.setdefault(variant.signature, []).append(variant)

    def _function(self, launch: Launch, variant: Variant) -> "native.GpuFunction":
        if function := self._functions.get(variant):
            return function
        if variant not in self.binaries:
            self._add(variant, self._build(launch, variant, self.target))
        return self._functions.setdefault(variant, native.GpuFunction(*self.binaries[variant][:3]))

    def load(self, bound: Bound, request: "native.Request | None" = None) -> "native.Lowered":
        """A candidate that calls the vendor's kernel needs the request that its task came from."""
        candidate, lowered = bound.candidate, native.Lowered()
        scratch = list(candidate.scratch_bytes)
        if request and (result := candidate.vendor_result):
            lowered.call_vendor(request, result.operand, result.dtype)
        for launch, variant in zip(candidate.launches, bound.variants, strict=True):
            function, parameters = self._function(launch, variant), packing.parameters(launch)
            block, gaps = packing.block(parameters), [gap for parameter in parameters if (gap := _gap(parameter))]
            if tritons_own := self.binaries[variant].scratch_bytes:
                operand = len(candidate.task.inputs) + len(candidate.task.outputs) + len(scratch)
                gaps.append((_ADDRESS, len(block) - _TRAILING_BYTES, operand, 0))
                scratch.append(tritons_own * math.prod(launch.grid))
            grid = (*launch.grid, 1, 1)[:3]
            lowered.add_launch(function, grid, launch.warps * _WARP, block, gaps, launch.members_in_row)
        lowered.scratch_bytes = scratch
        return lowered
