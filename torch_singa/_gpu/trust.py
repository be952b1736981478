"""The self-check that `auto` wants to have passed before it uses a GPU."""

import os
import subprocess
import sys

from torch_singa._gpu import notes

_MOST_SECONDS = 600  # nearly all of it is Triton's compiling


def doubt(gpus: object) -> str:
    """Empty if the check passes, now or earlier. It has a process of its own, because a faulty kernel ends that."""
    if notes.recall(("check", gpus)) == "passed":
        return ""
    print("torch_singa: checking the GPU engine against the CPU, once for this build", file=sys.stderr)
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("SINGA_", "TRITON_INTERP"))}
    settings |= {"SINGA_ENGINE": "cuda", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "torch_singa", "check"]
    try:
        done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=_MOST_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"the GPU engine's self-check did not finish ({error})"
    if done.returncode != 0:
        last = (done.stdout.strip() or done.stderr.strip()).rpartition("\n")[2]
        return f"the GPU engine failed its self-check, with status {done.returncode} ({last})"
    notes.keep(("check", gpus), "passed")
    return ""
