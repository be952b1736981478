"""A rank that meets a bad label puts its next batch in that one's place, and the group goes on."""

import pytest
import torch
import torch.nn.functional as F
from ranks import run_ranks
from support import assert_same, to_host
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import torch_singa_distributed as singa

STEPS = 5
CLASSES = 3


class TwoHeads(nn.Module):
    """The second head's gradients fill the first bucket, and do not depend on the labels."""

    def __init__(self, features):
        super().__init__()
        self.features = features
        self.table = nn.Embedding(9, 6, sparse="sparse" in features)
        self.trunk = nn.Sequential(nn.Linear(6, 200), nn.BatchNorm1d(200), nn.Tanh())
        self.classes = nn.Linear(200, CLASSES)
        self.second = nn.Linear(200, 4)
        if "unused" in features:
            self.spare = nn.Linear(2, 2)

    def forward(self, rows):
        hidden = self.trunk(self.table(rows))
        if "reentrant" in self.features:  # its inner backward pass flushes, so the outer one stops half way
            return self.classes(hidden), checkpoint(self.second, hidden, use_reentrant=True)
        return self.classes(hidden), self.second(hidden)


def train(rank, features, bad_steps):
    torch.manual_seed(0)
    options = {
        "find_unused_parameters": "unused" in features,
        "gradient_as_bucket_view": "view" in features,
        "static_graph": "static" in features,
    }
    model = DDP(TwoHeads(features).to("singa"), bucket_cap_mb=0.001, **options)
    model.module.table.requires_grad_("frozen" not in features)
    if "hook" in features:
        model.register_comm_hook(None, fp16_compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0 if "sparse" in features else 0.5)
    scaler = torch.amp.GradScaler("singa", growth_interval=2, enabled="scaled" in features)

    def take_step(rows, labels):
        optimizer.zero_grad(set_to_none="view" not in features)
        scores, second = model(rows.to("singa"))
        scaler.scale(F.cross_entropy(scores, labels.to("singa")) + second.square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    for step in range(STEPS):
        torch.manual_seed(10 * step + rank)
        rows, labels = torch.randint(9, (8,)), torch.randint(CLASSES, (8,))
        for _ in range(bad_steps[rank].count(step)):
            with pytest.raises(IndexError, match="nll_loss"):
                take_step(rows, labels + CLASSES)
            assert singa.traffic(model)["steps"] == step
        take_step(rows, labels)
    return to_host(list(model.parameters())), singa.state_dict(model), scaler.get_scale()


def compare_with_good_batches(rank, features):
    expected = train(rank, features, [[], []])
    # DDP makes new buckets for each of the first two steps, and for a static graph's third.
    for bad_steps in ([[0, 0, 3], [3]], [[2], [1, 4]]):
        assert_same(train(rank, features, bad_steps), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "features"),
    [
        *((mode, "") for mode in ["fp32", "fp16", "bf16", "topk:0.1,warmup=2", "threshold,warmup=0", "partial:3"]),
        *((mode, "scaled view") for mode in ["fp32", "topk:0.1,warmup=2", "partial:3"]),
        *((mode, "unused") for mode in ["fp32", "topk:0.1,warmup=2"]),
        *((mode, "reentrant scaled") for mode in ["fp32", "topk:0.1,warmup=2", "partial:3"]),
        ("fp32", "static hook"),
        ("topk:0.1,warmup=2", "static unused frozen"),
        ("fp16", "sparse"),
        ("int8", "scaled view"),
        ("diloco:2", "reentrant scaled"),
    ],
)
def test_a_bad_label_costs_its_rank_one_batch(mode, features):
    run_ranks(compare_with_good_batches, 2, features.split(), mode=mode, seconds=20)


def fail_beside_the_model(rank, schedule):
    model = DDP(nn.Linear(2, 1).to("singa"))
    inputs = torch.full((2,), rank + 1.0, device="singa")
    with torch.singa.config(schedule=schedule):
        if rank == 1:
            scores = torch.ones(300, 300, device="singa")
            for _ in range(20):
                scores = scores @ scores.t() / 300
            metric = inputs[scores.long() + 9]  # no gradient needs it, so a schedule would leave it for last
            with pytest.raises(IndexError):
                model(inputs * 100).backward()
            del metric
        model.zero_grad()
        model(inputs).backward()
    return model.module.weight.grad.tolist()


@pytest.mark.parametrize("schedule", ["memory", "bfs"])
def test_nothing_is_sent_after_an_error_that_no_gradient_depends_on(schedule):
    assert run_ranks(fail_beside_the_model, 2, schedule, seconds=20) == [[[1.5, 1.5]]] * 2


def fail_after_sending(rank):
    model = DDP(nn.Linear(2, 2).to("singa"))
    inputs = torch.ones(2, device="singa", requires_grad=True)
    inputs.register_hook(lambda gradient: gradient[torch.tensor([0, 9 * rank], device="singa")])
    hidden = inputs * 2  # its gradient comes after the model's
    if rank == 0:
        return model(hidden).sum().backward()
    with pytest.raises(IndexError):
        model(hidden).sum().backward()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="out of step with the others"):
            model(inputs)


def test_a_rank_that_fails_after_sending_gradients_refuses_to_go_on():
    run_ranks(fail_after_sending, 2, seconds=20)
