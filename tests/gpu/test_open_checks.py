"""A GPU checks indices without a wait, and the host learns of a failure at the next read. test_proofs.py runs these."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, randn, with_settings
from torch import nn

from torch_singa import _engine

pytestmark = pytest.mark.skipif(_engine.name == "cpu", reason="is for the GPU engine")

GOOD, BAD = [0, 1], [0, 7]


def rows(table, indices):
    return table[torch.tensor(indices, device=table.device)]


@pytest.fixture(params=[False, True], ids=["one batch", "short windows"])
def any_windows(request):
    with with_settings(short_windows=request.param, any_size=request.param):
        yield


def computed(values):
    tensor = torch.tensor(values, device="singa") + 0
    torch.singa.synchronize()
    return tensor


def test_only_the_writes_that_depend_on_a_wrong_index_are_left_out(any_windows):
    table, kept, updated, total = computed([1.0, 2.0]), computed([5.0, 6.0]), computed([5.0, 6.0]), computed(3.0)
    wrong, right = rows(table, BAD), rows(table, GOOD)
    kept += wrong * 2
    updated += right * 2
    torch.sum(wrong, 0, out=total)
    later = kept + 1
    with pytest.raises(IndexError, match=r"aten::index.*index 7"):
        updated.tolist()  # any read raises, because a tensor has missed an update
    assert (kept.tolist(), updated.tolist(), total.item(), right.tolist()) == ([5, 6], [7, 10], 3, [1, 2])
    for lost in (wrong, later):
        with pytest.raises(IndexError):
            lost.tolist()


def test_a_kernel_with_two_outputs_loses_only_one(any_windows):
    table, first, second = computed([1.0, 2.0]), computed([5.0, 6.0]), computed([7.0, 8.0])
    wrong = rows(table, BAD)
    first += 1
    second += first * wrong
    with pytest.raises(IndexError):
        torch.singa.synchronize()
    assert (first.tolist(), second.tolist()) == ([6, 7], [7, 8])


def test_an_epilogue_that_writes_in_place_is_guarded(any_windows):
    table, total = randn(4, 5), computed([[1.0] * 3] * 2)
    total += rows(table, BAD) @ randn(5, 3)
    with pytest.raises(IndexError):
        torch.singa.synchronize()
    assert total.tolist() == [[1] * 3] * 2


def test_a_fallback_does_not_run_on_a_failed_value(any_windows):
    table, kept = computed([[1.0, 2.0], [3.0, 5.0]]), computed([[1.0, 2.0], [3.0, 4.0]])
    torch.linalg.matrix_exp(table).cpu()  # so that the next call is recorded
    kept.copy_(torch.linalg.matrix_exp(rows(table, BAD)))
    with pytest.raises(IndexError, match="aten::index"):
        torch.singa.synchronize()
    assert kept.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("wrong", [3, 63, 64, 69])
def test_more_checks_than_can_be_open(wrong):
    table, totals = computed([1.0, 2.0]), [computed([0.0, 0.0]) for _ in range(70)]
    for number, total in enumerate(totals):
        total += rows(table, BAD if number == wrong else GOOD)
    with pytest.raises(IndexError):
        torch.singa.synchronize()
    assert [total.tolist() for total in totals] == [[0, 0] if number == wrong else [1, 2] for number in range(70)]


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("bad_step", [0, 1])
def test_a_bad_label_costs_one_step_that_the_optimizer_flushes(bad_step, reads):
    def program(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)).to(device)
        optimizer, raised = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
        for step in range(4):
            x, y = randn(2, 4, device=device), torch.tensor(BAD if step == bad_step else GOOD, device=device)
            for _ in range(520):  # enough ops for the step's end to flush them
                x = x * 1
            optimizer.zero_grad()
            try:
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                if reads:
                    loss.item()
            except IndexError:
                raised.append(step)
        return raised, list(model.parameters())

    (raised, weights), (_, expected) = program("singa"), program("cpu")
    assert raised == [bad_step + (not reads)]
    assert_same(weights, expected)


def test_a_read_before_backward_raises_once(any_windows):
    layer = nn.Linear(4, 3).to("singa")
    hidden = layer(rows(randn(4, 4), BAD)).relu()
    loss = (hidden * hidden).sum()
    with pytest.raises(IndexError):
        loss.item()
    assert (torch.ones(2, device="singa") * 2).tolist() == [2, 2]
    with pytest.raises(IndexError):
        hidden.cpu()
