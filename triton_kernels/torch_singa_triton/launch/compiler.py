"""Compiles a launch's kernel for a GPU, which need not be at hand. Triton keeps the results on disk."""

import functools
import tempfile
import threading
import warnings
from collections.abc import Container
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from torch_singa_triton.launch.launches import Argument, Count, Launch, Pointer
from torch_singa_triton.launch.packing import kind_of

Path = tuple[int, ...]

_cache_lock = threading.Lock()


class Signature(NamedTuple):
    """What is compiled into a kernel, apart from which of its integers are known to be multiples of 16."""

    kernel: Any
    kinds: Any
    constants: tuple[tuple[Path, Any], ...]
    aligned: tuple[Path, ...]  # the pointers that are multiples of 16
    warps: int
    stages: int
    most_registers: int | None


class Variant(NamedTuple):
    """One compiled kernel. It serves any launch of its signature that has at least these multiples."""

    signature: Signature
    multiples: frozenset[Path]


def variant_of(launch: Launch, misaligned: Container[int] = ()) -> Variant:
    """`misaligned` has the operands whose addresses are no multiples of 16."""
    constants: list[tuple[Path, Any]] = []
    aligned, multiples = [], []

    def kinds(path: Path, value: Argument) -> Any:
        if isinstance(value, tuple):
            return tuple(kinds((*path, position), item) for position, item in enumerate(value))
        kind = kind_of(value)
        if kind == "constexpr":
            constants.append((path, value))
        elif isinstance(value, Pointer) and value.operand not in misaligned and value.offset % 16 == 0:
            aligned.append(path)
        elif isinstance(value, int) and not isinstance(value, Count) and value % 16 == 0:
            multiples.append(path)
        return kind

    types, names = kinds((), launch.arguments), launch.kernel.arg_names
    constants += [((place,), launch.constants[names[place]]) for place in range(len(launch.arguments), len(names))]
    limits = launch.warps, launch.stages, launch.most_registers
    return Variant(Signature(launch.kernel, types, tuple(constants), tuple(aligned), *limits), frozenset(multiples))


@functools.cache
def _spare_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _use_spare_cache(error: Exception) -> None:
    with _cache_lock:
        if triton.knobs.cache.dir != _spare_cache().name:
            reason = type(error).__name__
            warnings.warn(f"Triton's cache in {triton.knobs.cache.dir} cannot be used ({reason})", stacklevel=1)
            triton.knobs.cache.dir = _spare_cache().name


def compile_variant(variant: Variant, capability: int) -> Any:
    """Several threads may call this at once. Triton's passes and ptxas run without the GIL."""
    kernel, kinds, constants, aligned, warps, stages, most_registers = variant.signature
    types = dict.fromkeys(kernel.arg_names, "constexpr") | dict(zip(kernel.arg_names, kinds, strict=False))
    hints = {path: [["tt.divisibility", 16]] for path in sorted({*aligned, *variant.multiples})}
    # Kernels say where they fuse a multiply and an add, so that fusing ops does not change how they round.
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False, "enable_reflect_ftz": False}
    options |= {"maxnreg": most_registers} if most_registers else {}
    source = triton.compiler.ASTSource(kernel, types, dict(constants), hints)
    build = functools.partial(triton.compile, source, target=GPUTarget("cuda", capability, 32), options=options)
    try:
        compiled = build()
    except (OSError, ValueError) as error:
        _use_spare_cache(error)
        compiled = build()
    return compiled
