"""How the fallback knows a call's results before it runs, and when it runs the call at once instead."""

import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, assert_same, randn

LARGE_CALLS = {
    "rfft2": lambda x: torch.fft.rfft2(x),
    "fft_of_columns": lambda x: torch.fft.fft(x, dim=0),
    "pool_3d": lambda x: F.adaptive_max_pool3d(
        x.view(2, 3, 10, 50, -1).contiguous(memory_format=torch.channels_last_3d), 2
    )[0],
    "lgamma": lambda x: x.t().lgamma(),
}


@pytest.mark.parametrize("call", LARGE_CALLS.values(), ids=LARGE_CALLS)
def test_a_large_call_runs_at_once_and_is_lazy_the_next_time(call):
    torch.singa.empty_cache()
    call(randn(300, 20))  # which must not vouch for other sizes
    torch.singa.synchronize()
    host = torch.randn(300, 300)
    expected = call(host)
    for runs_at_once in (True, False):
        x = host.to("singa") * 1
        torch.singa.reset_stats()
        result = call(x)
        assert bool(torch.singa.stats()["flushes"]) == runs_at_once
        assert result.stride() == expected.stride()
        assert_same(result, expected, atol=1e-3)


def test_embedding_bag_on_a_table_too_large_to_try():
    host = torch.arange(300_000.0)[:, None].repeat(1, 64)
    table, rows = host.to("singa"), torch.arange(0, 300_000, 6000).view(10, 5)
    options = {"mode": "sum", "scale_grad_by_freq": True}  # which our recorder does not take
    for _ in range(2):
        assert_same(F.embedding_bag(rows.to("singa"), table, **options), F.embedding_bag(rows, host, **options))


def test_a_large_wrong_call_raises_at_once_after_a_right_one():
    x = randn(2, 4, 24, 24, 24)

    def pool(batch):
        return F.fractional_max_pool3d(x, 2, output_size=3, _random_samples=x.new_full((batch, 4, 3), 0.5))

    pool(2)
    with pytest.raises(RuntimeError):
        pool(1)


def test_a_setting_for_meta_tensors_changes_no_shape():
    from torch.fx.experimental import _config

    def program(device):
        x = torch.tensor([1.0, 0, 2, 3]).to(device)
        return (
            (x * 1j).nonzero(),
            torch.nonzero(x * 1j, out=x.new_empty(0, dtype=torch.long)),
            (x * 1j)[x > 0],
            (x * 1j).masked_select(x > 1),
        )

    torch.singa.empty_cache()
    with _config.patch(meta_nonzero_assume_all_nonzero=True):
        assert_like_cpu(program)


def test_a_flush_never_sets_the_default_dtype():
    x, seen, done = torch.full((2**21,), 2.5, device="singa"), set(), threading.Event()
    torch.set_default_dtype(torch.float64)
    try:
        results = [x.lgamma() for _ in range(6)] + [torch.arange(1, 4, device="singa").lgamma() for _ in range(2)]
    finally:
        torch.set_default_dtype(torch.float32)

    def look():
        while not seen or not done.wait(0.001):
            seen.add(torch.get_default_dtype())

    (thread := threading.Thread(target=look)).start()
    torch.singa.synchronize()
    done.set()
    thread.join()
    assert seen == {torch.float32}
    assert_same(results[-1], torch.arange(1.0, 4, dtype=torch.float64).lgamma(), rtol=1e-14, atol=0)


def test_a_large_call_in_a_dtype_that_the_cpu_lacks_is_widened():
    x = torch.ones(1, 1, 260, 260, 260, dtype=torch.bfloat16, device="singa")
    for _ in range(2):
        assert F.avg_pool3d(x, 2).float().mean().item() == 1
