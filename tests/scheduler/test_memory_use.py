"""Memory that must not grow without need."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, assert_same, output_of, randn

MIB = 2**20


def spare_bytes():
    return torch.singa.memory_reserved() - torch.singa.memory_allocated()


def rise_of_peak(work):
    torch.singa.synchronize()
    torch.singa.reset_peak_memory_stats()
    start = torch.singa.memory_allocated()
    result = work()
    torch.singa.synchronize()
    return result, torch.singa.max_memory_allocated() - start


def test_caches_are_bounded_counted_and_freed():
    torch.singa.empty_cache()
    start = spare_bytes()
    with torch.singa.config(disable="resize"):  # so that each length keeps its own plan and table
        for length in range(200_000, 200_040):
            F.pad(randn(1, 1, length), (200, 200), mode="reflect").sum().item()
    assert 20 * MIB < spare_bytes() - start < 70 * MIB
    torch.singa.empty_cache()
    assert spare_bytes() <= start + 4 * MIB


def test_empty_cache_leaves_nothing_reserved():
    script = """
        import torch, torch_singa
        compiled = torch.compile(lambda x: (x @ x).erfinv().sum(), backend="singa")
        for _ in range(2):
            x = torch.zeros(40, 40, device="singa")
            assert [compiled(x).item(), compiled(x).item()] == [0, 0]
            del x
            assert torch.singa.memory_reserved() > 0
            torch.singa.empty_cache()
            print(torch.singa.memory_reserved())
    """
    assert output_of(script).split() == ["0", "0"]


SEARCHES = {
    "argmax": lambda x: x.argmax(),
    "argmin_of_a_view": lambda x: x[: x.numel() // 8 * 8].view(4, -1)[:, 1:].t().argmin(),
    "max_along": lambda x: tuple(x[: x.numel() // 2 * 2].view(2, -1).max(1, keepdim=True)),
    "min_along": lambda x: tuple(x.min(0)),
    "min": lambda x: x.min(),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_needs_no_table_of_all_positions(name, dtype, strict):
    host = torch.full((2**22 + 77,), 5, dtype=dtype)
    host[[3_000_001, 3_000_005, -3]], host[[2**21 + 99, -9]] = 9, 1
    x = host.to("singa")
    result, rise = rise_of_peak(lambda: SEARCHES[name](x))
    assert_same(result, SEARCHES[name](host))
    assert rise < 8 * MIB


def test_arange_needs_no_table_wider_than_its_result(strict):
    count = 2**24 + 5
    result, rise = rise_of_peak(lambda: torch.arange(7, 7 + 3 * count, 3, dtype=torch.int32, device="singa"))
    assert_same(result, torch.arange(7, 7 + 3 * count, 3, dtype=torch.int32))
    assert rise < 1.6 * result.nbytes


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": (5, 7)},
        {"stride": 4, "padding": 3, "dilation": 2, "output_padding": 3},
        {"stride": (1, 6), "groups": 4},
        {"stride": (9, 2), "padding": (1, 0), "groups": 2},
    ],
    ids=str,
)
def test_a_stride_wider_than_the_filter(options, bias, strict):
    def program(device):
        x, weight = randn(2, 4, 5, 3, device=device), randn(4, 1, 2, 3, device=device)
        offsets = randn(options.get("groups", 1), device=device) if bias else None
        return F.conv_transpose2d(x, weight, offsets, **options)

    assert_like_cpu(program)


def test_a_wide_stride_needs_no_more_than_its_result():
    script = """
        import resource, torch, torch_singa
        x, weight = torch.ones(1, 1, 2, 2, device="singa"), torch.ones(1, 1, 1, 1, device="singa")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        total = torch.nn.functional.conv_transpose2d(x, weight, stride=2000).sum().item()
        print(total, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024 < 64)
    """
    assert output_of(script) == "4.0 True"
