"""The GPU engine without a GPU. The engine is chosen at import, so each proof has a process of its own."""

import math
import os

import pytest
from op_cases import CASES
from support import ROOT, assert_tests_pass, module, output_of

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


# The emulator runs one block after another, so only a GPU can fail to repeat its bits.
SLOW = ["narrower", "threads", "narrow_products", "repeat_bit_for_bit"]
SLOW += [case.name + end for case in CASES if is_slow(case) for end in "-]"]
FUSED = [f"ops/test_ops.py::test_values_and_gradients[{case.name}-reversed]" for case in CASES if not is_product(case)]
# The tests' paths, parts of the names of those to leave out, and the environment variables.
TESTS = {
    "ops": (["ops/test_ops.py", "gpu/test_cuda_kernels.py"], SLOW, IN_CUDA),
    "programs": (
        ["gpu/test_engine.py", "fallback/test_fallback.py", "ops/test_views.py", "runtime/test_rng.py"],
        ["test_distributions"],  # test_engine.py shows that both engines draw the same numbers
        {},
    ),
    "open_checks": (["gpu/test_open_checks.py", "runtime/test_errors.py"], [], IN_CUDA),
    "budget": (["scheduler/test_memory_budget.py::test_products_are_recomputed_on_either_engine"], [], IN_CUDA),
    "grouped_products": (["ops/test_quantized_products.py::test_grouped_products"], [], IN_CUDA),
    "tuner_and_generated_guards": (["gpu/test_tuner.py", "gpu/test_open_checks.py"], ["more_checks"], IN_TRITON),
    "generated_ops": ([*FUSED, "ops/test_ops.py::test_functions_over_the_whole_range_of_floats"], [], IN_TRITON),
}
# The program, its variables, and its last line.
SCRIPTS = {
    "compiled": (module("compiled_kernels"), {"SINGA_ENGINE": "cpu", "TRITON_INTERPRET": "0"}, "no faults"),
    "random_programs": (module("random_programs", "30"), IN_CUDA, "30 programs agree"),
    "generated_random_programs": (module("random_programs", "12", "30"), IN_TRITON, "12 programs agree"),
}
INTERPRETER = {
    "SINGA_ENGINE": "interpreter",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/helpers"), os.environ.get("PYTHONPATH", "")]),
}


@pytest.mark.parametrize("name", TESTS)
def test_tests(name):
    paths, without, variables = TESTS[name]
    choice = " and ".join(f"not {word}" for word in without)
    assert_tests_pass([f"tests/{path}" for path in paths], choice, **(INTERPRETER | variables))


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(name):
    program, variables, last_line = SCRIPTS[name]
    assert output_of(program, **(INTERPRETER | variables)).splitlines()[-1] == last_line
