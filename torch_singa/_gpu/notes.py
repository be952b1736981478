"""Short answers that are kept on disk. A folder that is damaged or cannot be written costs only finding them again."""

import contextlib
import hashlib
import os
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from torch_singa._extension import native


def _path(question: object) -> Path:
    """Another build, torch or Triton has other answers."""
    key = repr((question, os.stat(native.__file__).st_mtime_ns, str(torch.__version__), metadata.version("triton")))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_singa")
    return folder / hashlib.sha256(key.encode()).hexdigest()[:32]


def recall(question: object) -> str:
    try:
        return _path(question).read_text()
    except (OSError, ValueError):
        return ""


def keep(question: object, answer: str) -> None:
    path = _path(question)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(answer)
        os.replace(file.name, path)
