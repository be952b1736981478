import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, randn
from torch.utils.checkpoint import checkpoint


def test_draws_are_philox():
    """The first block under a zero key, from the known-answer tests of Random123."""
    torch.manual_seed(0)
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert torch.rand(4, device="singa").tolist() == [(word >> 8) / 2**24 for word in words]


def test_the_saved_state_keeps_its_format():
    state = b"SINGAP1\0" + (7).to_bytes(8, "little") + (3).to_bytes(8, "little")
    torch.manual_seed(7)
    torch.rand(12, device="singa")
    assert bytes(torch.singa.get_rng_state().tolist()) == state
    expected = torch.rand(5, device="singa")
    torch.singa.set_rng_state(torch.tensor(list(state), dtype=torch.uint8))
    assert torch.equal(torch.rand(5, device="singa"), expected)


def test_a_foreign_state_is_refused():
    with pytest.raises(RuntimeError, match="another device"):
        torch.singa.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda x: x.uniform_(1, 3), 2, 1 / 3),
        (lambda x: x.normal_(1, 2), 1, 4),
        (lambda x: x.double().normal_(), 0, 1),
        (lambda x: torch.normal(x.fill_(1), x * 3), 1, 9),
        (lambda x: torch.multinomial(x.new_tensor([1, 0, 3]).expand(len(x), 3), 1), 1.5, 0.75),
        (lambda x: x.bernoulli_(0.3), 0.3, 0.21),
        (lambda x: x.exponential_(2), 0.5, 0.25),
        (lambda x: x.random_(10), 4.5, 8.25),
        (lambda x: F.dropout(x.fill_(1), 0.2), 1, 0.25),
    ],
)
def test_distributions(draw, mean, variance):
    count = 200_000
    sample = draw(torch.empty(count, device="singa")).cpu().double()
    assert sample.mean().item() == pytest.approx(mean, abs=5 * math.sqrt(variance / count))
    assert sample.var().item() == pytest.approx(variance, rel=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_multinomial_draws_only_what_has_weight(dtype, strict):
    chosen = torch.randint(300, (500, 1))
    weights = torch.zeros(500, 300, dtype=dtype).scatter_(1, chosen, 1e-30).to("singa")
    assert_same([torch.multinomial(weights, 1), torch.multinomial(weights[7], 1)], [chosen, chosen[7]])


@pytest.mark.parametrize("row", [[1, -1], [1, math.nan], [1, math.inf], [0, 0]], ids=str)
def test_multinomial_refuses_what_is_no_distribution(row, strict):
    sample = torch.multinomial(torch.tensor([[1.0, 2.0], row]).to("singa"), 1)
    with pytest.raises(RuntimeError, match=r"multinomial.*probabilit"):
        sample.cpu()


def test_normal_refuses_a_negative_deviation(strict):
    sample = torch.normal(randn(2), torch.tensor([1.0, -1.0]).to("singa"))
    with pytest.raises(RuntimeError, match="std >= 0"):
        sample.cpu()


def test_a_generator_of_ones_own_leaves_the_others_alone():
    host_state, device_state = torch.get_rng_state(), torch.singa.get_rng_state()
    generator = torch.Generator("singa").manual_seed(5)
    twin = generator.clone_state()
    draws = [
        [torch.randn(9, device="singa", generator=g), torch.randperm(9, device="singa", generator=g)]
        for g in (generator, twin)
    ]
    assert_same(*draws, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert torch.equal(torch.singa.get_rng_state(), device_state)


@pytest.mark.parametrize(
    "draw", [lambda x: F.dropout(x), lambda x: torch.poisson(x), lambda x: F.rrelu(-x, training=True)]
)
def test_draws_come_from_the_device_generator_when_called(draw):
    x = torch.ones(200, device="singa")
    torch.singa.manual_seed(1)
    first = draw(x)
    host_state = torch.get_rng_state()
    second = draw(x)
    torch.singa.manual_seed(1)
    assert torch.equal(draw(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)


def test_a_cpu_generator_is_refused():
    with pytest.raises(RuntimeError, match="Expected a 'singa' device type for generator"):
        torch.rand(3, device="singa", generator=torch.Generator())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(reentrant):
    x = (randn(300).abs() + 1).requires_grad_()
    y = checkpoint(lambda x: F.dropout(x) * 1, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_same(x.grad, (y != 0) * 2.0)


def test_integers_permutations_and_samples_have_their_distributions(strict):
    def assert_shares(draws, expected):
        shares = draws.cpu().flatten().bincount(minlength=len(expected)) / draws.numel()
        assert (shares - torch.as_tensor(expected)).abs().max() < 0.02  # over five standard deviations

    assert_shares(torch.randint(-2, 3, (20_000,), device="singa") + 2, [0.2] * 5)
    assert_shares(torch.full((20_000,), 0.3, device="singa").bernoulli().long(), [0.7, 0.3])
    weights = torch.tensor([1.0, 0, 3, 4]).to("singa")
    assert_shares(weights.multinomial(20_000, replacement=True), [1 / 8, 0, 3 / 8, 4 / 8])
    pairs = weights.expand(20_000, 4).multinomial(2)
    assert_shares(pairs[:, 0], [1 / 8, 0, 3 / 8, 4 / 8])
    assert_shares(pairs[:, 1], [3 / 40 + 1 / 8, 0, 3 / 56 + 3 / 8, 4 / 56 + 3 / 10])
    order = torch.randperm(4000, device="singa").cpu()
    assert order.sort().values.tolist() == list(range(4000))
    assert abs((order.diff() > 0).float().mean() - 0.5) < 0.03
