"""Sharded tables against `nn`'s in one process, which takes all the ranks' batches."""

import contextlib
import copy
import math
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run_ranks
from support import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP

import torch_singa_distributed as singa

ROWS, WIDTH, STEPS, RATE = 23, 4, 4, 0.25
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}


@dataclass
class Case:
    kind: str = "Embedding"
    options: dict = field(default_factory=dict)
    optimizer: str = "sgd"
    wrapped: bool = True
    batches: int = 1  # in a step, of which all but the last are under no_sync
    idle: tuple[int, int] | None = None  # a rank and a step in which it does not use the table
    overflow: tuple[int, int] | None = None  # under a GradScaler
    compiled: bool = False
    is_linear: bool = False  # the table's gradient depends on no weight


CASES = [
    Case(),
    Case(options={"padding_idx": -2, "scale_grad_by_freq": True}, optimizer="adagrad", batches=2),
    Case(options={"max_norm": 1.5}, idle=(1, 2)),
    Case("EmbeddingBag", {"mode": "sum", "include_last_offset": True}, "adagrad", overflow=(1, 1)),
    Case("EmbeddingBag", {"mode": "mean", "padding_idx": 3}, compiled=True),
    Case("EmbeddingBag", {"mode": "max"}),
    Case(optimizer="adagrad", wrapped=False, is_linear=True),
]


class Network(nn.Module):
    def __init__(self, case, table):
        super().__init__()
        self.case, self.table, self.head = case, table, nn.Parameter(torch.linspace(-1, 1, WIDTH))

    def forward(self, rows, weights, uses_table):
        if not uses_table:
            return self.head.square().sum()
        if self.case.kind == "Embedding":
            vectors = self.table(rows.view(2, -1)) * weights.view(2, -1, 1)
        elif self.table.mode == "sum":
            vectors = self.table(rows, rows.new_tensor([0, 5, 5, 8]), weights)
        else:
            vectors = self.table(rows.view(2, -1))
        return vectors.sum() + self.head.square().sum() if self.case.is_linear else (vectors * self.head).sin().sum()


def initial_rows():
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(1))


def batch(case, rank, step, number, device="cpu"):
    generator = torch.Generator().manual_seed(100 * step + 10 * rank + number)
    rows, weights = torch.randint(ROWS, (8,), generator=generator), torch.rand(8, generator=generator)
    if case.overflow == (rank, step):
        weights[0] = math.inf
    return rows.to(device), weights.to(device), case.idle != (rank, step)


def train_alone(case, sizes):
    """`sizes` has the number of ranks in each step."""
    model = Network(case, getattr(nn, case.kind).from_pretrained(initial_rows(), freeze=False, **case.options))
    optimizers = [OPTIMIZERS[case.optimizer](model.table.parameters(), RATE), torch.optim.SGD([model.head], RATE)]
    for step, size in enumerate(sizes):
        model.zero_grad()
        for rank in range(size):
            for number in range(case.batches):
                (model(*batch(case, rank, step, number)) / size).backward()
        for optimizer in optimizers if not case.overflow or step != case.overflow[1] else ():
            optimizer.step()
    return model.table.weight.detach(), model.head.detach()


def sharded(case, device="cpu", group=None):
    table = getattr(singa, f"Sharded{case.kind}").from_pretrained(
        initial_rows(), freeze=False, optimizer=case.optimizer, lr=RATE, process_group=group, **case.options
    )
    network = Network(case, table).to(device)
    return DDP(network, process_group=group) if case.wrapped else network


def train(case, model, steps, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    scaler = torch.amp.GradScaler(device, enabled=case.overflow is not None)
    forward = torch.compile(model, backend="singa") if case.compiled else model
    for step in steps:
        optimizer.zero_grad()
        for number in range(case.batches):
            with model.no_sync() if number < case.batches - 1 else contextlib.nullcontext():
                scaler.scale(forward(*batch(case, dist.get_rank(), step, number, device))).backward()
        scaler.step(optimizer)
        scaler.update()
    network = model.module if case.wrapped else model
    return network.table.weight.full_tensor(), network.head.detach().cpu()


def train_each_case(rank, device, cases):
    return [train(case, sharded(case, device), range(STEPS), device) for case in cases]


@pytest.mark.parametrize(("size", "device", "mode"), [(3, "cpu", "fp32"), (2, "singa", "fp32"), (2, "cpu", "async:0")])
def test_a_sharded_table_gives_one_processs_results(size, device, mode):
    # In async, an overflow skips the dense step of its own rank only.
    cases = [case for case in CASES if mode == "fp32" or not (case.overflow or case.compiled)]
    expected = [train_alone(case, [size] * STEPS) for case in cases]
    assert_same(run_ranks(train_each_case, size, device, cases, mode=mode), [expected] * size, rtol=1e-5, atol=1e-5)


def train_in_each_mode(rank, case):
    modes = ["fp16", "bf16", "int8", "topk", "threshold", "partial", "diloco:2", "async:2"]
    return [train(case, sharded(case, group=dist.new_group(pg_options=mode)), range(STEPS))[0] for mode in modes]


def test_a_table_gets_every_update_in_every_mode():
    case = Case(is_linear=True, idle=(0, 1))
    for tables in run_ranks(train_in_each_mode, 2, case):
        assert_same(tables, [train_alone(case, [2] * STEPS)[0]] * 8, rtol=1e-6, atol=1e-6)


def resume_and_save(rank, case, step, folder):
    model = sharded(case)
    if step == 1:
        dcp.load(state := get_model_state_dict(model), checkpoint_id=folder / "0")
        set_model_state_dict(model, state)
    if step == 2:
        dcp.load(state := model.module.state_dict(), checkpoint_id=folder / "1")
        model.module.load_state_dict(state)
    weights = train(case, model, [step])
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / str(step))
    return weights


