"""Plans that are bound to new sizes, and what the cache keeps."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import assert_same, randn, train
from torch import nn


@pytest.fixture(autouse=True)
def empty_cache():
    torch.singa.empty_cache()
    torch.singa.reset_stats()


def misses():
    return torch.singa.stats()["plan_misses"]


def words(*sizes):
    return torch.randint(50, sizes)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 50))
    return model, lambda n: (words(3, n),), lambda model, x: F.cross_entropy(model(x).flatten(0, 1), x.flatten())


def images():
    stem = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(8, 8, 3, groups=8)]
    model = nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 50))
    return model, lambda n: (torch.randn(4, 3, 12, 8 + n), words(4)), lambda model, x, y: F.cross_entropy(model(x), y)


def recurrent():
    return nn.LSTM(5, 6), lambda n: (torch.randn(n, 3, 5),), lambda model, x: model(x)[0].square().mean()


def graph():
    def loss_of(model, x, edges):
        h = model(x)
        return torch.zeros_like(h).index_add_(0, edges[1], h[edges[0]]).tanh().mean()

    return nn.Linear(5, 6), lambda n: (torch.randn(n, 5), torch.randint(n, (2, 3 * n + n % 5))), loss_of


@pytest.mark.parametrize("make", [encoder, images, recurrent, graph])
def test_training_on_many_sizes_makes_few_plans(make):
    model, batch, loss_of = make()
    batches = [batch(n) for n in random.Random(0).sample(range(2, 42), 40)]
    assert_same(train(model, batches, loss_of, "singa"), train(model, batches, loss_of, "cpu"), atol=1e-4)
    assert misses() <= 5


def test_without_resize_each_size_is_planned_once():
    with torch.singa.config(disable="resize"):
        for n in [*range(2, 22)] * 2:
            assert (torch.ones(n).to("singa") * 2).sum().item() == 2 * n
    assert misses() == 20


def test_decoding_stops_planning_and_gives_the_cpus_text():
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=None,
    )
    model, prompt, seen = transformers.LlamaForCausalLM(config).eval(), words(1, 5), []
    expected = model.generate(prompt, max_new_tokens=100, do_sample=False)
    model.to("singa").register_forward_pre_hook(lambda *_: seen.append(misses()))
    assert_same(model.generate(prompt.to("singa"), max_new_tokens=100, do_sample=False), expected)
    assert seen[-1] == seen[4]


def test_a_write_that_moves_through_a_tensor_is_a_hit():
    table = torch.zeros(50, 4, device="singa")
    for row in range(50):
        table[row] = row
        assert table.sum().item() == 2 * row * (row + 1)
    assert misses() <= 3


def test_checks_of_indices_are_shared_only_while_their_bounds_are_equal():
    index = torch.tensor([4]).to("singa")
    for first, second in (6, 6), (7, 7), (8, 8), (9, 5):
        assert (torch.ones(first).to("singa")[index] + torch.ones(second).to("singa")[index]).item() == 2
    with pytest.raises(IndexError):
        (torch.ones(9).to("singa")[index] + torch.ones(4).to("singa")[index]).item()


def test_a_plan_for_small_sizes_does_not_cost_large_ones_their_memory():
    def peak(rows):
        x = torch.ones(rows, 64, device="singa")
        torch.singa.synchronize()
        torch.singa.reset_peak_memory_stats()
        model(x).sum().backward()
        model.zero_grad(set_to_none=False)
        torch.singa.synchronize()
        return torch.singa.max_memory_allocated()

    block = nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()
    model = nn.Sequential(*block * 8).to("singa")
    peak(8192)
    planned_for_it = peak(8192)
    torch.singa.empty_cache()
    for rows in 2, 3, 5:
        peak(rows)
    assert peak(8192) <= 1.03 * planned_for_it


def test_sizes_are_bound_again_after_a_run_of_plans_that_were_not():
    for length in range(1, 30):
        for size in 2, 3:
            chain(torch.ones(size).to("singa"), length, 0)
    for size in range(2, 42):
        chain(torch.ones(size).to("singa"), 31, 1)
    before = misses()
    for size in range(42, 50):
        chain(torch.ones(size).to("singa"), 31, 1)
    assert misses() == before


def chain(x, length, shift):
    for n in range(length):
        x = x.sin() if (n + shift) % 3 else x.cos()
    return x.sum().item()


def test_the_cache_holds_a_cycle_of_large_graphs():
    x = randn(4)
    for shift in range(3):
        chain(x, 11_000, shift)
    before = misses()
    for shift in range(3):
        chain(x, 11_000, shift)
    assert misses() == before


def test_a_graph_that_comes_back_rarely_is_planned_at_most_twice():
    x = randn(4)
    for epoch in range(4):
        before = misses()
        chain(x, 9000, 0)
        assert misses() == before or epoch < 2
        for step in range(20):
            chain(x, 1 + 20 * epoch + step, 1)


def test_plans_that_never_come_back_are_dropped():
    x = randn(4)
    for length in range(1000, 1040):
        chain(x, length, 0)
    assert torch.singa.memory_reserved() - torch.singa.memory_allocated() < 24 << 20
