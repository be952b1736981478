"""Builds the extension with ninja, against the torch that is installed.

`setup.py` calls this, and so does `make`, as a script, for a build in place. Each torch and Python
has a build folder of its own, so a rebuild compiles only what changed.
"""

import argparse
import itertools
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
# The same folder as ninja sees it. With relative paths, a checkout that is moved or copied keeps its build.
RELATIVE_SOURCES = Path("../../csrc")
LIBRARY = "_C" + sysconfig.get_config_var("EXT_SUFFIX")
CODEC = "libsinga_codec.so"
GPU_KERNELS, EMULATOR = "cuda_kernels.fatbin", "libsinga_emulator.so"
ALL_KERNELS = "all_kernels.cu"
UNIT_TESTS = "unit_tests"
BUILD_INFO = "_build_info.json"
OLDEST_TORCH = (2, 11)

COMMON = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", f"-I{RELATIVE_SOURCES}"]
# Kernels say where they fuse a multiply and an add. Integers wrap, as PyTorch's do.
KERNEL = ["-O3", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"]
# Flags for the graph core, for the code that includes torch, and for the kernels. The library's checks see within a
# vector's capacity. The kernels get ASan alone.
SANITIZERS: dict[str, tuple[list[str], list[str], list[str]]] = {
    "": ([], [], []),
    "address": (
        ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"],
        [],
        ["-g1", "-O1", "-fsanitize=address"],
    ),
    "thread": (["-g1", "-fsanitize=thread"], ["-g1", "-O1", "-fsanitize=thread", "-Wno-tsan"], []),  # torch has fences
}
# Later GPUs compile the last one's PTX. Kernels say where they fuse a multiply and an add.
NVCC = ["-std=c++20", "--expt-relaxed-constexpr", "-fmad=false", f"-I{RELATIVE_SOURCES}", "-fatbin"]
NVCC += ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]
# The narrowest comes first. The linker keeps the first copy of an inline function, so code that
# runs on every processor never calls one that was compiled for a wider set.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"),
        "-mprefer-vector-width=512",
    ]

NEEDS_TORCH = """
torch_singa is compiled against the torch that will run it, and this build cannot see one.
pip hides your packages from a build unless you tell it not to. Run:

    pip install "torch>=2.11" "setuptools>=77" ninja
    pip install --no-build-isolation .

In place of the dot, give the path or the git URL that you gave before.
"""


class Group(NamedTuple):
    """Sources that are compiled alike."""

    name: str
    patterns: list[str]
    flags: list[str]
    header: str = ""  # compiled once for them all, because headers take most of a file's time


def torch_version() -> str:
    """The installed torch's version; exits with advice if it is missing or too old."""
    if util.find_spec("torch") is None:
        sys.exit(NEEDS_TORCH)
    version = metadata.version("torch")
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TORCH:
        sys.exit(f"torch_singa needs torch 2.11 or later, and found {version}. Run: pip install --upgrade torch")
    return version


def _program(name: str, advice: str) -> str:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return shutil.which(name, path=search) or sys.exit(f"torch_singa cannot find {name}. {advice}")


def _find_cuda(torch_cuda: str | None) -> tuple[str, Path] | str:
    """nvcc and the folder of its headers, or the reason why there will be no GPU engine."""
    if torch_cuda is None:
        return "its torch has no CUDA"
    homes = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    folders = [*(f"{home}/bin" for home in homes[:1] if home), os.environ.get("PATH", os.defpath), f"{homes[1]}/bin"]
    if (nvcc := shutil.which("nvcc", path=os.pathsep.join(folders))) is None:
        return "nvcc was not found"
    trial = subprocess.run([nvcc, "-std=c++20", "-M", "-x", "cu", os.devnull], capture_output=True, text=True)
    headers = [Path(word).parent for word in trial.stdout.split() if word.endswith("/cuda_runtime.h")]
    return (nvcc, headers[0]) if headers else f"nvcc does not compile C++20: {trial.stderr.strip()}"