def test_a_checkpoint_loads_at_other_world_sizes(tmp_path):
    case, sizes = Case(optimizer="adagrad"), [3, 2, 4]
    for step, size in enumerate(sizes):
        found = run_ranks(resume_and_save, size, case, step, tmp_path)
        assert_same(found, [train_alone(case, sizes[: step + 1])] * size, rtol=1e-5, atol=1e-5)


def make_tables(rank):
    large = singa.ShardedEmbedding(100_001, 8, padding_idx=7)
    large(torch.tensor([0, 100_000] * 5000)).sum().backward()
    tiny = singa.ShardedEmbedding(1, 2, lr=0)  # some ranks own no row
    tiny(torch.zeros(0, dtype=torch.int32)).sum().backward()
    weights = [table.weight for table in (large, tiny)]
    with torch.no_grad():  # one rank may evaluate by itself
        alone = large(torch.tensor([99_999])) if rank == 0 else None
    return [weight.full_tensor() for weight in weights], len(weights[0].to_local()), singa.traffic(large), alone


def test_the_rows_are_spread_and_start_alike_at_any_size_and_only_distinct_ones_travel():
    ((expected, *_),) = run_ranks(make_tables, 1)
    found = run_ranks(make_tables, 4)
    for tables, held, traffic, _ in found:
        assert_same(tables, expected)
        assert held <= 25_001 and traffic["steps"] == 1 and 0 < traffic["sent_bytes"] < 1000
    assert_same(found[0][3][0], expected[0][99_999], rtol=0, atol=0)
    assert not expected[0][7].any() and expected[0][8:-1].std() == pytest.approx(1, abs=0.01)


def misuse(rank):
    table = singa.ShardedEmbedding(5, 2, optimizer=" Adagrad ")
    own = table.state_dict()
    dist.all_gather_object(states := [None, None], own)
    model = DDP(nn.Sequential(table, nn.Linear(2, 1)))
    gloo = dist.new_group(backend="gloo")
    for error, message, attempt in [
        (IndexError, "index 5 is out of range for 5 rows", lambda: table(torch.tensor([1, 5]))),
        (IndexError, "index -1", lambda: table(torch.tensor([-1]))),
        (TypeError, "indices are torch.float32", lambda: table(torch.ones(1))),
        (TypeError, "cannot be copied", lambda: copy.deepcopy(table)),
        (RuntimeError, "another rank's rows", lambda: table.load_state_dict(states[1 - rank])),
        (RuntimeError, r"sizes \[5, 2\]", lambda: table.load_state_dict(own | {"weight": torch.ones(4, 2)})),
        (RuntimeError, "sharded table cannot work with join", lambda: model.join()),
        (ValueError, "'sgd' or 'adagrad'", lambda: singa.ShardedEmbedding(5, 2, optimizer="adam")),
        (ValueError, "lr is -1", lambda: singa.ShardedEmbedding(5, 2, lr=-1)),
        (ValueError, "padding_idx is 5", lambda: singa.ShardedEmbedding(5, 2, 5)),
        (ValueError, "mode is 'all'", lambda: singa.ShardedEmbeddingBag(5, 2, mode="all")),
        (ValueError, "needs a singa process group", lambda: singa.ShardedEmbedding(5, 2, process_group=gloo)),
        (ValueError, "something else in its place", lambda: singa.ShardedEmbedding(5 + rank, 2)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    table.load_state_dict({"weight": torch.ones(5, 2), "square_sums": torch.zeros(5, 2)})
    model(torch.tensor([4 * rank])).sum().backward()
    return table.requires_grad_(False)(torch.tensor([2])).tolist()


def test_misuse_is_named_and_leaves_the_table_working():
    assert run_ranks(misuse, 2) == [[[1, 1]]] * 2
