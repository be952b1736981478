"""`make gpu-check`: tests and times the GPU engine, in parts, and writes one report.

This process imports neither torch_singa nor CUDA. A part that fails or overruns is reported, and the next one runs.
With SINGA_ENGINE=interpreter, the sizes are tiny and the peers run on the CPU, which tries the harness itself.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

from torch_singa_benchmarks import gpu_cases, models, report
from torch_singa_benchmarks.workloads import Setup

PART_SECONDS = 470
ENGINE_TESTS = "gpu/test_engine gpu/test_cuda_kernels test_beside_cuda test_errors test_fallback test_rng test_views"
OP_TESTS = "test_ops test_attention test_recurrent test_autocast"
# The files, the choice among their tests, and the variables.
TESTS: dict[str, tuple[str, str, dict[str, str]]] = {
    "engine": (ENGINE_TESTS, "", {}),
    "ops": (OP_TESTS, "not narrower and not threads", {}),
    "generated": (
        "test_ops gpu/test_engine",
        "test_values_and_gradients or casts or whole_range or trains",
        {"SINGA_GENERATE_FROM": "0"},
    ),
    "programs": ("test_programs test_random_programs test_models", "", {}),
}
TIMINGS: dict[str, tuple[list[str], list[str]]] = {
    "kernels": (list(gpu_cases.KERNELS), ["eager"]),
    **{name: ([name], ["eager", "inductor"]) for name in gpu_cases.MODELS},
    "small": (["mlp", "cnn", "lstm"], ["eager", "inductor"]),
}
TARGETS = "Targets: ResNet-50 and GPT-2 1.3x eager in 0.65 of its memory; small models 2x; matmul and attention 0.9x."


def _command(part: str) -> tuple[list[str], dict[str, str]]:
    if part == "check":
        return ["-m", "torch_singa", "check"], {}
    if part in TIMINGS:
        return ["-m", __spec__.name, "--time", part], {}
    files, choice, variables = TESTS[part]
    workers = ["-n", str(min(8, len(os.sched_getaffinity(0))))] if importlib.util.find_spec("xdist") else []
    paths = [f"tests/{name}.py" for name in files.split()]
    return ["-m", "pytest", "--tb=short", "-k", choice, *workers, *paths], variables | {"OMP_NUM_THREADS": "2"}


def _run(part: str, log: Path) -> bool:
    arguments, variables = _command(part)
    with log.open("w") as output:
        settings = os.environ | variables
        child = subprocess.Popen(
            [sys.executable, "-u", *arguments], env=settings, stdout=output, stderr=output, start_new_session=True
        )
        try:
            return child.wait(PART_SECONDS) == 0
        except subprocess.TimeoutExpired:
            print(f"\nStopped after {PART_SECONDS} s.", file=output)
            return False
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


def _time(part: str) -> int:
    """Prints each row as it comes, so that a later failure loses none."""
    names, peers = TIMINGS[part]
    tiny, failures, header = os.environ["SINGA_ENGINE"] == "interpreter", 0, 0
    setup = Setup("singa", False, peer_device="cpu" if tiny else "cuda", tiny=tiny)
    for name in names[:1] if tiny else names:
        try:
            row = models.measure(name, peers[:1] if tiny else peers, 1, 0 if tiny else 2, setup)
        except (RuntimeError, AssertionError) as error:
            failures += 1
            print(error)
        else:
            print("\n".join(report.model_table([row]).splitlines()[header:]))
            header = 2
    return failures


def main() -> int:
    known = ["check", *TESTS, *TIMINGS]
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(known)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"))
    parser.add_argument("--time", choices=TIMINGS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"{unknown.pop()} is no part; the parts are {', '.join(known)}")
    if os.environ.setdefault("SINGA_ENGINE", "cuda") == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"  # the benchmarks import Triton first
    if options.time:
        return _time(options.time)

    options.out.mkdir(parents=True, exist_ok=True)
    info = subprocess.run([sys.executable, "-m", "torch_singa", "info"], capture_output=True, text=True, check=False)
    if info.returncode:
        sys.exit(info.stderr.strip().rpartition("\n")[2])
    passed = True
    for part in options.parts or known:
        log = options.out / f"{part}.log"
        passed &= (sound := _run(part, log))
        ending = "\n".join(log.read_text().splitlines()[-40:])
        section = f"## {part}: {'passed' if sound else 'FAILED'}\n\n"
        print(section := section + (f"{ending}\n" if sound and part in TIMINGS else f"```\n{ending}\n```\n"))
        log.with_suffix(".txt").write_text(section)
        sections = [path.read_text() for each in known if (path := options.out / f"{each}.txt").exists()]
        (options.out / "report.md").write_text(
            "\n".join([f"# GPU check\n\n```\n{info.stdout}```\n\n{TARGETS}\n", *sections])
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
