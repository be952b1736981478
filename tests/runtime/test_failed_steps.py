"""A training step that fails costs that step, and leaves no parameter half updated."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, randn
from torch import nn

MIB = 2**20
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "foreach": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01, foreach=True),
}


@contextlib.contextmanager
def room_for(size):
    limit = torch.singa.memory_allocated() + size
    torch.singa.set_per_process_memory_fraction(limit / torch.singa.mem_get_info()[1])
    try:
        yield
    finally:
        torch.singa.set_per_process_memory_fraction(1.0)


def by_hand(parameters):
    parameters = list(parameters)

    class Descent:
        def zero_grad(self):
            for parameter in parameters:
                parameter.grad = None

        @torch.no_grad()
        def step(self):
            for parameter in parameters:
                parameter -= 0.1 * parameter.grad

    return Descent()


def steps_with_a_bad_label(device, make_optimizer, bad_step, finish, steps=6):
    """`finish(loss, optimizer)` ends each step. The second head's labels are always good."""
    torch.manual_seed(0)
    heads = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)]).to(device)
    optimizer, failed = make_optimizer(heads.parameters()), []
    for step in range(steps):
        x = randn(2, 5, device=device)
        labels = [torch.tensor([0, label]).to(device) for label in (3 if step == bad_step else 1, 2)]
        optimizer.zero_grad()
        try:
            finish(sum(F.cross_entropy(head(x), y) for head, y in zip(heads, labels, strict=True)), optimizer)
        except IndexError:
            failed.append(step)
    return failed, list(heads.parameters())


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("make_optimizer", [*OPTIMIZERS.values(), by_hand], ids=[*OPTIMIZERS, "by_hand"])
def test_a_bad_label_costs_one_step_when_the_loss_is_never_read(make_optimizer, bad_step):
    def program(device):
        total = torch.zeros((), device=device)

        def finish(loss, optimizer):
            loss.backward()
            optimizer.step()
            total.add_(loss.detach())

        return steps_with_a_bad_label(device, make_optimizer, bad_step, finish, 40)

    (failed, parameters), (_, expected) = program("singa"), program("cpu")
    if make_optimizer is by_hand:
        with pytest.raises(IndexError):
            torch.singa.synchronize()
    assert failed == ([] if make_optimizer is by_hand else [bad_step + 1])
    assert_same(parameters, expected)


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("way", ["plain", "clipped", "fused"])
def test_a_bad_label_costs_one_step_with_a_grad_scaler(way, bad_step):
    def program(device):
        scaler = torch.amp.GradScaler(device)

        def finish(loss, optimizer):
            scaler.scale(loss).backward()
            if way == "clipped":
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5).item()
            scaler.step(optimizer)
            scaler.update()

        result = steps_with_a_bad_label(
            device, lambda p: torch.optim.SGD(p, 0.1, fused=way == "fused"), bad_step, finish
        )
        return result, scaler.get_scale()

    assert_same(program("singa"), program("cpu"))


@pytest.mark.parametrize(
    "make_optimizer", [*OPTIMIZERS.values(), torch.optim.Adam, by_hand], ids=[*OPTIMIZERS, "adam", "by_hand"]
)
def test_a_step_that_runs_out_of_memory_updates_all_parameters_or_none(make_optimizer):
    x, outcomes = randn(64, 256), set()
    for room in range(MIB // 8, 6 * MIB, MIB // 4):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(5))).to("singa")
        before = [parameter.detach().cpu() for parameter in model.parameters()]
        optimizer = make_optimizer(model.parameters())
        try:
            with room_for(room):
                model(x).square().sum().backward()
                optimizer.step()
                torch.singa.synchronize()
        except torch.OutOfMemoryError:
            raised = True
        else:
            raised = False
        changed = {not torch.equal(now.cpu(), old) for now, old in zip(model.parameters(), before, strict=True)}
        assert changed == {not raised}, room
        outcomes.add(raised)

        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert outcomes == {True, False}


def test_a_step_before_an_unrelated_failure_is_kept():
    weight = torch.ones(3, device="singa", requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.25)

    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    step()
    randn(2)[torch.tensor([5], device="singa")]
    step()
    with pytest.raises(IndexError):
        torch.singa.synchronize()
    assert weight.tolist() == [0.75] * 3


def test_fallbacks_results_keep_to_the_memory_limit():
    x, kept = randn(MIB), []
    with room_for(10 * MIB), pytest.raises(torch.OutOfMemoryError):
        start = torch.singa.memory_allocated()
        for _ in range(5):
            kept.append(x.erfinv())
            torch.singa.synchronize()
    with room_for(MIB), pytest.raises(torch.OutOfMemoryError):
        x.view(-1, 64).unique(dim=0)
    assert torch.singa.memory_allocated() - start <= 10 * MIB
