"""`python -m torch_singa bench` runs, checks and reports. No figure is held to a target here."""

import json

import pytest
import torch

from torch_singa_benchmarks import command, kernel_cases, kernels


@pytest.fixture(autouse=True)
def own_malloc(monkeypatch):
    monkeypatch.setattr(kernels, "keep_freed_pages", lambda: None)


def bench(folder, *filters):
    return command.main([*filters, "--peers", "eager", "--rounds", "1", "--seconds", "0", "--out", str(folder)])


def test_it_writes_a_table_json_and_a_plot(tmp_path, capsys):
    assert bench(tmp_path, "matmul 64", "mlp") == 0
    results = json.loads((tmp_path / "results.json").read_text())
    (kernel,), (model,) = results["kernels"], results["models"]
    assert (kernel["name"], list(kernel["speed"])) == ("matmul 64", ["torch", "numpy"])
    assert kernel["roofline"] > 0
    assert (model["name"], list(model["seconds"])) == ("mlp", ["eager", "singa"])
    assert (tmp_path / "results.md").read_text() in capsys.readouterr().out
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_gets_no_figure(tmp_path, capsys, monkeypatch):
    differs = kernel_cases.Case(lambda x: torch.add(x, x.is_cpu), [(8,)])
    monkeypatch.setitem(kernel_cases.CASES, "differs", differs)
    assert bench(tmp_path, "differs") == 1
    assert "differs has no figure" in capsys.readouterr().err
    assert json.loads((tmp_path / "results.json").read_text())["kernels"] == []


def test_an_unknown_filter_lists_the_names(tmp_path, capsys):
    with pytest.raises(SystemExit):
        bench(tmp_path, "nonesuch")
    assert "resnet50" in capsys.readouterr().err
