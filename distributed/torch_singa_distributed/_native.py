"""The kernels of csrc/codec, which take the addresses of contiguous CPU tensors."""

import ctypes
import functools
from ctypes import c_bool, c_float, c_int, c_int64, c_void_p
from pathlib import Path

# The result's type, and then the arguments'.
_SIGNATURES = {
    "singa_select": (c_int64, [*[c_void_p] * 3, c_int64, *[c_float] * 3, c_int64, c_void_p, c_void_p]),
    "singa_largest": (c_float, [c_void_p, c_int64]),
    "singa_narrow": (None, [c_void_p, c_int64, c_float, c_bool, c_void_p]),
    "singa_widen": (None, [c_void_p, c_int64, c_float, c_bool, c_bool, c_void_p]),
    "singa_quantize": (None, [c_void_p, c_void_p, c_int64, c_float, c_int, c_void_p]),
    "singa_dequantize": (None, [c_void_p, c_int64, c_float, c_int, c_bool, c_void_p]),
}


@functools.cache
def library() -> ctypes.CDLL:
    path = Path(__file__).with_name("libsinga_codec.so")
    try:
        loaded = ctypes.CDLL(str(path))
        for name, (result, arguments) in _SIGNATURES.items():
            kernel = getattr(loaded, name)
            kernel.restype, kernel.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"This mode needs {path}, which `make build` or pip compiles: {error}") from error
    return loaded
