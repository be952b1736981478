"""Runs `python -m torch_singa check`, which must have passed before SINGA_ENGINE=auto uses a GPU."""

import os
import signal
import subprocess
import sys

from torch_singa._gpu import disk_cache

_MOST_SECONDS = 600  # nearly all of it is Triton's compiling
_PRECISIONS = ("float32", "tf32", "bfloat16")  # each has kernels of its own
# These say nothing about the build, so the check is tried again.
_PASSING_TROUBLES = ("out of memory", "busy or unavailable", "KeyboardInterrupt")


def failure(gpus: object) -> str:
    """Why the check failed, or an empty string if it passed. Either answer is remembered.

    It runs in another process, because a faulty kernel leaves its process's CUDA context unusable.
    """
    key = "check", gpus
    if known := disk_cache.load(key):
        return "" if known == "passed" else f"{known}; delete {disk_cache.path_of(key)} to check again"
    print("torch_singa: checking the GPU engine against the CPU, once for this build", file=sys.stderr)
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("SINGA_", "TRITON_INTERP"))}
    settings |= {"SINGA_ENGINE": "cuda", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "torch_singa", "check", "--precision", *_PRECISIONS]
    try:
        done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=_MOST_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"the GPU engine's self-check did not finish ({error})"
    if done.returncode != 0:
        last = (done.stdout if "FAILED" in done.stdout else done.stderr).strip().rpartition("\n")[2]
        reason = f"the GPU engine failed its self-check, with status {done.returncode} ({last})"
        was_stopped = -done.returncode in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
        if not was_stopped and not any(words in done.stderr for words in _PASSING_TROUBLES):
            disk_cache.store(key, reason)
        return reason
    disk_cache.store(key, "passed")
    return ""
