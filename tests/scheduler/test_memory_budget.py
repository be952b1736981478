"""A step under a memory budget gives the same results, and stays within it."""

import copy
import gc
import random
import re

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, output_of, randn, run_python
from torch import nn

from torch_singa._sizes import MOST_BYTES, bytes_of

MIB = 2**20


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.norm = kind, nn.BatchNorm2d(8)
        self.conv = nn.Conv2d(16 if kind == "cat" else 8, 8, 3, padding=1, groups=8 if kind == "depthwise" else 1)

    def forward(self, x):
        if self.kind == "attention":
            heads = F.layer_norm(x.flatten(2).view(len(x), 8, -1, 32), [32])
            x = x + F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).reshape(x.shape)
        y = self.norm(self.conv(torch.cat([x, x.tanh()], 1) if self.kind == "cat" else x))
        y = F.avg_pool2d(y, 3, 1, 1) if self.kind == "pool" else F.dropout(y, 0.2) if self.kind == "dropout" else y
        return F.gelu(y) if self.kind == "plain" else y.add_(x).tanh_()


KINDS = ["plain", "residual", "depthwise", "cat", "dropout", "pool", "attention"]


def network(seed, depth=16):
    torch.manual_seed(seed)
    return nn.Sequential(*map(Block, random.Random(seed).choices(KINDS, k=depth))), torch.randn(8, 8, 32, 32)


def train(model, x, steps=2, passes=1, reads_early=False):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(passes):
            loss = model(x.to("singa")).square().mean()
            if reads_early:
                loss.item()
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: value.cpu() for name, value in model.state_dict().items()}


def with_peak(model, x, budget="none", **options):
    moved = copy.deepcopy(model).to("singa")
    torch.singa.synchronize()
    torch.singa.reset_peak_memory_stats()
    with torch.singa.config(memory_budget=budget):
        return train(moved, x, **options), torch.singa.max_memory_allocated()


@pytest.fixture
def held():
    """The bytes that earlier tests have left on the device."""
    gc.collect()
    torch.singa.synchronize()
    return torch.singa.memory_allocated()


@pytest.mark.parametrize("options", [{}, {"reads_early": True}, {"passes": 2}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_random_networks_under_random_budgets(seed, options, held):
    model, x = network(seed, depth=24)
    expected, usual = with_peak(model, x, **options)
    least = 0.7 if "reads_early" in options else 0.5  # the results of `cat` are kept across a read
    budget = held + int((usual - held) * random.Random(seed).uniform(least, 0.85))
    results, peak = with_peak(model, x, budget, **options)
    assert peak <= budget * 1.05  # scratch memory never stops an update halfway
    assert_same(results, expected)


def test_products_are_recomputed_on_either_engine(held):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.1))))
    x = torch.randn(512, 16)
    expected, usual = with_peak(model, x, steps=1)
    budget = held + (usual - held) * 0.6
    results, peak = with_peak(model, x, budget, steps=1)
    assert peak <= budget
    assert_same(results, expected)


def test_a_budget_that_cannot_be_met_names_one_that_can(held):
    model, x = network(0)
    expected, usual = with_peak(model, x)
    moved = copy.deepcopy(model).to("singa")
    refused = pytest.raises(torch.OutOfMemoryError, match=r"largest values are .* from aten::")
    with refused as raised, torch.singa.config(memory_budget=held + MIB):
        train(moved, x)
    assert_same(list(moved.parameters()), list(model.parameters()), rtol=0, atol=0)
    least = re.search(r"needs a memory budget of (\d+ .iB)", str(raised.value))[1]
    del moved, raised, refused
    gc.collect()
    results, peak = with_peak(model, x, least)
    assert peak <= bytes_of("least", least) < usual
    assert_same(results, expected)


def test_the_budget_that_is_named_counts_an_optimizers_state_once(held):
    def peak_within(budget):
        gc.collect()
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).to("singa")
        optimizer = torch.optim.Adam(model.parameters())
        torch.singa.reset_peak_memory_stats()
        with torch.singa.config(memory_budget=budget):
            for _ in range(3):
                optimizer.zero_grad()
                model(randn(4, 512)).sum().backward()
                optimizer.step()
                torch.singa.synchronize()
        return torch.singa.max_memory_allocated()

    with pytest.raises(torch.OutOfMemoryError) as raised:
        peak_within(held + 20 * MIB)
    least = re.search(r"needs a memory budget of (\d+ .iB)", str(raised.value))[1]
    del raised
    assert bytes_of("least", least) < 1.2 * peak_within(least)


