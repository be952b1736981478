"""Windows, which run on another thread while Python records. `make sanitize-threads` runs these too."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import random_programs
import torch
from support import assert_same, output_of, randn, thread_count, train, with_settings
from torch import nn

from torch_singa import _engine
from torch_singa._extension import native

pytestmark = pytest.mark.skipif(_engine.name != "cpu", reason="is about the CPU engine's threads")

SIDE, LAYERS = 128, 120
WEIGHT = torch.linalg.qr(torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0)))[0].contiguous()


@pytest.fixture(autouse=True)
def two_threads():
    torch.singa.synchronize()
    torch.singa.reset_stats()
    with thread_count(2):
        yield


def layers(x, count=LAYERS, between=torch.tanh):
    weight = WEIGHT.to(x.device)
    for _ in range(count):
        x = between(x @ weight) * 1.1
    return x


def start(device="singa"):
    return WEIGHT.to(device)


def eventually(is_true):
    deadline = time.monotonic() + 30
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@torch.no_grad()
def test_kernels_run_before_anything_is_read():
    before = torch.singa.memory_allocated()
    kept = layers(start(), 1).repeat(64, 1)
    result = layers(start())
    eventually(lambda: torch.singa.memory_allocated() >= before + kept.nbytes)
    assert torch.singa.stats()["flushes"] == {}
    assert_same(result, layers(start("cpu")))


def test_the_windows_of_a_flush_count_as_one():
    for _ in range(3):
        layers(start()).sum().item()
    stats = torch.singa.stats()
    assert native.windows_cut() > 3 * 5
    assert stats["flushes"] == {"item": 3}
    assert stats["plan_hits"] >= 2
    assert stats["plan_hits"] + stats["plan_misses"] == 3


def test_fusion_is_kept():
    def kernels():
        torch.singa.reset_stats()
        layers(start()).cpu()
        return torch.singa.stats()["kernels_launched"]

    with torch.singa.config(disable="overlap"):
        assert (kernels(), native.windows_cut()) == (LAYERS, 0)
    assert kernels() == LAYERS
    assert native.windows_cut() > 0


def test_work_too_large_to_gain_is_not_cut():
    for rows, side, has_gradients in (2**14, 128, False), (1024, 128, True):
        x, weight = randn(rows, side), randn(side, side).requires_grad_(has_gradients)
        with torch.set_grad_enabled(has_gradients):
            for _ in range(40):
                x = (x @ weight).tanh()
        del x
        torch.singa.synchronize()
    assert native.windows_cut() == 0


def test_the_bits_do_not_depend_on_which_thread_is_ahead():
    def run(pause):
        def between(x):
            time.sleep(pause)
            return x - x.mean(0) + x.erfinv().nan_to_num(0, 0, 0).mean() * 1e-3

        return layers(start(), 40, between).cpu()

    first = run(0)
    assert native.windows_cut() > 0
    for pause in 0, 1e-5, 1e-3:
        assert torch.equal(run(pause), first)


def test_a_window_flushes_subnormal_numbers_if_its_thread_does():
    def run():
        tiny = torch.full((SIDE, SIDE), 1e-20).to("singa")
        product = tiny @ tiny.T * 1e-2
        layers(start())
        time.sleep(0.05)
        return product.cpu()

    run()  # so that the pool's threads have begun in the usual mode
    torch.set_flush_denormal(True)
    try:
        flushed = run()
    finally:
        torch.set_flush_denormal(False)
    assert flushed.count_nonzero() == 0
    assert run().all()


@torch.no_grad()
def test_a_fallback_in_a_window_does_not_hold_up_the_rest():
    before = torch.singa.memory_allocated()
    kept = (layers(start(), 1) / 2).erfinv().repeat(64, 1)
    result = layers(start())
    # The fallback is run by the thread that records, at its next op.
    eventually(lambda: (result + 1).numel() and torch.singa.memory_allocated() >= before + kept.nbytes)
    assert_same(kept, (layers(start("cpu"), 1) / 2).erfinv().repeat(64, 1))


def test_an_error_in_a_window_waits_for_the_read_and_reaches_later_windows():
    table = torch.ones(4, device="singa")
    torch.singa.synchronize()
    table.index_add_(0, torch.tensor([9]).to("singa"), table[:1] * 2)
    sound = layers(start())
    time.sleep(0.05)
    made_of_it = table * 2
    with pytest.raises(IndexError, match="index_add_"):
        sound.cpu()
    assert_same((sound, table), (layers(start("cpu")), torch.ones(4)))
    with pytest.raises(IndexError, match="index_add_"):
        made_of_it.cpu()


def test_a_bad_index_in_an_early_window_cancels_the_whole_step():
    model = nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(SIDE, SIDE), nn.Tanh()))).to("singa")
    optimizer = torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.5)
    before = [parameter.detach().cpu() for parameter in model.parameters()]
    start()[torch.tensor([SIDE]).to("singa")]
    loss = model(start()).sum()
    loss.backward()
    with pytest.raises(IndexError):
        optimizer.step()
        torch.singa.synchronize()
    assert native.windows_cut() > 0
    assert_same([*model.parameters()], before, rtol=0, atol=0)


def test_training_in_windows():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True), 4)
    batches = [(torch.randn(4, 24 + n, 64),) for n in range(4)]
    results = [train(model, batches, lambda model, x: model(x).sin().mean(), device) for device in ("singa", "cpu")]
    assert native.windows_cut() > 4 * 4
    assert_same(*results)


def test_random_programs():
    for seed in range(60):
        with with_settings(short_windows=True):
            random_programs.check(3 * seed, [])
            random_programs.check_sizes(2 * seed + 1)
    assert native.windows_cut() > 1000


def test_threads_record_while_windows_run():
    def run(n):
        return [layers(start() / (n + step + 1), 40).cpu() for step in range(4)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(4)))
    assert_same(results, [[layers(start("cpu") / (n + step + 1), 40) for step in range(4)] for n in range(4)])


def test_ctrl_c_while_waiting_for_windows():
    turned, matrix = torch.arange(512.0).repeat(512, 1).to("singa"), torch.eye(512).flip(0).to("singa")
    with torch.no_grad():
        for _ in range(2000):
            turned = turned @ matrix
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            turned.cpu()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert native.windows_cut() > 0
    assert torch.singa.stats()["kernels_launched"] == 0
    assert_same(turned, torch.arange(512.0).repeat(512, 1))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_finishes_the_windows():
    expected = layers(start()).cpu().numpy()
    result = layers(start())
    if (child := os.fork()) == 0:
        os._exit(0 if abs(result.cpu().numpy() - expected).max() < 1e-4 else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (result.cpu().numpy() == expected).all()


def test_the_profiler_and_explain_see_every_kernel(capsys):
    with torch.profiler.profile() as profile:
        layers(start()).cpu()
    assert sum(event.name.startswith("singa::matmul") for event in profile.events()) == LAYERS
    (flush,) = torch.singa.explain(lambda: layers(start()).cpu(), html=None).flushes
    assert len(flush["kernels"]) == LAYERS


def test_the_pool_sleeps_while_the_program_does():
    def states():
        stats = (path.read_text().split() for path in Path("/proc/self/task").glob("*/stat"))
        return {words[2] for words in stats if words[1] == "(singa)"}

    result = layers(start())
    eventually(lambda: states() == {"S"})
    result.cpu()
    eventually(lambda: states() == {"S"})


def test_the_process_may_end_while_windows_run():
    program = """
        import torch, torch_singa
        torch.set_num_threads(2)
        torch.set_grad_enabled(False)
        x = torch.eye(512).to("singa")
        for _ in range(5000):
            x = x @ x
        print(torch_singa._extension.native.windows_cut() > 0)
    """
    assert output_of(program) == "True"
