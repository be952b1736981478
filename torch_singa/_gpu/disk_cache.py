"""Keeps the results of tuning and of the self-check on disk. If the folder is unusable, they are found again."""

import contextlib
import hashlib
import os
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from torch_singa._extension import native


def path_of(key: object) -> Path:
    """The name also depends on the build and on the versions of torch and Triton, which change the results."""
    text = repr((key, os.stat(native.__file__).st_mtime_ns, str(torch.__version__), metadata.version("triton")))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_singa")
    return folder / hashlib.sha256(text.encode()).hexdigest()[:32]


def load(key: object) -> str:
    """Returns an empty string if nothing readable is stored."""
    try:
        return path_of(key).read_text()
    except (OSError, ValueError):
        return ""


def store(key: object, value: str) -> None:
    path = path_of(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(value)
        os.replace(file.name, path)