def test_a_plan_follows_the_budget_both_ways(held):
    model, x = network(1)
    _, usual = with_peak(model, x)
    moved = model.to("singa")

    def repeats(budget):
        with torch.singa.config(memory_budget=budget):
            report = torch.singa.explain(lambda: train(moved, x, steps=3), html=None)
        assert report.flushes[2]["plan_hit"]
        return "recomputed to fit the memory: " in str(report)

    assert [repeats(budget) for budget in ("none", held + (usual - held) * 0.6, "1 TB")] == [False, True, False]


def test_a_step_beyond_the_memory_fraction_recomputes(held):
    model, x = network(2)
    expected, usual = with_peak(model, x)
    limit = held + (usual - held) * 0.6
    torch.singa.set_per_process_memory_fraction(limit / torch.singa.mem_get_info()[1])
    try:
        results, peak = with_peak(model, x)
    finally:
        torch.singa.set_per_process_memory_fraction(1)
    assert peak <= limit
    assert_same(results, expected)


def test_free_pages_count_against_the_budget():
    reserved = output_of(
        """
        import torch, torch_singa
        kept = [torch.ones(4 << 20, device="singa") for _ in range(5)]
        torch.singa.synchronize()
        del kept[::2]
        torch.ones(10 << 20, device="singa").sum().item()
        kept.append(torch.ones(10 << 20, device="singa"))
        torch.singa.synchronize()
        print(torch.singa.max_memory_reserved())
        """,
        SINGA_MEMORY_BUDGET="90 MiB",
    )
    assert int(reserved) <= 90 * MIB


def test_it_holds_under_data_parallel_training(tmp_path):
    output_of(f"""
        import torch, torch.distributed as dist, torch_singa
        dist.init_process_group("singa", "file://{tmp_path}/store", rank=0, world_size=1)
        def train(budget):
            torch.manual_seed(0)
            layers = [m for _ in range(24) for m in (torch.nn.Linear(64, 64), torch.nn.GELU())]
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to("singa"))
            optimizer = torch.optim.Adam(model.parameters())
            torch.singa.reset_peak_memory_stats()
            with torch.singa.config(memory_budget=budget):
                for _ in range(3):
                    optimizer.zero_grad()
                    model(torch.randn(4096, 64).to("singa")).square().mean().backward()
                    optimizer.step()
            return [weight.detach().cpu() for weight in model.parameters()], torch.singa.max_memory_allocated()
        expected, usual = train("none")
        torch.testing.assert_close(train(usual * 0.5)[0], expected)
    """)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((text, 600 * MIB) for text in ["600MiB", "600m", "600M", " 600 mib\r", "600Mi", '"600MiB"', "629,145,600"]),
        *((value, 600_000_000) for value in ["0.6 GB", "600MB", ".6gb", "6e8", "600_000_000 bytes", 6e8, 600_000_000]),
        *((value, MOST_BYTES) for value in ["none", "Off", float("inf"), "99999999999TB"]),
    ],
)
def test_sizes_as_people_write_them(value, expected):
    assert bytes_of("memory_budget", value) == expected


@pytest.mark.parametrize(
    "value", ["1,5 GB", "1,500 GB", "80%", "-1g", "0", 0, "1.2.3m", "5ib", "", float("nan"), True, [1]]
)
def test_a_size_that_is_unclear_is_refused(value):
    with pytest.raises((ValueError, TypeError), match="memory_budget is"), torch.singa.config(memory_budget=value):
        pass


def test_a_wrong_variable_is_named():
    assert "SINGA_MEMORY_BUDGET is 'lots'" in run_python("import torch_singa", SINGA_MEMORY_BUDGET="lots").stderr


def test_one_tensor_beyond_the_budget_is_refused_and_the_device_goes_on(held):
    with torch.singa.config(memory_budget=held + MIB):
        with pytest.raises(torch.OutOfMemoryError, match="a budget of"):
            torch.ones(held + MIB, device="singa").cpu()
        assert randn(3).isfinite().all()
