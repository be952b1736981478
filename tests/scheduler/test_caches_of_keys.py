"""Key-value caches: one that grows by `cat` is appended to in place, and a static one is written in place."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, assert_same, randn, with_settings


def repeated(heads, times):
    return heads[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_any_use_of_a_growing_cache_sees_its_values(seed):
    dtype = [torch.float32, torch.bfloat16][seed % 2]

    def program(device):
        choices, seen = random.Random(seed), []
        keys, values = (randn(2, 3, 5, 8, device=device, dtype=dtype) for _ in range(2))
        for _ in range(60):
            added = randn(2, 3, choices.choice([1, 1, 1, 3]), 8, device=device, dtype=dtype)
            keys, values = torch.cat([keys, added], 2), torch.cat([values, -added], -2)
            query = randn(2, 6, choices.choice([1, 9]), 8, device=device)
            others = repeated(keys, 2).float(), repeated(values, 2).float()
            seen.append(F.scaled_dot_product_attention(query, *others))
            del others
            match choices.randrange(16):
                case 0:
                    seen.append(keys)
                case 1:
                    seen.append(values[1, 1:].cpu().clone())
                case 2:
                    keys[:, 1].neg_()
                case 3:
                    keys, values = keys[[1, 0]], values[[1, 0]]
                case 4:
                    keys, values = keys[:, :, :-1], values[:, :, :-1]
                case 5:
                    seen.append(torch.cat([keys, added], 2))
            if choices.random() < 0.8:
                torch.singa.synchronize()
        return seen, keys, values

    with with_settings(guard_bytes=seed > 2):
        assert_like_cpu(program)


@pytest.mark.parametrize(("disable", "copies"), [("", False), ("append", True)])
@torch.no_grad()
def test_a_cache_grows_where_it_lies(disable, copies):
    keys, values, query = randn(1, 4, 2000, 64), randn(1, 4, 2000, 64), randn(1, 4, 1, 64)
    with torch.singa.config(disable=disable):
        for token in range(20):
            if token == 3:
                torch.singa.reset_peak_memory_stats()
            keys, values = torch.cat([keys, query], 2), torch.cat([values, query], 2)
            F.scaled_dot_product_attention(query, keys, values).cpu()
    assert (torch.singa.max_memory_allocated() - torch.singa.memory_allocated() > keys.nbytes / 2) == copies


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_a_compiled_step_copies_no_cache(dtype):
    def step(query, added, position, keys):
        keys.index_copy_(2, position, added)
        return F.scaled_dot_product_attention(query, repeated(keys, 3), repeated(keys, 3))

    inputs = [torch.randn(sizes, dtype=dtype) for sizes in [(1, 6, 1, 8), (1, 2, 1, 8), (1, 2, 50, 8)]]
    inputs.insert(2, torch.tensor([7]))
    compiled, moved = torch.compile(step, backend="singa"), [each.to("singa") for each in inputs]
    for _ in range(2):
        report = torch.singa.explain(lambda: compiled(*moved), html=None)
    torch.testing.assert_close(
        report.result.cpu(), step(*inputs), atol=1e-2 if dtype == torch.bfloat16 else 1e-5, rtol=0
    )
    assert_same(moved[3], inputs[3])
    assert not [k for k in report.flushes[0]["kernels"] if k["name"] == "map" and 50 in k["shapes"][0]]


@torch.no_grad()
def test_a_compiled_write_keeps_the_old_value_that_is_read():
    def step(table, row):
        before = table.clone()
        table.index_copy_(0, row, table[:1] + 1)
        return before, table * 2

    def program(device):
        table, run = randn(3, 4, device=device), step if device == "cpu" else torch.compile(step, backend="singa")
        return [run(table, torch.tensor([row], device=device)) for row in (0, 2)], table

    assert_like_cpu(program)
