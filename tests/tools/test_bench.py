"""`python -m torch_singa bench` runs, checks and reports. No figure is held to a target here."""

import json
import math
from importlib import metadata

import pytest
import torch
from support import module, output_of

from torch_singa import __main__
from torch_singa_benchmarks import command, inference, kernel_cases, kernels, many_cores, models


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


@pytest.mark.parametrize("factor", [0, 2, -1, math.nan])
def test_a_model_with_one_wrong_gradient_gets_no_figure(tmp_path, capsys, monkeypatch, factor):
    """Over so few steps, the losses do not show it."""

    def faulty(setup):
        step = models.WORKLOADS["mlp"](setup)
        if setup.runner == "singa":
            step.model[8].bias.register_hook(lambda gradient: gradient * factor)
        return step

    monkeypatch.setitem(models.MODELS, "faulty", faulty)
    monkeypatch.setattr(models, "run_apart", models.run_here)
    assert bench(tmp_path, "faulty") == 1
    assert ("gives [" if math.isnan(factor) else "the first change of 8.bias is off") in capsys.readouterr().err
    assert json.loads((tmp_path / "results.json").read_text())["models"] == []


def test_an_optimizer_that_loses_its_state_gets_no_figure(tmp_path, capsys, monkeypatch):
    step = torch.optim.SGD.step

    def forgetful(optimizer):
        if not optimizer.param_groups[0]["params"][0].is_cpu:
            optimizer.state.clear()
        step(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", forgetful)
    monkeypatch.setattr(models, "run_apart", models.run_here)
    assert bench(tmp_path, "mlp") == 1
    assert "mlp on singa moves the weights 0." in capsys.readouterr().err


def test_the_command_is_found_through_its_entry_point(tmp_path, capsys, monkeypatch):
    output_of(module("buildtools.link_checkout", str(tmp_path)))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit):
        __main__.bench(["--help"])
    assert "--read-early" in capsys.readouterr().out


def test_a_missing_entry_point_is_explained(monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda group: metadata.EntryPoints())
    with pytest.raises(SystemExit, match="benchmarks are not installed"):
        __main__.bench([])


def test_an_unknown_filter_lists_the_names(tmp_path, capsys):
    with pytest.raises(SystemExit):
        bench(tmp_path, "nonesuch")
    assert "resnet50" in capsys.readouterr().err


def test_inference_skips_a_peer_that_is_not_installed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(inference, "REQUESTS", {"tiny request": lambda: (torch.nn.Linear(8, 8), torch.randn(2, 8))})
    monkeypatch.setattr(inference, "installed", lambda *packages: "openvino" not in packages)
    assert bench(tmp_path, "inference") == 0
    (row,) = json.loads((tmp_path / "results.json").read_text())["inference"]
    assert list(row["seconds"]) == ["eager", "onnxruntime", "singa", "singa compiled"]
    assert "against the fastest peer" in capsys.readouterr().out


def test_a_rehearsal_cuts_the_work_for_more_threads():
    x = torch.randn(1024, 512).to("singa")
    expected, results = (x @ x.T).cpu(), []
    ((_, kernel),) = many_cores.rehearse(lambda: results.append(x @ x.T), 16)
    torch.testing.assert_close(results[-1].cpu(), expected)
    assert kernel.serial < kernel.wall < kernel.work
    assert many_cores.longest_thread([3, 1, 1, 2], 2) == 4
