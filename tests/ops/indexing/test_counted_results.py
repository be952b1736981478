"""Ops whose sizes depend on data read one count. When that is cheap, the rest of the buffer stays pending."""

import pytest
import torch
from support import assert_like_cpu, assert_same, randn, thread_count

PICKS = {
    "nonzero": lambda x, mask: mask.nonzero(),
    "subscript": lambda x, mask: x[mask],
    "masked_select": lambda x, mask: x.masked_select(mask[:, None]),
    "unique": lambda x, mask: mask.long().cumsum(0).unique(return_counts=True),
    "repeat_interleave": lambda x, mask: x.repeat_interleave(mask.long() * 2, 0),
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_a_count_does_not_flush_the_work_that_it_does_not_need(pick, strict):
    def program(device):
        labels = torch.randint(5, (33,)).to(device)
        hidden = randn(33, 8, device=device) @ randn(8, 8, device=device)
        mask = labels != 2
        mask &= labels > 0
        del labels  # only pending nodes hold it now
        picked = pick(hidden, mask)
        if device == "singa":
            assert torch.singa.stats()["flushes"] == {}
        return picked, mask, hidden

    assert_like_cpu(program)


def test_a_count_sees_the_writes_before_it_and_no_others(strict):
    def program(device):
        x = randn(40, device=device)
        unrelated = x.exp()
        before = x > 0
        x[::2] = 1
        partly_written = (x > 0).nonzero()
        x.neg_()
        return before.nonzero(), partly_written, (x > 0).nonzero(), (x.view(5, 8).sum(0) > 0).nonzero(), unrelated, x

    assert_like_cpu(program)


def test_a_count_of_draws_agrees_with_the_draws(strict):
    unrelated = randn(4, 4) @ randn(4, 4)
    mask = torch.rand(1000, device="singa") < 0.3
    assert_same(mask.nonzero(), mask.cpu().nonzero())
    assert unrelated.isfinite().all()


def test_a_count_that_depends_on_a_bad_index_raises():
    x = randn(5)
    unrelated = x.exp()
    with pytest.raises(IndexError):
        (x[torch.tensor([7]).to("singa")] > 0).nonzero()
    assert_same(unrelated, x.cpu().exp())


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
def test_positions_that_many_threads_find(share, strict):
    host = torch.rand(301, 401) < share
    with thread_count(7):
        assert_same(host.to("singa").nonzero(), host.nonzero())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16], ids=str)
def test_scatters_into_narrow_dtypes(dtype, strict):
    def program(device):
        x, values = (torch.randint(3, sizes).to(device, dtype) for sizes in [(6, 5), (4, 5)])
        rows = torch.tensor([4, 0, 5, 2]).to(device)
        x.t()[:, rows[:2]] = values[:2].t()
        x[x[:, 0] > 9] = values[0]
        largest = x.scatter_reduce(0, values.long(), values, "amax", include_self=False)
        return largest, x.scatter(1, rows[None, :2], 1), x.index_add(0, rows, values), x.index_copy_(0, rows, values)

    assert_like_cpu(program)


BAD_CALLS = {
    "offsets that do not start at zero": lambda x, i: torch.nn.functional.embedding_bag(i, x, i[1:]),
    "offsets past the end": lambda x, i: torch.nn.functional.embedding_bag(i, x, i * 2),
    "a bag's index out of range": lambda x, i: torch.nn.functional.embedding_bag(i + 2, x, i),
    "too few values for a mask": lambda x, i: x.masked_scatter(x > -9, x[0]),
    "negative repeats": lambda x, i: x.repeat_interleave(i - 1, 0),
    "repeats that miss the size": lambda x, i: x.repeat_interleave(i, 0, output_size=5),
    "negative bins": lambda x, i: (i - 1).bincount(),
    "a probability above one": lambda x, i: (x.abs() + 1.5).bernoulli(),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_values_raise_as_on_the_cpu(call):
    for device in ("cpu", "singa"):
        with pytest.raises(RuntimeError):
            call(randn(4, 3, device=device), torch.arange(4, device=device)).cpu()
