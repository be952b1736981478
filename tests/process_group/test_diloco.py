"""diloco against a serial simulation of its rule, and across checkpoints."""

import copy

import pytest
import torch
import torch.distributed as dist
from pull_model import FREEZABLE, RUNS, SHAPES, STEPS, Pull, Run, optimizer_for, train_each
from ranks import assert_all_raise, run_ranks
from support import assert_same, to_host
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parameters_to_vector

import torch_singa_distributed as singa
from torch_singa_distributed._mode import parse


@torch.no_grad()
def simulate(size, text, run):
    """The rule of Streaming DiLoCo, with exact differences."""
    mode, counts = parse(text), [torch.Size(shape).numel() for shape in SHAPES]
    replicas, outer, velocity = torch.zeros(size, sum(counts)), torch.zeros(sum(counts)), torch.zeros(sum(counts))
    weights = [[w.view(shape) for w, shape in zip(flat.split(counts), SHAPES, strict=True)] for flat in replicas]
    optimizers = [optimizer_for(mine, text) for mine in weights]
    period, fragment, correction = mode.value // mode.fragments, slice(0), 0
    for step in range(STEPS):
        frozen = [step in run.frozen and i in FREEZABLE for i in range(len(SHAPES))]
        for rank, mine in enumerate(weights):
            for weight, gradient, is_frozen in zip(mine, run.gradients(rank, step, mine), frozen, strict=True):
                weight.grad = None if is_frozen or (run.scaled and (rank, step) == (1, 4)) else gradient
        if (step + 1) % period == 0:
            replicas[:, fragment] += correction
            turn = step // period % mode.fragments
            fragment = slice(*(len(outer) * edge // mode.fragments for edge in (turn, turn + 1)))
            moves = ~torch.tensor(frozen).repeat_interleave(torch.tensor(counts))[fragment]
            progress = replicas[:, fragment].mean(0) - outer[fragment]
            velocity[fragment] = (mode.outer_momentum * velocity[fragment] + progress) * moves
            outer[fragment] += (mode.outer_lr * (progress + mode.outer_momentum * velocity[fragment])).where(
                moves, progress
            )
            correction = outer[fragment] - replicas[:, fragment]
        for optimizer in optimizers:
            optimizer.step()
    return weights


@pytest.mark.parametrize(
    ("size", "device", "mode", "level"),
    [
        (2, "singa", "diloco:2,fragments=2,bits=8,outer_lr=0.5,outer_momentum=0.75", 1 / 127),
        (3, "cpu", "diloco:4,fragments=2,bits=8", 1 / 127),
        (2, "cpu", "diloco:3,fragments=3,bits=4", 1 / 7),
    ],
)
def test_diloco_follows_its_rule_but_for_rounding(size, device, mode, level):
    """`level` is one step of the code, as a share of a block's largest difference. The error is in proportion."""
    runs = [*RUNS, Run(resume_at=3), Run(resume_at=4)]
    found = run_ranks(train_each, size, device, mode, runs, mode=mode)
    for run, *replicas in zip(runs, *found, strict=True):
        for replica, expected in zip(replicas, simulate(size, mode, run), strict=True):
            difference = parameters_to_vector(replica) - parameters_to_vector(expected)
            assert difference.norm() < 1.25 * level * parameters_to_vector(expected).norm(), run
    for results in found:  # a resumed run continues bit for bit
        assert_same(results[-2:], [results[0]] * 2, rtol=0, atol=0)


def take_steps(model, rank, steps, lr=0.25):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for step in range(steps):
        optimizer.zero_grad()
        model(Run().batches(rank, step)[0]).backward()
        optimizer.step()
    return to_host(parameters_to_vector(model.parameters()))


def count_bytes_and_save(rank):
    model = DDP(Pull())
    take_steps(model, rank, 20)
    return model.module.state_dict(), singa.state_dict(model)


def resume(rank, weights, states):
    model = DDP(Pull())
    model.module.load_state_dict(weights)
    singa.load_state_dict(model, states)
    return singa.state_dict(model), take_steps(model, rank, 100, lr=0)


def test_dilocos_traffic_does_not_grow_and_other_ranks_resume_it():
    mode = "diloco:10,fragments=2,outer_momentum=0"
    weights, states = zip(*run_ranks(count_bytes_and_save, 5, mode=mode), strict=True)
    for state in states:
        assert state["dense_bytes"] / state["sent_bytes"] == pytest.approx(10 * 1024 / 132, rel=0.1)
    (one, first), (other, second) = run_ranks(resume, 2, weights[0], states, mode=mode)
    assert (one["steps"], other["rank"], other["world_size"]) == (20, 1, 2)
    assert_same(other["outer_parameters"], states[0]["outer_parameters"], rtol=0, atol=0)
    assert_same(first, second, atol=1e-6)  # with no more progress, error feedback brings the replicas together
    assert first.norm() > 50


def replace_weights(rank):
    """Neither is progress for the outer optimizer: replicas that start apart, or a return to earlier weights."""
    model = DDP(Pull())
    saved = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(rank)
    met = take_steps(model, rank, 8, lr=0)
    take_steps(model, rank, 5)
    model.load_state_dict(saved)
    return met.unique().tolist(), take_steps(model, rank, 8, lr=0).unique().tolist()


def test_weights_that_are_loaded_start_the_outer_optimizer_afresh():
    assert run_ranks(replace_weights, 2, mode="diloco:2") == [([0.5], [0.0])] * 2


def resume_at_different_steps(rank):
    model = DDP(nn.Linear(2, 2))
    singa.load_state_dict(model, singa.state_dict(model) | {"steps": rank})
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    dist.barrier()


def test_ranks_at_different_steps_are_refused():
    assert_all_raise(resume_at_different_steps, 2, "at steps [1, 2]", mode="diloco:1")
