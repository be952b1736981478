"""Runs a launch on host memory, from its packed parameters. TRITON_INTERPRET must be set before Triton is imported."""

import struct
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from torch_singa_triton.launch import packing
from torch_singa_triton.launch.launches import Argument, Launch

_cast, _dot, _splat = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.create_splat
_patch_language, _patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
# Only a debug run reports an overflow, but any run would spend half its time looking for one.
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)


def _widened(value: Any) -> Any:
    if value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast_as_a_gpu(builder: Any, value: Any, kind: Any) -> Any:
    if kind.scalar != tl.bfloat16:
        return _cast(builder, _widened(value), kind)
    rounded = torch.from_numpy(_widened(value).data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _truncated(factor: Any) -> Any:
    """What a tensor core reads of a float32 factor."""
    return TensorHandle((factor.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)


def _dot_as_a_gpu(builder: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
    if precision.name == "TF32" and a.dtype.scalar == tl.float32:
        a, b = _truncated(a), _truncated(b)
    return _dot(builder, _widened(a), _widened(b), total, precision, *rest)


def _fma_as_a_gpu(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return TensorHandle((a.data.astype(np.longdouble) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def _splat_keeping_bools(builder: Any, kind: Any, value: Any) -> Any:
    """A comparison's result is labelled with its operands' type, which Triton 3.9 refuses as a mask."""
    return _splat(builder, kind, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value)


def _patch_tensor_for_loops(tensor: Any, scope: Any) -> None:
    """Triton 3.6 reads the bounds of a loop in a way that NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patching_once() -> Any:
    """Triton patches its language again at each call within a kernel, which is slow."""
    scopes = {}

    def patch(function: Any) -> Any:
        modules = frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)
        if modules not in scopes:
            scopes[modules] = _patch_language(function)
        return scopes[modules]

    return patch


def _deferring_to_tensors(name: str) -> Any:
    """An operator of constexpr, which would wrap a tensor where the compiler takes the tensor's own operator."""
    operator = getattr(tl.constexpr, name)
    return lambda self, other: NotImplemented if isinstance(other, tl.tensor) else operator(self, other)


_OPERATORS = {
    f"__{name}__": _deferring_to_tensors(f"__{name}__")
    for name in ("add", "sub", "mul", "floordiv", "mod", "and", "lt", "le", "gt", "ge")
}


def is_on() -> bool:
    return isinstance(tl.sum, interpreter.InterpretedFunction)


def run(launch: Launch, grid: tuple[int, ...], block: bytes) -> None:
    values = {}
    for parameter in packing.parameters(launch):
        kind = tl.str_to_ty(parameter.kind, None)
        number = np.array(struct.unpack_from(parameter.format, block, parameter.offset), dtype=parameter.format)
        values[parameter.path] = tl.tensor(TensorHandle(number, kind), kind)

    def argument(path: tuple[int, ...], value: Argument) -> Any:
        if isinstance(value, tuple):
            return tuple(argument((*path, position), item) for position, item in enumerate(value))
        return value if value is None else values.get(path, tl.constexpr(value))

    # Triton's own interpreter truncates to bfloat16, multiplies its bits as integers, rounds twice in an fma, and
    # knows no TF32.
    corrected_builder = mock.patch.multiple(
        InterpreterBuilder,
        cast_impl=_cast_as_a_gpu,
        create_dot=_dot_as_a_gpu,
        create_fma=_fma_as_a_gpu,
        create_splat=_splat_keeping_bools,
    )
    with (
        corrected_builder,
        mock.patch.multiple(tl.constexpr, **_OPERATORS),
        mock.patch.multiple(interpreter, _patch_lang=_patching_once(), _patch_lang_tensor=_patch_tensor_for_loops),
        mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
        np.errstate(all="ignore"),
    ):
        launch.kernel[grid](*argument((), launch.arguments), **launch.constants)
