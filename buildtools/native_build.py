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
from pathlib import Path
from typing import NamedTuple

import toolchain

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
# The same folder as ninja sees it. With relative paths, a checkout that is moved or copied keeps its build.
RELATIVE_SOURCES = Path("../../csrc")
LIBRARY = "_C" + sysconfig.get_config_var("EXT_SUFFIX")
CODEC = "libsinga_codec.so"
GPU_KERNELS, EMULATOR = "cuda_kernels.fatbin", "libsinga_emulator.so"
ALL_KERNELS = "all_kernels.cu"
UNIT_TESTS = "unit_tests"
ARM = "aarch64-linux-gnu"
BUILD_INFO = "_build_info.json"
PACKAGES = ("torch_singa", "torch_singa_distributed")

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

# What ccache needs to work with precompiled headers.
CCACHE_SETTINGS = {"CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_mtime,include_file_ctime"}


class Group(NamedTuple):
    """Sources that are compiled alike."""

    name: str
    patterns: list[str]
    flags: list[str]
    header: str = ""  # compiled once for them all, because headers take most of a file's time
    # The files of each string of patterns are compiled as one, so that they instantiate templates once. Their private
    # names must therefore differ.
    is_joined: bool = False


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


def _units(folder: Path, group: Group) -> list[tuple[Path, Path]]:
    """Each file to compile, and its object."""
    found = [[file for word in words.split() for file in sorted(SOURCES.glob(word))] for words in group.patterns]
    if not group.is_joined:
        return [(file, group.name / file.relative_to(SOURCES).with_suffix(".o")) for file in itertools.chain(*found)]
    units = [Path(f"{group.name}_{number}.cpp") for number in range(len(found))]
    for unit, files in zip(units, found, strict=True):
        _write(folder / unit, "".join(f'#include "{file.relative_to(SOURCES)}"\n' for file in files))
    return [(unit, unit.with_suffix(".o")) for unit in units]


def _ninja_file(folder: Path, torch_dir: Path, cuda: toolchain.Cuda | None, sets: list[str], sanitizer: str) -> str:
    core, binding, kernel = SANITIZERS[sanitizer]
    cxx = toolchain.compiler()
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    # PyTorch's releases have NDEBUG too. Without it, its inline functions check their invariants at each call.
    with_torch = ["-O2", "-DNDEBUG", "-isystem", str(torch_dir / "include"), *binding]
    with_python = [*with_torch, "-O1", "-isystem", sysconfig.get_path("include"), *(["-DSINGA_CUDA"] if cuda else [])]
    with_cuda = ["-O2", "-isystem", str(cuda.headers)] if cuda else []
    recorders = [
        "aten/*.cpp",
        "aten/[cf]*/*.cpp",
        "aten/ops/[a-h]*/*.cpp",
        "aten/ops/[is]*/*.cpp",
        "aten/ops/[!a-is]*/*.cpp aten/ops/*.cpp",
    ]
    graph = [
        "graph/ir/*.cpp graph/math/*.cpp",
        "graph/passes/*.cpp",
        "graph/plan/*.cpp",
        "graph/runtime/*.cpp",
        "cpu/*.cpp",
    ]
    groups = [
        Group("core", graph, ["-O2", "-fopenmp", *core], is_joined=True),
        Group("cuda", ["cuda/*.cpp", "cuda/kernels/**/*.cpp"] if cuda else [], [*with_cuda, *core]),
        Group("aten", recorders, with_torch, "aten/torch_headers.h", is_joined=True),
        Group("python", ["python/*.cpp"], with_python, is_joined=True),
        *(
            Group(
                isa, ["cpu/kernels/**/*.cpp"], [*KERNEL, *flags, *kernel, f"-DSINGA_ISA={isa}"], "cpu/kernels/kernels.h"
            )
            for isa, flags in INSTRUCTION_SETS.items()
            if isa in sets
        ),
    ]
    gpu_rules = _gpu_rules(cuda.nvcc, [*COMMON, *with_cuda, *extra]) if cuda else []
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
            flags, needs = [*flags, "-fpch-preprocess", "-include", header], f" | {header}.gch"
        for source, made in _units(folder, group):
            objects.setdefault(group.name, []).append(_escape(made))
            lines += [f"build {_escape(made)}: compile {_escape(source)}{needs}", f"  flags = {_command(flags)}"]
    # Ninja would start these last, and nvcc would then run alone.
    others = " ".join([CODEC, *([GPU_KERNELS, EMULATOR] if cuda else [])])
    lines.append(f"build {LIBRARY}: link {' '.join(itertools.chain(*objects.values()))} || {others}")
    lines.append(f"default {LIBRARY}")
    without_torch = [made for name in ("core", *sets) for made in objects[name]]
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


