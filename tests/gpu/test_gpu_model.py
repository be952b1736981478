"""What a step of a full-size model asks of a GPU, as the logging driver counts it. Times are left to the benchmark."""

import json

import pytest
from support import module, output_of

from torch_singa import _extension
from torch_singa_benchmarks.gpu_timeline import Call, Kind, Rates, Work, model_step
from torch_singa_triton.ir.task import Task, View

needs_engine = pytest.mark.skipif(bool(_extension.build_info["no_gpu_engine"]), reason="built without the GPU engine")


@needs_engine
def test_the_counts_of_a_step(tmp_path):
    output_of(module("torch_singa_benchmarks.gpu_model", "--steps", "12", "--json", str(tmp_path / "model.json")))
    found = json.loads((tmp_path / "model.json").read_text())
    del found["rates"]
    assert {name: (each["waits"], each["late_compiles"]) for name, each in found.items()} == dict.fromkeys(
        found, (1, 0)
    )
    assert found["resnet50"]["gigabytes"] <= 50 and found["gpt2"]["gigabytes"] <= 36
    assert found["resnet50"]["launches"] <= 1100 and found["gpt2"]["launches"] <= 950
    for name in ("resnet50", "gpt2", "decode"):
        assert found[name]["replayed_launches"] >= 0.95 * found[name]["launches"]
    for name in ("resnet50", "gpt2"):
        assert found[name]["reserved_gib"] <= 1.25 * found[name]["peak_gib"]


def test_the_timeline_overlaps_the_host_with_the_gpu_until_a_wait():
    free = dict.fromkeys([name for name in Rates._fields if name.endswith("_us")], 0)
    rates = Rates(memory_gb_per_s=1, bus_gb_per_s=1, **free)
    megabyte = View("uint8", (10**6,), (1,))
    work = [Work(Task("map", (megabyte,), (megabyte,)), launch, 0) for launch in range(2)]  # 2 ms each
    first, second, read = Call(Kind.LAUNCH, 1e-3, 0, 1), Call(Kind.LAUNCH, 2e-3, 0, 1), Call(Kind.DOWNLOAD, 3e-3, 0, 0)

    def outcome(*calls):
        step = model_step(calls, work, 3e-3, rates)
        return step["waits"], pytest.approx(step["modelled_ms"])

    assert outcome(first, second, read) == (1, 5)
    assert outcome(first, read._replace(seconds=1e-3), second, read) == (2, 6)
    assert outcome(first, second, read._replace(kind=Kind.WAIT_FOR_STREAM), read) == (1, 5)
    upload = Call(Kind.UPLOAD, 0, 1, 4 * 10**6), Call(Kind.RECORD_EVENT, 0, 1, 9), Call(Kind.HOLD_UP_STREAM, 1e-3, 0, 9)
    assert outcome(*upload[:2], first, upload[2], second, read) == (1, 6)