def _gpu_rules(nvcc: str, flags: list[str]) -> list[str]:
    """The kernels in CUDA C++, once for GPUs and once for the emulated driver."""
    checks = ["-Werror=all-warnings", "-Xptxas=--warn-on-spills"] if "-Werror" in flags else []
    lines = [
        "rule nvcc",
        f"  command = {_command([nvcc, *NVCC, *checks])} -MMD -MF $out.d $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "  description = $out",
        f"build {GPU_KERNELS}: nvcc {ALL_KERNELS}",
    ]
    sources = [Path(ALL_KERNELS), *sorted(SOURCES.glob("cuda/emulator/*.cpp"))]
    for source in sources:
        lines.append(f"build emulator/{source.stem}.o: compile {_escape(source)}")
        lines.append(f"  flags = {_command([*flags, '-ffp-contract=off', '-fwrapv', '-fno-strict-aliasing', '-xc++'])}")
    objects = " ".join(f"emulator/{source.stem}.o" for source in sources)
    return [*lines, f"build {EMULATOR}: compile_and_link {objects}", "  flags = -Wl,-Bsymbolic"]


def _write(path: Path, text: str) -> None:
    """Leaves a file that is right untouched, so that nothing is compiled again."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def _escape(path: Path) -> str:
    if path.is_relative_to(SOURCES):
        path = RELATIVE_SOURCES / path.relative_to(SOURCES)
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _command(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _ninja_file(
    folder: Path, torch_dir: Path, cuda: tuple[str, Path] | None, core: list[str], binding: list[str], kernel: list[str]
) -> str:
    compiler, *options = shlex.split(os.environ.get("CXX", "c++"))
    cxx = [_program(compiler, "Install a C++20 compiler, or name one in CXX."), *options]
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    # PyTorch's releases are built with NDEBUG too. Without it, its inline functions check their invariants at each call.
    with_torch = ["-O2", "-DNDEBUG", "-isystem", str(torch_dir / "include"), *binding]
    with_python = [*with_torch, "-O1", "-isystem", sysconfig.get_path("include")]
    with_cuda = ["-O2", "-isystem", str(cuda[1])] if cuda else ["-O2"]
    engines = ["graph/**/*.cpp", "cpu/*.cpp", *(["cuda/*.cpp", "cuda/kernels/**/*.cpp"] if cuda else [])]
    bindings = [f"python/{file.name}" for file in sorted(SOURCES.glob("python/*.cpp")) if cuda or file.stem != "gpu"]
    groups = [
        Group("core", engines, [*with_cuda, "-fopenmp", *core], "graph/runtime/engine.h"),
        Group("aten", ["aten/**/*.cpp"], with_torch, "aten/torch_headers.h"),
        Group("python", bindings, [*with_python, *(["-DSINGA_CUDA"] if cuda else [])]),
        *(
            Group(
                isa, ["cpu/kernels/**/*.cpp"], [*KERNEL, *flags, *kernel, f"-DSINGA_ISA={isa}"], "cpu/kernels/kernels.h"
            )
            for isa, flags in INSTRUCTION_SETS.items()
        ),
    ]
    gpu_rules = _gpu_rules(cuda[0], [*COMMON, *with_cuda, *extra]) if cuda else []
    libraries = [
        f"-L{torch_dir / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
        "-ltorch_python",
        "-fopenmp",
        *core,
        *shlex.split(os.environ.get("LDFLAGS", "")),
    ]
    lines = [
        "rule compile",
        f"  command = {_command(cxx)} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "  description = $out",
        "rule compile_and_link",
        f"  command = {_command(cxx)} $flags -shared $in -o $out",
        "  description = $out",
        "rule link",
        f"  command = {_command(cxx)} -shared $in -o $out {_command(libraries)}",
        "  description = $out",
        f"build {CODEC}: compile_and_link {' '.join(map(_escape, sorted((SOURCES / 'codec').glob('*.cpp'))))}",
        f"  flags = {_command([*COMMON, '-O3', '-ffp-contract=off', *extra])}",
        *gpu_rules,
    ]
    objects: dict[str, list[str]] = {}
    for group in groups:
        flags, needs = COMMON + group.flags + extra, ""
        if group.header:
            header = f"{group.name}.h"
            _write(folder / header, f'#include "{group.header}"\n')
            lines += [f"build {header}.gch: compile {header}", f"  flags = {_command([*flags, '-x', 'c++-header'])}"]
            flags, needs = [*flags, "-include", header], f" | {header}.gch"
        for source in (source for pattern in group.patterns for source in sorted(SOURCES.glob(pattern))):
            made = _escape(Path(group.name) / source.relative_to(SOURCES).with_suffix(".o"))
            objects.setdefault(group.name, []).append(made)
            lines += [f"build {made}: compile {_escape(source)}{needs}", f"  flags = {_command(flags)}"]
    lines.append(f"build {LIBRARY}: link {' '.join(itertools.chain(*objects.values()))}")
    lines.append(f"default {' '.join([LIBRARY, CODEC, *([GPU_KERNELS, EMULATOR] if cuda else [])])}")
    without_torch = [made for name in ("core", *INSTRUCTION_SETS) for made in objects[name] if "/cuda/" not in made]
    return "\n".join([*lines, *_unit_test_rules(cxx, without_torch, [*core, *extra]), ""])


def _unit_test_rules(cxx: list[str], objects: list[str], flags: list[str]) -> list[str]:
    """The core's tests, as a program that links neither torch nor Python."""
    lines = []
    for source in sorted(ROOT.glob("tests/core/*.cpp")):
        objects = [*objects, f"tests/{source.stem}.o"]
        lines.append(f"build {objects[-1]}: compile ../../tests/core/{source.name}")
        lines.append(f"  flags = {_command([*COMMON, '-O0', '-isystem', '../doctest/usr/include', *flags])}")
    return [
        *lines,
        "rule link_program",
        f"  command = {_command(cxx)} $in -o $out {_command(['-fopenmp', *flags])}",
        "  description = $out",
        f"build {UNIT_TESTS}: link_program {' '.join(objects)}",
    ]


