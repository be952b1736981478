"""`python -m torch_singa run`, on scripts that do not know of it."""

import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
from support import assert_same

SCRIPTS = Path(__file__).with_name("scripts")
IDIOMS = re.findall(r"^def (check_\w+)", (SCRIPTS / "cuda_idioms.py").read_text(), re.MULTILINE)
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]

pytestmark = pytest.mark.filterwarnings("ignore")


def run(*arguments, launcher=(), cwd=None, **variables):
    command = [sys.executable, *launcher, "-m", "torch_singa", "run", *arguments]
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=600)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def results_on_cpu(script, file, **variables):
    """In this process there is no CUDA, so each script takes its other branch."""
    with (
        mock.patch.object(sys, "argv", [str(script), str(file)]),
        mock.patch.dict(os.environ, variables, ACCELERATE_TORCH_DEVICE="cpu"),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),  # which puts back those that a script sets
        torch.backends.__allow_nonbracketed_mutation(),  # importing PyTorch's test helpers forbids setting them
    ):
        runpy.run_path(str(script))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    device, results = torch.load(file)
    assert device == "cpu"
    return results


def assert_runs_like_cpu(name, folder, options=(), launcher=(), variables=None, **tolerance):
    done = run(*options, SCRIPTS / name, folder / "singa.pt", launcher=launcher, cwd=folder)
    assert done.returncode == 0, done.stderr
    device, results = torch.load(folder / "singa.pt", map_location="cpu")
    assert device == "singa"
    assert_same(results, results_on_cpu(SCRIPTS / name, folder / "cpu.pt", **variables or {}), **tolerance)
    assert len(re.findall(r"^singa: [\d,]+ ops ran as", done.stderr, re.MULTILINE)) == 1


@pytest.mark.parametrize("name", ["plain_loop.py", "lightning_module.py", "diffusion_pipeline.py"])
def test_a_script_for_cuda_gives_the_cpus_results(name, tmp_path):
    assert_runs_like_cpu(name, tmp_path)


def test_mixed_precision(tmp_path):
    assert_runs_like_cpu("mixed_precision.py", tmp_path, atol=torch.finfo(torch.float16).eps)


def test_ranks_under_torchrun_train_as_one_process_does(tmp_path):
    alone = {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    launcher = [*TORCHRUN, f"--master-port={free_port()}"]
    assert_runs_like_cpu("data_parallel_ranks.py", tmp_path, launcher=launcher, variables=alone)


def test_the_trainer_under_torchrun_trains_as_one_process_does(tmp_path):
    assert_runs_like_cpu("hugging_face_trainer.py", tmp_path, launcher=[*TORCHRUN, f"--master-port={free_port()}"])


def test_a_script_for_the_cpu(tmp_path):
    assert_runs_like_cpu("written_for_cpu.py", tmp_path, options=["--default-device"])


def test_the_ways_to_name_cuda():
    done = run(SCRIPTS / "cuda_idioms.py")
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout.splitlines()[-1])
    assert list(errors) == IDIOMS
    assert not any(errors.values()), "\n".join(filter(None, errors.values()))


@pytest.mark.parametrize("program", [["my script.py"], ["-m", "my script"]])
def test_the_arguments_and_the_exit_status_are_the_scripts(program, tmp_path):
    (tmp_path / "my script.py").write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    arguments = ["--", "-m", "--help", "--default-device", "a b", "$HOME;", ""]
    done = run(*program, *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, f"__main__ {arguments}\n")


def test_a_signal_and_pythons_options_reach_the_script(tmp_path):
    (tmp_path / "stop.py").write_text("import os, sys; print(sys.flags.optimize); os.kill(os.getpid(), 15)")
    done = run("stop.py", launcher=["-u", "-O"], cwd=tmp_path)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "1\n")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "name a script"),
        (["-m"], {}, "name a script"),
        (["--epochs=3", "train.py"], {}, "unrecognized arguments: --epochs=3"),
        (["missing.py"], {}, "can't open file"),
        (["train.py"], {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "TORCH_DEVICE_BACKEND_AUTOLOAD"),
    ],
)
def test_a_wrong_command_is_named(arguments, variables, message):
    done = run(*arguments, **variables)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_summary_names_fallbacks_and_the_lines_that_flush_even_after_an_error(tmp_path):
    lines = [
        "import torch_singa, torch",
        "x = torch.ones(3).cuda()",
        "for _ in range(40): (x * 2).sum().item()",
        "for _ in range(2): (x / 2).erfinv().cpu(), x.cpu()",
        "1 / 0",
    ]
    (script := tmp_path / "train.py").write_text("\n".join(lines))
    done = run(script)
    assert done.returncode == 1
    assert done.stderr.startswith(f'Traceback (most recent call last):\n  File "{script}", line 5')
    assert done.stderr.splitlines()[-3:] == [
        "singa: fallbacks: aten::erfinv x2",
        f"singa: 40 flushes for item at {script}:3 in <module>",
        f"singa: 2 flushes for to_host at {script}:4 in <module>",
    ]


def test_a_plain_import_leaves_cuda_alone():
    assert torch.device("cuda").type == "cuda"
    assert torch.cuda.device_count.__code__.co_filename == torch.cuda.__file__
    assert "cuda" not in vars(torch.Tensor)
    with pytest.raises(RuntimeError, match="Expected a 'singa' device type for generator"):
        torch.randn(2, device="singa", generator=torch.Generator())
