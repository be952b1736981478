import json
import re
import sys

import pytest
import torch
from support import randn
from torch import nn


def test_the_text(capsys):
    x = randn(256, 256)
    x.erfinv().cpu()  # the first call of a large fallback runs at once, and is not recorded
    lines = []

    def step():
        lines.append(sys._getframe().f_lineno + 1)
        total = (x * 2 + 1).relu().sum().item()
        return total, x.erfinv()

    report = torch.singa.explain(step, html=None)
    text = capsys.readouterr().out
    assert text == f"{report}\n"
    assert "5 ops recorded, 2 kernels run" in text
    assert f"flush 1: item at {__file__}:{lines[0]} in step: 4 ops, 1 kernels" in text
    assert "fallbacks: aten::erfinv x1" in text
    assert re.search(r"\d\.\d{3} +1  reduce\(mul, add, relu, sum\)", text)
    assert report.planned_peak_bytes < report.unplanned_peak_bytes
    assert report.result[0] > 0


def test_names_stay_text_in_a_page_that_needs_nothing_else(tmp_path):
    def step():
        return randn(3).exp()

    step.__qualname__ = "</script><img src=x onerror=alert(1)><!--"
    torch.singa.explain(step, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert json.loads(re.search(r"const data = (.*);", page)[1])["name"] == step.__qualname__
    assert page.count("</script>") == 1
    assert not re.search(r"<img|<!--|innerHTML|https?:", page)


def test_an_error_ends_the_trace():
    with pytest.raises(RuntimeError, match="already running"):
        torch.singa.explain(lambda: torch.singa.explain(list, html=None), html=None)
    assert torch.singa.explain(list, html=None).ops_recorded == 0


def test_wrong_arguments_are_refused_before_the_call(tmp_path):
    with pytest.raises(TypeError, match="a function to call"):
        torch.singa.explain(randn(3))
    with pytest.raises(FileNotFoundError, match="no folder"):
        torch.singa.explain(pytest.fail, tmp_path / "missing" / "page.html")


def test_the_profiler_names_our_kernels():
    x = randn(8, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (x @ x).relu().cpu()
    assert "singa::matmul+map(mm, relu)" in [event.name for event in profile.events()]


def kernels_of(report):
    return [kernel for flush in report.flushes for kernel in flush["kernels"]]


def test_each_kernel_has_its_module_line_shapes_and_roofline(capsys):
    model = nn.Sequential(nn.Linear(64, 2048), nn.Sequential(nn.Tanh(), nn.Linear(2048, 32))).to("singa")
    x, line = randn(128, 64), sys._getframe().f_lineno + 1
    report = torch.singa.explain(lambda: model(x).sum().backward(), html=None)
    products = [kernel for kernel in kernels_of(report) if kernel["name"].startswith("matmul")]
    assert sorted((kernel["is_backward"], kernel["module"], kernel["flops"] / 128 / 2048) for kernel in products) == [
        (False, "0 (Linear)", 2 * 64),  # nothing needs the second layer's result
        (True, "0 (Linear)", 2 * 64),
        (True, "1.1 (Linear)", 2 * 32),
        (True, "1.1 (Linear)", 2 * 32),
    ]
    assert {kernel["line"] for kernel in products} == {f"{__file__}:{line} in <lambda>"}
    assert all(0 < kernel["least_seconds"] <= kernel["seconds"] for kernel in products)
    assert min(report.seconds.values()) > 0
    text = capsys.readouterr().out
    assert re.search(
        r"\d% +[\d.]+ +1  matmul\+map\(addmm, tanh\): 128x64, 64x2048, .*-> 128x2048\n +0 \(Linear\)", text
    )
    assert "at the peak:\n  1.0 MiB, float32 128x2048, made by matmul+map(addmm, tanh), 0 (Linear) at" in text


def test_advice_names_the_lines():
    x, weight = randn(8), randn(8).requires_grad_()
    first = sys._getframe().f_lineno

    def step():
        for _ in range(40):
            (x * 2).sum().item()
        loss = (x.erfinv() * weight).sum()
        loss.item()
        loss.backward()

    flushes, early, fallback = torch.singa.explain(step, html=None).advice[:3]
    assert flushes.startswith(f"{__file__}:{first + 4} in step flushes 40 times (item)")
    assert early.startswith(f"{__file__}:{first + 6} in step reads a value before backward()")
    assert fallback.startswith(f"aten::erfinv falls back to PyTorch's kernel once, first at {__file__}:{first + 5}")


def test_a_clean_call_gets_no_advice():
    x = randn(8)
    reports = [torch.singa.explain(lambda: x.exp().sum().item(), html=None) for _ in range(2)]
    assert reports[1].advice == []
