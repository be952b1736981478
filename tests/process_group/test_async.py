"""The parameter server: what each rank sees, and when it waits."""

import dataclasses
import sys
import time

import pytest
import torch
import torch.distributed as dist
from pull_model import RUNS, Run, train_each
from ranks import RankError, outcomes, run_ranks
from support import assert_same, to_host
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import torch_singa_distributed as singa

# Where one rank alone skips a step or leaves a weight unused, the others' optimizers go on, unlike DDP's.
LIKE_DDP = [dataclasses.replace(run, scaled=False, unused=False) for run in RUNS]


@pytest.mark.parametrize(("size", "device"), [(2, "singa"), (3, "cpu")])
def test_async_0_gives_ddps_results(size, device):
    expected = run_ranks(train_each, size, "cpu", "fp32", [dataclasses.replace(r, compiled=None) for r in LIKE_DDP])
    found = run_ranks(train_each, size, device, "async:0", LIKE_DDP, mode="async:0")
    assert_same(found, expected, rtol=0, atol=2e-6)
    assert_same(found[1:], found[:-1], rtol=0, atol=0)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50_000, 4, sparse=True)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh())
        self.head = nn.Linear(6, 1, dtype=torch.float64)

    def forward(self, rows):
        return self.head(self.body(self.table(rows)).double()).square().mean()


def train_mixed(rank, device, style):
    torch.manual_seed(0)
    model = DDP(Mixed().to(device))
    parameters = list(model.parameters())
    optimizers = [torch.optim.SGD(part, lr=0.1) for part in (parameters[:2], parameters[2:])]
    for step in range(4):
        model.zero_grad()
        model(torch.tensor([5, 5, 49_999 - step, 20_000 * rank]).to(device)).backward()
        for optimizer in optimizers if style == "two optimizers" else ():
            optimizer.step()
        for parameter in parameters if style == "by hand" else ():
            parameter.detach().add_(parameter.grad, alpha=-0.1)
    sent = singa.traffic(model)["sent_bytes"]
    if style == "by hand":
        singa.average_parameters(model)
    return to_host(parameters + (list(model.buffers()) if rank == 0 else [])), sent


def train_in_each_style(rank, device):
    return [train_mixed(rank, device, style) for style in ("two optimizers", "by hand")]


@pytest.mark.parametrize("device", ["cpu", "singa"])
def test_async_0_with_rows_buffers_dtypes_and_any_way_to_step(device):
    expected = run_ranks(train_in_each_style, 2, "cpu")
    for styles, references in zip(run_ranks(train_in_each_style, 2, device, mode="async:0"), expected, strict=True):
        for (state, sent), (reference, _) in zip(styles, references, strict=True):
            assert_same(state, reference, rtol=1e-5, atol=1e-5)
            assert sent < 10_000  # the table has 800,000


class Tally(nn.Module):
    """A rank's step adds the number of ranks to its own element, so that on the servers it adds one."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Parameter(torch.zeros(3))
        self.rows = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        self.norm = nn.BatchNorm1d(1)  # DDP would broadcast its buffers, and look for its unused parameters

    def forward(self, rank):
        seen = self.dense.tolist() + self.rows.weight.flatten().tolist()
        return -(self.dense[rank] + self.rows(torch.tensor(rank, device=self.dense.device))[0]), seen


def tally(device="cpu"):
    model = DDP(Tally().to(device), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=dist.get_world_size())

    def step():
        optimizer.zero_grad()
        loss, seen = model(dist.get_rank())
        loss.backward()
        optimizer.step()
        return seen

    return model, step


def run_ahead(rank, device, folder):
    """Rank 0 stops after two steps, until the others have taken all that they may, and for a while longer."""
    model, step = tally(device)
    views = []
    for number in range(12):
        if (rank, number) == (0, 2):
            deadline = time.monotonic() + 30
            while len(list(folder.glob("*-3"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.3)
            ahead = max(int(path.name.split("-")[1]) for path in folder.iterdir()) + 1
        views.append(step())
        if rank > 0:
            (folder / f"{rank}-{number}").touch()
    model.module.norm.running_mean.fill_(rank + 1)
    singa.average_parameters(model)
    final = model.module.dense.tolist() + model.module.rows.weight.flatten().tolist()
    return views, final, model.module.norm.running_mean.item(), ahead if rank == 0 else None


@pytest.mark.parametrize("device", ["cpu", "singa"])
def test_ranks_run_ahead_as_far_as_the_bound_and_no_update_is_lost(device, tmp_path):
    results = run_ranks(run_ahead, 3, device, tmp_path, mode="async:3")
    assert 4 <= results[0][3] <= 6  # rank 0's last step or two may still wait for its next push
    for views, final, buffer, _ in results:
        for number, seen in enumerate(views):
            assert min(seen) >= number - 3 - 1e-4
        assert (final, buffer) == (pytest.approx([12] * 6), 1)


def finish_at_leisure(rank):
    _, step = tally()
    for _ in range(6):
        time.sleep(0.1 * (rank == 0))
        seen = step()
    return min(seen[1:3])


def test_a_rank_that_has_finished_goes_on_serving():
    assert run_ranks(finish_at_leisure, 3, mode="async:8")[0] > 0.99


def leave_early(rank, then):
    _, step = tally()
    for _ in range(20 if rank and then == "step" else 2):
        step()
    if rank:
        dist.barrier()
    sys.exit(1)


@pytest.mark.parametrize(("then", "message"), [("step", "Rank 0 has left after pushing"), ("barrier", "Connection")])
def test_nobody_waits_for_a_rank_that_has_left(then, message):
    _, other = outcomes(leave_early, 2, then, mode="async:2", seconds=150)
    assert isinstance(other, RankError) and message in str(other).split("Traceback")[0], other


def overflow_on_one_rank(rank):
    return train_each(rank, "cpu", "async:0", [Run(scaled=True, unused=True)])


def test_a_rank_that_skips_a_step_keeps_nobody_waiting():
    one, other = run_ranks(overflow_on_one_rank, 2, mode="async:0")
    assert_same(one, other, rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in one[0])


def resume_from_replicas_that_differ(rank):
    model, step = tally()
    step()
    state = singa.state_dict(model)
    model.module.load_state_dict(
        {name: torch.full_like(value, rank) for name, value in model.module.state_dict().items()}
    )
    singa.load_state_dict(model, [state | {"rank": 0, "world_size": 7}])
    return step(), singa.traffic(model)["steps"]


def test_the_servers_restart_from_the_mean_of_the_replicas():
    assert run_ranks(resume_from_replicas_that_differ, 2, mode="async") == [([0.5] * 6, 2)] * 2
