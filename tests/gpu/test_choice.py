"""Which engine the import chooses. A stand-in for the NVIDIA driver loads compiled kernels, and runs only our own."""

import os

import pytest
import torch
from support import module, output_of, run_python

from torch_singa import _engine, _extension, _registration
from torch_singa._gpu import disk_cache

pytestmark = pytest.mark.skipif(bool(_extension.build_info["no_gpu_engine"]), reason="built without the GPU engine")

INFO = module("torch_singa", "info")


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "libcuda.so.1").symlink_to(_engine._EMULATOR)
    return {"LD_LIBRARY_PATH": str(folder), "XDG_CACHE_HOME": str(folder), "TRITON_INTERPRET": "0"}


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine without a GPU")
def test_without_a_gpu():
    assert "engine           cpu\nno GPU, because  the NVIDIA driver" in output_of(INFO, SINGA_ENGINE="auto")
    assert "SINGA_ENGINE is cuda, but the NVIDIA driver" in run_python(INFO, SINGA_ENGINE="cuda").stderr


def test_auto_does_not_use_a_gpu_that_gives_wrong_numbers_and_remembers_that(stand_in):
    for is_first in (True, False):
        done = run_python(INFO, SINGA_ENGINE="auto", **stand_in)
        assert "engine           cpu" in done.stdout
        assert "failed its self-check, with status 1 (FAILED: after three" in done.stderr
        assert ("checking the GPU engine" in done.stderr) == is_first


def test_auto_uses_a_gpu_that_has_passed(stand_in):
    script = """
        import subprocess, unittest.mock
        with unittest.mock.patch("subprocess.run", return_value=subprocess.CompletedProcess([], 0)) as run:
            import torch, torch_singa
        assert all(call.args[0][-3:] == ["float32", "tf32", "bfloat16"] for call in run.call_args_list)
        print(run.call_count, torch.singa.get_device_name(), torch.arange(3, device="singa").tolist())
    """
    variables = stand_in | {"SINGA_ENGINE": "auto", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert [output_of(script, **variables) for _ in "12"] == [f"{runs} emulated GPU [0, 1, 2]" for runs in "10"]


def test_a_triton_cache_that_cannot_be_written(stand_in):
    script = "import torch, torch_singa; x = torch.ones(2**20, device='singa'); torch.singa.synchronize()"
    done = run_python(script, SINGA_ENGINE="cuda", TRITON_CACHE_DIR=os.devnull, **stand_in)
    assert done.returncode == 0 and "Triton's cache in /dev/null cannot be used" in done.stderr


def test_a_disk_cache_that_is_damaged_or_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    disk_cache.store("key", "value")
    assert (disk_cache.load("key"), disk_cache.load("another")) == ("value", "")
    next(tmp_path.glob("*/*")).write_bytes(b"\xff\xfe")
    assert disk_cache.load("key") == ""
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    disk_cache.store("key", "value")
    assert disk_cache.load("key") == ""


def test_autograds_assertion_about_streams_is_explained(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("opt_ready_stream && opt_parent_stream INTERNAL ASSERT FAILED at engine.cpp")

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", fail)
    _registration.explain_cuda_backward()
    with pytest.raises(RuntimeError, match="allows one accelerator"):
        torch.ones((), requires_grad=True).backward()
