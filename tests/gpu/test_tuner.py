"""The tuner, with its reference on the CPU. test_proofs.py runs these in the interpreter."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, randn

from torch_singa import _engine
from torch_singa._gpu import interpreted, trial
from torch_singa._gpu.kernels import Tuner
from torch_singa._gpu.library import Library
from torch_singa_triton.ir.task import H100
from torch_singa_triton.matmul import matmul, tiling

pytestmark = pytest.mark.skipif(_engine.name != "interpreter", reason="needs the emulated driver")


@pytest.fixture
def start_tuner(monkeypatch, tmp_path, as_if_large):
    """Each call stands for a new process. A kernel for which `is_faulty` is true does nothing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tiling, "_MOST_CANDIDATES", 2)
    monkeypatch.setattr("torch_singa_triton.attention.attention._TIMED_SCORES", 0)

    def start(is_faulty=lambda launch: False, seconds=lambda lowered: 1):
        def build(launch, *_):
            binary = interpreted.build(launch)
            return binary._replace(image=b"\x7fELF" + binary.image) if is_faulty(launch) else binary

        timed = []
        monkeypatch.setattr(trial.Trial, "seconds", lambda _, lowered: timed.append(lowered) or seconds(lowered))
        tuner = Tuner(Library(build, H100._replace(multiprocessors=2)), torch.device("cpu"))
        monkeypatch.setattr(_engine, "tuner", lambda: tuner)
        torch.singa.empty_cache()
        return timed

    takes_host_addresses = ctypes.c_bool.in_dll(ctypes.CDLL(str(_engine._EMULATOR)), "singa_takes_host_addresses")
    takes_host_addresses.value = True
    yield start
    takes_host_addresses.value = False
    torch.singa.empty_cache()


def product():
    a, b = (torch.randint(-3, 4, sizes).bfloat16() for sizes in [(40, 24), (24, 48)])
    assert_same((a.to("singa") @ b.to("singa")).relu(), (a @ b).relu(), rtol=0, atol=0)


def test_a_miscompiled_candidate_is_not_used(start_tuner, strict):
    tiles = []

    def has_first_tile(launch):
        tiles.extend([launch.constants["tile"]] if launch.kernel is matmul._multiply else [])
        return launch.kernel is matmul._multiply and launch.constants["tile"] == tiles[0]

    start_tuner(has_first_tile)
    with pytest.warns(UserWarning, match="matmul kernel gives wrong results"):
        product()


@pytest.mark.filterwarnings("ignore:.*gives wrong results")
def test_a_task_with_no_right_candidate_raises(start_tuner, strict):
    start_tuner(lambda launch: launch.kernel is matmul._multiply)
    with pytest.raises(RuntimeError, match=r"aten::mm.*no candidate works"):
        product()


def test_without_room_for_a_trial_the_default_runs_with_a_warning(start_tuner, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    start_tuner()
    monkeypatch.setattr(trial, "Trial", refuse)
    with pytest.warns(UserWarning, match="runs unchecked"):
        product()


def test_a_task_is_timed_once(start_tuner, strict):
    for is_first in (True, False):
        timed = start_tuner()
        product()
        assert bool(timed) == is_first


def test_deterministic_algorithms_take_no_tuned_kernel(start_tuner):
    start_tuner(seconds=lambda lowered: lowered.has_vendor_call == 0)
    for is_deterministic, calls in [(False, 1), (True, 1), (False, 2)]:
        torch.use_deterministic_algorithms(is_deterministic)
        try:
            product()
        finally:
            torch.use_deterministic_algorithms(False)
        assert torch.singa.stats()["fallbacks"] == {"vendor::matmul": calls}
    with torch.singa.config(strict=True):
        product()
    assert torch.singa.stats()["fallbacks"] == {"vendor::matmul": 2}


def normalized_convolution(x, weight):
    return F.batch_norm(F.conv2d(x, weight, stride=2, padding=1), None, None, training=True)


CASES = {
    "matmul": (lambda *operands: F.gelu(F.linear(*operands)), [(33, 24), (40, 24), (40,)]),
    "conv": (normalized_convolution, [(2, 8, 6, 6), (16, 8, 3, 3)]),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [(1, 1, 70, 16)] * 3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prefers_vendor", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_every_candidate_matches_the_reference_and_the_winner_runs(start_tuner, name, prefers_vendor):
    function, shapes = CASES[name]

    def program(device, dtype):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).bfloat16().to(device, dtype).requires_grad_() for shape in shapes]
        result = function(*inputs)
        grads = torch.autograd.grad(result, inputs, torch.randn(result.shape).bfloat16().to(device, dtype))
        return [each.double() for each in (result, *grads)]

    start_tuner(seconds=lambda lowered: lowered.has_vendor_call != prefers_vendor)
    for actual, expected in zip(program("singa", torch.bfloat16), program("cpu", torch.float64), strict=True):
        assert_same(actual, expected, rtol=0, atol=2**-6 * expected.abs().max().item())
    assert (f"vendor::{name}" in torch.singa.stats()["fallbacks"]) == prefers_vendor


def test_a_guarded_task_keeps_to_our_kernels(start_tuner):
    start_tuner(seconds=lambda lowered: lowered.has_vendor_call == 0)
    table, weight, total = randn(40, 24).bfloat16(), randn(24, 48).bfloat16(), torch.ones(40, 48).bfloat16().to("singa")
    torch.singa.synchronize()
    total += table[torch.arange(1, 41).to("singa")] @ weight
    with pytest.raises(IndexError):
        torch.singa.synchronize()
    assert total.eq(1).all()
