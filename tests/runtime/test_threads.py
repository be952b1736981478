"""Eight threads on the device at once. `make sanitize-threads` runs these under ThreadSanitizer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same, randn, train
from test_interruptions import assert_done, long_work
from torch import nn

THREADS = 8


def together(job):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(job, range(THREADS)))


def test_each_trains_its_own_model():
    jobs = [
        (nn.Sequential(nn.Linear(8, 9 + n), nn.Tanh(), nn.Linear(9 + n, 1)), [(torch.randn(5, 8),)] * 40)
        for n in range(THREADS)
    ]

    def run(n, device="singa"):
        return train(*jobs[n], lambda model, x: (model(x) - 1).square().mean(), device)

    tensors = long_work()  # so that they take turns at one flush, too
    assert_same(together(run), [run(n, "cpu") for n in range(THREADS)])
    assert_done(*tensors)


def test_they_share_tensors():
    weight, table = randn(16, 16) * 2, torch.zeros(THREADS, 16, device="singa")

    def run(n):
        for step in range(60):
            table[n] += torch.atan2(weight[n], weight[0]).erfinv().isnan() * 0 + 1  # with fallbacks on the way
            assert table[n].tolist() == [step + 1] * 16
            torch.rand(2**14, device="singa") @ torch.ones(2**14, 2, device="singa")
        return weight.t() @ weight + n

    assert_same(together(run), [weight.cpu().t() @ weight.cpu() + n for n in range(THREADS)], atol=1e-4)


def test_large_activations_are_read_before_backward():
    model, x = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Sigmoid(), nn.Linear(512, 1)), torch.randn(4096, 8)

    def loss_of(model, x):
        (loss := model(x).square().mean()).item()
        return loss / 100

    expected = train(model, [(x,)] * 3, loss_of, "cpu")
    assert_same(together(lambda _: train(model, [(x,)] * 3, loss_of, "singa")), [expected] * THREADS)


def test_counters_and_memory_are_asked_for_meanwhile():
    def run(n):
        total = torch.zeros(2**16, device="singa")
        for _ in range(40):
            total = total + torch.ones(2**16).to("singa")
            [torch.singa.empty_cache, torch.singa.stats, torch.singa.memory_stats, torch.singa.synchronize][n % 4]()
        return total.sum().item()

    assert together(run) == [40 * 2**16] * THREADS


def test_an_error_reaches_the_thread_that_made_it_and_no_other():
    x = torch.arange(4.0, device="singa")

    def run(n):
        for _ in range(100):
            result = x[torch.tensor([3 + n % 2], device="singa")] * n
            if n % 2:
                with pytest.raises(IndexError):
                    result.item()
            else:
                assert result.item() == 3 * n

    together(run)


def test_an_update_that_another_thread_lost_is_not_passed_over():
    x = torch.ones(4, device="singa")
    together(lambda n: n == 0 and x.index_add_(0, torch.tensor([9], device="singa"), x[:1] * 2))
    with pytest.raises(IndexError, match="index_add_"):
        x.cpu()
    assert x.tolist() == [1] * 4


def test_requests_that_take_turns_are_each_recorded_whole():
    model = nn.Sequential(*[m for _ in range(12) for m in (nn.Linear(16, 16), nn.Tanh())]).to("singa")
    x = torch.randn(4, 16)

    @torch.no_grad()
    def serve(_):
        return [model(x.to("singa")).cpu() for _ in range(50)]

    expected = serve(0)
    torch.singa.reset_stats()
    assert_same(together(serve), [expected] * THREADS)
    assert torch.singa.stats()["ops_recorded"] == THREADS * 50 * 24


@torch.no_grad()
def test_a_thread_that_records_and_then_waits_holds_no_other_up():
    x = randn(4)

    @torch.no_grad()
    def finish(y):
        return (y + 1).cpu()

    with ThreadPoolExecutor(1) as pool:
        results = [pool.submit(finish, x * n).result(timeout=60) for n in range(200)]
    assert_same(results, [x.cpu() * n + 1 for n in range(200)])