def build(destination: Path, codec_destination: Path, sanitizer: str = "", targets: Sequence[str] = ()) -> Path:
    """Compiles what is out of date, and puts the libraries in the two packages' folders. Returns the build's folder."""
    version = torch_version()
    if sys.platform != "linux":
        sys.exit("torch_singa builds on Linux only.")
    import torch

    folder = ROOT / "build" / f"torch-{version}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    found = _find_cuda(torch.version.cuda)
    cuda, no_gpu_engine = (None, found) if isinstance(found, str) else (found, None)
    _write(folder / "build.ninja", _ninja_file(folder, Path(torch.__file__).parent, cuda, *SANITIZERS[sanitizer]))
    kernels = sorted(SOURCES.glob("cuda/kernels/**/*.cu"))
    _write(folder / ALL_KERNELS, "".join(f'#include "{kernel.relative_to(SOURCES)}"\n' for kernel in kernels))
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    ninja = [_program("ninja", "Run: pip install ninja"), "-C", str(folder), "-j", jobs]
    if subprocess.run(ninja, check=False).returncode or (targets and subprocess.run([*ninja, *targets]).returncode):
        sys.exit("torch_singa did not compile; the compiler's messages are above.")

    own = [LIBRARY, GPU_KERNELS, EMULATOR] if cuda else [LIBRARY]
    for library, package in {**dict.fromkeys(own, destination), CODEC: codec_destination}.items():
        package.mkdir(parents=True, exist_ok=True)
        # A new file, not an overwrite: a running program may have the old one mapped.
        (package / library).unlink(missing_ok=True)
        shutil.copy2(folder / library, package)
    facts = {"torch": str(torch.__version__), "no_gpu_engine": no_gpu_engine}
    (destination / BUILD_INFO).write_text(json.dumps(facts) + "\n")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sanitizer", nargs="?", default="", choices=SANITIZERS)
    parser.add_argument("--unit-tests", action="store_true", help="also build and run the core's tests")
    options = parser.parse_args()
    packages = ROOT / "torch_singa", ROOT / "distributed" / "torch_singa_distributed"
    built = build(*packages, options.sanitizer, [UNIT_TESTS] * options.unit_tests)
    if options.unit_tests:
        sys.exit(subprocess.run([built / UNIT_TESTS], check=False).returncode)