def _run_ninja(folder: Path, *targets: str) -> None:
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    ninja = [toolchain.program("ninja", "Run: pip install ninja"), "-C", str(folder), "-j", jobs]
    variables = CCACHE_SETTINGS | {"NINJA_STATUS": "[%f/%t, %es] "} | dict(os.environ)
    if subprocess.run([*ninja, *targets], env=variables).returncode:
        sys.exit("torch_singa did not compile; the compiler's messages are above.")


def run_unit_tests_for_arm() -> int:
    """Cross-compiles the core's tests with the NEON kernels, and runs them under an emulator."""
    advice = "Install Debian's g++-aarch64-linux-gnu and qemu-user."
    os.environ["CXX"] = toolchain.program(f"{ARM}-g++", advice)
    emulator = toolchain.program("qemu-aarch64", advice)
    folder = ROOT / "build" / ARM
    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / "build.ninja", _ninja_file(folder, toolchain.required_torch().folder, None, ["baseline"], ""))
    _run_ninja(folder, UNIT_TESTS)
    return subprocess.run([emulator, "-L", f"/usr/{ARM}", folder / UNIT_TESTS], check=False).returncode


def build(
    destination: Path,
    codec_destination: Path,
    sanitizer: str = "",
    targets: Sequence[str] = (),
    is_portable: bool = True,
) -> Path:
    """Compiles what is out of date, and puts the libraries in the two packages' folders. Returns the build's folder."""
    torch = toolchain.required_torch()
    if sys.platform != "linux":
        sys.exit("torch_singa builds on Linux only.")
    folder = ROOT / "build" / f"torch-{torch.version}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    found = toolchain.cuda_for(torch)
    cuda, no_gpu_engine = (None, found) if isinstance(found, str) else (found, None)
    sets = list(INSTRUCTION_SETS)
    if not is_portable:
        sets = [name for name in sets if toolchain.processor_has(INSTRUCTION_SETS[name])][-1:]
    _write(folder / "build.ninja", _ninja_file(folder, torch.folder, cuda, sets, sanitizer))
    kernels = sorted(SOURCES.glob("cuda/kernels/**/*.cu"))
    _write(folder / ALL_KERNELS, "".join(f'#include "{kernel.relative_to(SOURCES)}"\n' for kernel in kernels))
    _run_ninja(folder)
    if targets:
        _run_ninja(folder, *targets)

    own = [LIBRARY, GPU_KERNELS, EMULATOR] if cuda else [LIBRARY]
    for library, package in {**dict.fromkeys(own, destination), CODEC: codec_destination}.items():
        package.mkdir(parents=True, exist_ok=True)
        # A new file, not an overwrite: a running program may have the old one mapped.
        (package / library).unlink(missing_ok=True)
        shutil.copy2(folder / library, package)
    facts = {"torch": torch.version, "no_gpu_engine": no_gpu_engine}
    (destination / BUILD_INFO).write_text(json.dumps(facts) + "\n")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sanitizer", nargs="?", default="", choices=SANITIZERS)
    parser.add_argument("--unit-tests", action="store_true", help="also build and run the core's tests")
    parser.add_argument("--this-processor", action="store_true", help="compile kernels for its instruction set alone")
    parser.add_argument("--arm", action="store_true", help="only run the core's tests for ARM, under qemu")
    options = parser.parse_args()
    if options.arm:
        sys.exit(run_unit_tests_for_arm())
    packages = ROOT / "torch_singa", ROOT / "distributed" / "torch_singa_distributed"
    built = build(*packages, options.sanitizer, [UNIT_TESTS] * options.unit_tests, not options.this_processor)
    if options.unit_tests:
        sys.exit(subprocess.run([built / UNIT_TESTS], check=False).returncode)
