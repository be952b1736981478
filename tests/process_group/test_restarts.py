"""examples/restartable.py goes on from its checkpoint, after a kill and with another number of ranks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from support import ROOT, assert_same

from torch_singa_distributed._restart import fresh_store

MODES = ["fp32", "fp16", "bf16", "int8", "topk,warmup=5", "threshold,warmup=5", "partial", "diloco:8", "async"]


def train_each(rank, folder, modes, steps):
    import restartable

    return [restartable.train(folder / mode, steps, dist.new_group(pg_options=mode)) for mode in modes]


def test_every_mode_resumes_with_fewer_ranks_and_with_more(tmp_path):
    sent = dict.fromkeys(MODES, 0)
    for size, steps in [(3, 80), (2, 85), (3, 90)]:
        accuracies = run_ranks(train_each, size, tmp_path, MODES, steps)
        assert accuracies[1:] == accuracies[:-1]
        for mode, accuracy in zip(MODES, accuracies[0], strict=True):
            states = torch.load(tmp_path / mode)[-1]
            assert [state["steps"] for state in states] == [steps] * size, mode
            assert accuracy > 0.8 and states[0]["sent_bytes"] > sent[mode], mode
            sent[mode] = states[0]["sent_bytes"]
    (alone := tmp_path / "alone").mkdir()
    run_ranks(train_each, 1, alone, ["fp32"], 90)
    assert_same(torch.load(tmp_path / "fp32")[1], torch.load(alone / "fp32")[1])


# Rank 1 is killed ten steps after the first checkpoint.
SCRIPT = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)
if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    register_optimizer_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 60 else None)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_torchrun_restarts_a_killed_rank_and_the_run_ends_as_if_it_had_not_been(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launch += ["--nproc-per-node=2", "--max-restarts=1", script]
    command = [*launch, ROOT / "examples" / "restartable.py", tmp_path / "killed", "--steps=80"]
    variables = os.environ | {"SINGA_COMM": "int8"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "resuming at step 50" in done.stdout
    run_ranks(train_each, 2, tmp_path, ["int8"], 80)
    assert_same(torch.load(tmp_path / "killed"), torch.load(tmp_path / "int8"), rtol=0, atol=0)


def test_an_attempt_sees_no_key_of_an_earlier_one(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    store = dist.HashStore()
    for size in (3, 2, 4):
        with ThreadPoolExecutor(size) as pool:
            ranks = [pool.submit(fresh_store, store, rank, size, timedelta(seconds=60)) for rank in range(size)]
        assert [rank.result().add("arrivals", 1) for rank in ranks] == list(range(1, size + 1))
        store.add("tickets", 1)  # of a rank that died before it had an answer
    with pytest.raises(dist.DistStoreError, match="Only 1 of 2 ranks"):
        fresh_store(store, 0, 2, timedelta(seconds=0.05))
