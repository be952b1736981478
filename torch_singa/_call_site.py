"""Whose code is calling: the framework's, a library's or the program's own."""

import os
import sys
import sysconfig
from types import CodeType, FrameType

import torch

_OURS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_LIBRARIES = ("<frozen ", *{sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_FRAMEWORK = ("torch", "triton", "torch_singa", "torch_singa_distributed", "torch_singa_triton")
# The reasons for which a line of the program flushes. The others are the scheduler's own choice, or a collective's.
FORCED_FLUSHES = ("item", "to_host", "fallback", "shared_memory", "synchronize", "timing_event")


def is_framework(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _FRAMEWORK


def is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def users_line(below: CodeType | None = None) -> str:
    """The innermost line outside torch, and if that is a library's, the line of the program that led there.

    Only the calls that the code `below` has made are searched.
    """
    innermost = ""
    frame = sys._getframe()
    while frame.f_back and (frame := frame.f_back).f_code is not below:
        if frame.f_code.co_filename.startswith(_OURS):
            continue
        if not is_library(frame):
            return f"{_place(frame)}, through {innermost}" if innermost else _place(frame)
        innermost = innermost or _place(frame)
    return innermost
