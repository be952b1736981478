"""int8 against a serial simulation of its rule. Its blocks have the same owners in any buckets."""

import pytest
import torch
import torch.distributed as dist
from pull_model import FREEZABLE, RUNS, SHAPES, STEPS, Pull, optimizer_for, train_each
from ranks import run_ranks
from support import assert_same
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import torch_singa_distributed as singa
from torch_singa_distributed import _quantize


def as_blocks(tensor):
    return nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % 256)).view(-1, 256)


def quantized(blocks):
    scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo().tiny)
    return (blocks * (1 / scales)).round(), scales


def int8_mean(gradients, residuals, owners):
    size = len(gradients)
    is_own = [(owners == rank)[:, None] for rank in range(size)]
    sums = sum(gradient * own for gradient, own in zip(gradients, is_own, strict=True))
    for gradient, residual, own in zip(gradients, residuals, is_own, strict=True):
        sent = torch.mul(*quantized(residual + gradient))
        residual.copy_(residual.where(own, residual + gradient - sent))
        sums += sent * ~own
    sums += sum(residual * own for residual, own in zip(residuals, is_own, strict=True))
    levels, scales = quantized(sums)
    for residual, own in zip(residuals, is_own, strict=True):
        residual.copy_(residual.where(~own, sums - levels * scales))
    return levels * (scales * (1 / size))


@torch.no_grad()
def simulate(size, run):
    weights = [torch.zeros(shape) for shape in SHAPES]
    residuals = [[as_blocks(weight).clone() for _ in range(size)] for weight in weights]
    counts = [len(as_blocks(weight)) for weight in weights]
    owners = (torch.arange(sum(counts)) // (sum(counts) // (2 * size)) % size).split(counts)
    optimizer = optimizer_for(weights, "int8")
    for step in range(STEPS):
        local = [run.gradients(rank, step, weights) for rank in range(size)]
        for i, weight in enumerate(weights):
            weight.grad = None
            if run.scaled and step == 4:
                torch._foreach_zero_(residuals[i])
            elif any(mine[i] is not None for mine in local) and not (step in run.frozen and i in FREEZABLE):
                terms = [as_blocks(torch.zeros_like(weight) if mine[i] is None else mine[i]) for mine in local]
                weight.grad = int8_mean(terms, residuals[i], owners[i]).flatten()[: weight.numel()].view_as(weight)
        optimizer.step()
    return weights


@pytest.mark.parametrize(("size", "device"), [(2, "singa"), (3, "cpu")])
def test_int8_follows_its_rule(size, device):
    expected = [simulate(size, run) for run in RUNS]
    assert_same(run_ranks(train_each, size, device, "int8", RUNS, mode="int8"), [expected] * size, rtol=0, atol=0)


class Slope(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count))

    def forward(self, slope):
        return (self.weight * slope).sum()


def sum_constant_gradients(rank):
    _quantize._CHUNK_BLOCKS = 16  # so that a small model travels in several chunks
    model, slope = DDP(Slope(60_000)), torch.randn(60_000, generator=torch.Generator().manual_seed(rank))
    slope[::256] = 1000  # beside it, the others round to zero
    total = torch.zeros(60_000, dtype=torch.float64)
    for _ in range(20):
        model.zero_grad()
        model(slope).backward()
        total += model.module.weight.grad
    state, traffic = singa.state_dict(model), singa.traffic(model)
    dist.all_gather_object(states := [None] * dist.get_world_size(), state)
    return slope, total, states, traffic["sent_bytes"] / traffic["dense_bytes"]


def load_residuals(rank, states):
    model = DDP(Slope(60_000))
    singa.load_state_dict(model, states[::-1])
    return singa.state_dict(model)


def test_int8_loses_nothing_in_a_quarter_of_the_bytes_even_when_the_ranks_change():
    slopes, (total, *_), (states, *_), shares = zip(*run_ranks(sum_constant_gradients, 5, mode="int8"), strict=True)
    assert shares == pytest.approx([0.254] * 5, rel=0.05)
    resumed = run_ranks(load_residuals, 2, states, mode="int8")
    assert [(state["rank"], state["steps"]) for state in resumed] == [(0, 20), (1, 20)]
    for saved in (states, resumed):
        owed = sum(state["residuals"]["weight"] for state in saved) / len(saved)
        assert_same(total + owed, 20 * torch.stack(slopes).double().mean(0), rtol=1e-6, atol=1e-4)


def uneven_inputs(rank):
    model = DDP(Pull().to(torch.bfloat16))
    with model.join():
        for _ in range(2 * rank):
            model.zero_grad()
            model([torch.full(shape, -127.0) for shape in SHAPES]).backward()
    return model.module.weights[0].grad.unique().tolist() if rank else None


def test_int8_with_join_and_16_bit_parameters():
    assert run_ranks(uneven_inputs, 2, mode="int8") == [None, [63.5]]
