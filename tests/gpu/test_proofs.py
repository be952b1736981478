"""The GPU engine without a GPU. The engine is chosen at import, so each proof has a process of its own."""

import math
import os

import pytest
from op_cases import CASES
from support import ROOT, output_of

from torch_singa import _engine, _extension

pytestmark = [
    pytest.mark.skipif(bool(_extension.build_info["no_gpu_engine"]), reason="the build has no GPU engine"),
    pytest.mark.skipif(_engine.name != "cpu", reason="starts the interpreter itself"),
]
# Which kernels run the fused programs.
IN_CUDA, IN_TRITON = {"SINGA_GENERATE_FROM": str(2**62)}, {"SINGA_GENERATE_FROM": "0"}


def is_product(case):
    return case.name.startswith(("mm", "bmm", "linear", "conv", "attention"))


def is_slow(case):
    return is_product(case) and sum(map(math.prod, case.sizes)) > 10_000


def pytest_on(*paths, without=()):
    choice = " and ".join(f"not {word}" for word in without)
    arguments = [*(f"tests/{path}" for path in paths), "-k", choice, "-p", "no:cacheprovider"]
    return f"import sys, pytest; sys.exit(pytest.main({arguments}))"


def script(name, *arguments):
    return f"import runpy, sys; sys.argv[1:] = {arguments}; runpy.run_module({name!r}, run_name='__main__')"


SLOW = ["narrower", "threads", "narrow_products", *(case.name + end for case in CASES if is_slow(case) for end in "-]")]
FUSED = [f"test_ops.py::test_values_and_gradients[{case.name}-reversed]" for case in CASES if not is_product(case)]
# The program, its variables, and a part of its output.
PROOFS = {
    "ops": (pytest_on("test_ops.py", "gpu/test_cuda_kernels.py", without=SLOW), IN_CUDA, " passed"),
    "compiled": (script("compiled_kernels"), {"SINGA_ENGINE": "cpu", "TRITON_INTERPRET": "0"}, "no faults"),
    "programs": (pytest_on("gpu/test_engine.py", "test_fallback.py", "test_views.py", "test_rng.py"), {}, " passed"),
    "generated_ops": (
        pytest_on(*FUSED, "test_ops.py::test_functions_over_the_whole_range_of_floats"),
        IN_TRITON,
        " passed",
    ),
    "random_programs": (script("random_programs", "30"), IN_CUDA, "30 programs agree"),
    "generated_random_programs": (script("random_programs", "12", "30"), IN_TRITON, "12 programs agree"),
}


@pytest.mark.parametrize("name", PROOFS)
def test_proof(name):
    program, variables, expected = PROOFS[name]
    path = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests/gpu"), os.environ.get("PYTHONPATH", "")])
    common = {"SINGA_ENGINE": "interpreter", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    assert expected in output_of(program, **(common | variables))
