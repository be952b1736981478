"""torch.profiler and torch.utils.benchmark. These tests count work, and compare no times but the profiler's own."""

import json

import pytest
import torch
from support import randn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.benchmark import Timer


@pytest.mark.parametrize("statement", ["x @ x", "y = (x @ x).relu() + 1  # fused", "for _ in range(1):\n    x.exp()"])
def test_the_timer_runs_each_repetition_of_a_dropped_result(statement):
    timer = Timer(statement, globals={"x": randn(8, 8)})
    timer.timeit(10)
    assert torch.singa.stats()["kernels_launched"] == 12  # with the warm-up
    randn(8, 8).exp()
    torch.singa.synchronize()
    assert torch.singa.stats()["kernels_launched"] == 12


def test_the_timer_ends_cleanly_after_an_error():
    with pytest.raises(ZeroDivisionError):
        Timer("1 / 0").timeit(1)
    randn(8).exp()
    torch.singa.synchronize()
    assert torch.singa.stats()["kernels_launched"] == 0
    assert Timer("a + 1", "a = 1").blocked_autorange(min_run_time=0.01).median > 0


@pytest.mark.parametrize("activities", [None, [ProfilerActivity.CPU], [ProfilerActivity.PrivateUse1]])
def test_the_profiler_gives_a_kernels_time_to_the_op_and_the_range_that_recorded_it(activities):
    x, weight = randn(300, 6000), randn(6000, 300).requires_grad_()
    with profile(activities=activities) as profiler:
        with record_function("forward"):
            loss = (x @ weight).relu().sum()
        with record_function("nothing"):
            x.exp()
        loss.backward()
        with record_function("read"):
            loss.item()
    rows = {row.key: row for row in profiler.key_averages()}
    kernels = sum(row.cpu_time_total for name, row in rows.items() if name.startswith("singa::"))
    assert rows["read"].device_time_total == rows["nothing"].device_time_total == 0
    assert rows["forward"].device_time_total > 0 and rows["MmBackward0"].device_time_total > 0
    assert rows["aten::mm"].self_device_time_total > 10 * rows["aten::relu"].device_time_total
    assert sum(row.self_device_time_total for row in rows.values()) == pytest.approx(kernels, rel=0.2, abs=100)
    assert "Self SINGA" in profiler.key_averages().table()


def test_the_profiler_shows_memory(tmp_path):
    x = randn(512, 512)
    with profile(profile_memory=True) as profiler:
        y = x @ x
    assert {row.key: row.device_memory_usage for row in profiler.key_averages()}["aten::mm"] == y.nbytes
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event.get("name") == "[memory]"]
    assert max(totals) >= x.nbytes + y.nbytes


def test_an_earlier_profile_keeps_its_times():
    x, profilers = randn(200, 200), []
    for _ in range(2):
        with profile() as profiler:
            (x @ x).cpu()
        profilers.append(profiler)
    (x @ x).cpu()
    for profiler in profilers:
        times = {event.name: event for event in profiler.events()}
        assert 0 < times["aten::mm"].device_time_total <= times["singa::matmul(mm)"].cpu_time_total + 50
