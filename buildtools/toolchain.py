"""Finds what the build needs: the user's torch, the compiler and CUDA."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

OLDEST_TORCH = (2, 11)
_FIND_TORCH = "from importlib.util import find_spec; print(getattr(find_spec('torch'), 'origin', None) or '')"
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

NEEDS_TORCH = """
torch_singa is compiled against the torch that will run it, and this build cannot see one. Run:

    pip install "torch>=2.11" "setuptools>=77" ninja
    pip install --no-build-isolation .

In place of the dot, give the path or the git URL that you gave before.
"""


class Torch(NamedTuple):
    folder: Path
    version: str
    cuda: str | None

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]


class Cuda(NamedTuple):
    nvcc: str
    headers: Path


def find_torch() -> Torch | None:
    """pip hides the user's packages from a build by way of PYTHONPATH, so the second try ignores that."""
    for options in (["-P"], ["-P", "-E"]):
        search = subprocess.run([sys.executable, *options, "-c", _FIND_TORCH], capture_output=True, text=True)
        if origin := search.stdout.strip():
            facts = runpy.run_path(str(Path(origin).with_name("version.py")))
            return Torch(Path(origin).parent, facts["__version__"], facts["cuda"])
    return None


def required_torch() -> Torch:
    """Exits with advice if it is missing or too old."""
    torch = find_torch() or sys.exit(NEEDS_TORCH)
    if tuple(int(part) for part in torch.version.split(".")[:2]) < OLDEST_TORCH:
        sys.exit(f"torch_singa needs torch 2.11 or later, and found {torch.version}. Run: pip install --upgrade torch")
    return torch


def program(name: str, advice: str) -> str:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return shutil.which(name, path=search) or sys.exit(f"torch_singa cannot find {name}. {advice}")


def compiler() -> list[str]:
    name, *options = shlex.split(os.environ.get("CXX") or "c++")
    command = [program(name, "Install a C++20 compiler, or name one in CXX."), *options]
    macros = _macros(command)
    if "__clang__" not in macros:
        # GCC spends a tenth of its time collecting garbage, and zeroes small structs with a slow string instruction.
        command += [
            "--param=ggc-min-heapsize=1000000",
            *["-mstringop-strategy=libcall"] * ("__x86_64__" in macros),
        ]
    ccache = shutil.which("ccache")
    return [ccache, *command] if ccache and "ccache" not in command[0] else command


def _macros(command: list[str]) -> list[str]:
    return subprocess.run([*command, "-dM", "-E", "-xc++", os.devnull], capture_output=True, text=True).stdout.split()


def processor_has(flags: list[str]) -> bool:
    """Whether code that is compiled with these flags runs here."""
    cxx = compiler()
    names = {word for word in _macros([*cxx, *flags]) if word.startswith(("__AVX", "__FMA", "__F16C"))}
    return not names or names <= set(_macros([*cxx, "-march=native"]))


def _find_cuda(torch: Torch) -> Cuda | str:
    if torch.cuda is None:
        return "its torch has no CUDA"
    homes = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    folders = [*(f"{home}/bin" for home in homes[:1] if home), os.environ.get("PATH", os.defpath), f"{homes[1]}/bin"]
    if (nvcc := shutil.which("nvcc", path=os.pathsep.join(folders))) is None:
        return "nvcc was not found"
    trial = subprocess.run([nvcc, "-std=c++20", "-M", "-x", "cu", os.devnull], capture_output=True, text=True)
    headers = [Path(word).parent for word in trial.stdout.split() if word.endswith("/cuda_runtime.h")]
    return Cuda(nvcc, headers[0]) if headers else f"nvcc does not compile C++20: {trial.stderr.strip()}"


def cuda_for(torch: Torch) -> Cuda | str:
    """The toolkit, or the reason why there will be no GPU engine."""
    wish = os.environ.get("SINGA_BUILD_CUDA", "").strip().lower() or "auto"
    if wish not in ("auto", *_TRUE, *_FALSE):
        sys.exit(f"SINGA_BUILD_CUDA is {wish!r}; it must be 1, 0 or auto.")
    found = "it was built with SINGA_BUILD_CUDA=0" if wish in _FALSE else _find_cuda(torch)
    if wish in _TRUE and isinstance(found, str):
        sys.exit(f"SINGA_BUILD_CUDA is {wish}, but the GPU engine cannot be built, because {found}.")
    return found
