"""`python -m torch_singa run`: replaces this process with Python itself, running the script.

So the script's arguments, tracebacks, signals and exit status are Python's own, and what it sets before `import torch`
takes effect. A folder on PYTHONPATH holds an entry point that makes that import bring this package in, both there and
in each Python process that the script starts.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_ENTRY_POINT_FOLDER = str(Path(__file__).resolve().with_name("_run") / "site")
_PID, _DEFAULT_DEVICE = "SINGA_RUN_PID", "SINGA_RUN_DEFAULT_DEVICE"


def is_under_run() -> bool:
    return _PID in os.environ


def is_first_process() -> bool:
    return os.environ.get(_PID) == str(os.getpid())


def sets_default_device() -> bool:
    return os.environ.get(_DEFAULT_DEVICE) == "1"


def autoload() -> None:
    """The entry point. Loading it has imported the package, which is all that there is to do."""


def launch(arguments: Sequence[str], python_options: Sequence[str] = ()) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="python -m torch_singa run",
        usage="%(prog)s [--default-device] (script | -m module) [arguments ...]",
        description="Runs a script that was written for CUDA on singa.",
        allow_abbrev=False,
    )
    parser.add_argument("--default-device", action="store_true", help="for a script that never names a device")
    parser.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    # Everything from the script's name on is the script's, and argparse would drop a `--` from it.
    count = next((place for place, word in enumerate(arguments) if not word.startswith("-")), len(arguments))
    options, program = parser.parse_args(arguments[:count]), arguments[count:]
    if not program:
        parser.error("name a script, or a module after -m")
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        parser.error("TORCH_DEVICE_BACKEND_AUTOLOAD keeps `import torch` from loading singa; unset it")
    if sys.flags.ignore_environment:
        parser.error("singa reaches the script through PYTHONPATH, which Python's -E and -I ignore")
    variables = os.environ | {
        _PID: str(os.getpid()),
        _DEFAULT_DEVICE: str(int(options.default_device)),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _ENTRY_POINT_FOLDER])),
    }
    os.execve(sys.executable, [sys.executable, *python_options, *["-m"] * options.m, *program], variables)


def launch_if_asked() -> None:
    """Python imports the package before its `__main__`. Launching from there saves importing torch twice."""
    start = len(sys.orig_argv) - len(sys.argv) - 1
    if sys.argv[:1] == ["-m"] and sys.orig_argv[start : start + 3] == ["-m", "torch_singa", "run"]:
        launch(sys.argv[2:], sys.orig_argv[1:start])
