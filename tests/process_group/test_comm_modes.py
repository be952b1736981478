"""Each mode against a serial simulation of its rule, alone and with DDP's features."""

import contextlib
import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from pull_model import FREEZABLE, SHAPES, STEPS, Pull, Run, optimizer_for, train
from ranks import assert_all_raise, run_ranks
from support import assert_same, to_host
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import torch_singa_distributed as singa
from torch_singa_distributed._mode import parse

LOSSY = ["fp16", "bf16", "topk:0.02,warmup=2", "threshold:2.5,warmup=0", "partial:3"]


def narrow_mean(gradients, dtype):
    def rounded(values, like):
        scale = 2.0 ** (15 - math.frexp(like.abs().max())[1])
        return (values * scale).to(dtype).float() / scale

    total = sum(rounded(gradient / len(gradients), gradient) for gradient in gradients)
    return total if len(gradients) == 2 else rounded(total, torch.stack(gradients))


def sparsify(mode, step, gradient, residual, velocity):
    velocity.mul_(mode.momentum).add_(gradient)
    if step < mode.warmup:
        return velocity.clone()
    sizes = residual.add_(velocity).abs()
    if mode.name == "topk":
        sent = torch.zeros(sizes.numel(), dtype=torch.bool)
        count = max(math.ceil(mode.value * sizes.numel()), 128)
        sent[sizes.flatten().argsort(descending=True, stable=True)[:count]] = True
    else:
        sent = sizes >= mode.value
    sent = sent.view_as(sizes)
    values = residual * sent
    residual[sent] = velocity[sent] = 0
    return values


@torch.no_grad()
def simulate(size, text, run):
    mode = parse(text)
    replicas = [[torch.zeros(shape) for shape in SHAPES] for _ in range(size)]
    residuals, velocities = copy.deepcopy(replicas), copy.deepcopy(replicas)
    optimizers = [optimizer_for(weights, text) for weights in replicas]
    for step in range(STEPS):
        batches = [run.batches(rank, step) for rank in range(size)]
        overflows = run.scaled and step == 4
        for i, shape in enumerate(SHAPES):
            used = any(targets[i] is not None for mine in batches for targets in mine)
            local = [
                sum((weights[i] - t[i] for t in mine if t[i] is not None), torch.zeros(shape))
                for weights, mine in zip(replicas, batches, strict=True)
            ]
            if overflows or not used or (step in run.frozen and i in FREEZABLE):
                reduced = [None] * size
            elif mode.name == "partial":
                reduced = local
            elif mode.name in ("fp16", "bf16"):
                reduced = [narrow_mean(local, torch.half if mode.name == "fp16" else torch.bfloat16)] * size
            else:
                if mode.is_sparse:
                    local = [sparsify(mode, step, g, residuals[r][i], velocities[r][i]) for r, g in enumerate(local)]
                reduced = [sum(g / size for g in local)] * size
            for rank in range(size):
                replicas[rank][i].grad = reduced[rank]
                if overflows:
                    residuals[rank][i].zero_(), velocities[rank][i].zero_()
        if mode.name == "partial":
            flats = [torch.cat([w.flatten() for w in weights]) for weights in replicas]
            chunk = slice(*(len(flats[0]) * (step % mode.value + edge) // mode.value for edge in (0, 1)))
            mean = sum(flat[chunk] for flat in flats) / size
            for weights, flat in zip(replicas, flats, strict=True):
                flat[chunk] = mean
                for weight, values in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                    weight.copy_(values.view_as(weight))
        for optimizer in optimizers:
            optimizer.step()
    return replicas


def check(size, device, mode, run):
    # Gloo sums four ranks in an order of its own. All else is the same to the bit.
    tolerance = 1e-6 if mode == "fp32" and size > 2 else 0
    assert_same(run_ranks(train, size, device, mode, run, mode=mode), simulate(size, mode, run), rtol=0, atol=tolerance)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("device", ["cpu", "singa"])
@pytest.mark.parametrize("mode", ["fp32", *LOSSY, "topk:0.05,momentum=0.5,warmup=2", "threshold:0.1,warmup=0"])
def test_a_mode_follows_its_rule(mode, device, size):
    check(size, device, mode, Run())


@pytest.mark.parametrize("device", ["cpu", "singa"])
@pytest.mark.parametrize("mode", ["fp32", *LOSSY])
@pytest.mark.parametrize(
    "run",
    [
        Run(accumulate=True, as_view=True),
        Run(unused=True),
        Run(unused=True, as_view=True, accumulate=True, scaled=True),
        Run(static=True, scaled=True),
    ],
    ids=["no_sync", "unused", "all", "static"],
)
def test_a_mode_follows_its_rule_with_ddps_features(run, mode, device):
    check(2, device, mode, run)


@pytest.mark.parametrize(("mode", "device"), [*zip(["fp32", *LOSSY], ["cpu", "singa"] * 3, strict=True)])
def test_a_mode_follows_its_rule_under_torch_compile(mode, device):
    check(2, device, mode, Run(compiled="singa"))


@pytest.mark.parametrize(("device", "run"), [("cpu", Run(resume_at=1)), ("singa", Run(resume_at=5, scaled=True))])
@pytest.mark.parametrize("mode", [*LOSSY, "topk:0.05,momentum=0.5,warmup=2"])
def test_a_resumed_run_continues_bit_for_bit(mode, device, run):
    check(4, device, mode, run)


@pytest.mark.parametrize(
    ("device", "run"), [("singa", Run(frozen=(0, 1, 2))), ("cpu", Run(frozen=(3, 4), resume_at=4, as_view=True))]
)
@pytest.mark.parametrize("mode", ["fp16", "topk:0.02,warmup=2", "partial:3"])
def test_a_mode_follows_its_rule_with_layers_frozen_for_a_while(mode, device, run):
    check(2, device, mode, run)


def unfreeze_what_ddp_left_out(rank):
    network = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    model = DDP(network)
    optimizer = torch.optim.SGD(network[1].parameters(), lr=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(4):
            if step == 2:
                optimizer.add_param_group({"params": network[0].requires_grad_().parameters()})
            optimizer.zero_grad()
            model(torch.full((2,), rank + 1.0)).backward()
            optimizer.step()
    singa.average_parameters(model)
    return [str(warning.message) for warning in caught], to_host(list(model.parameters()))


def test_a_layer_that_was_frozen_when_wrapped_is_averaged_or_named():
    (messages, one), (_, other) = run_ranks(unfreeze_what_ddp_left_out, 2, mode="partial:2")
    assert not messages
    assert_same(one, other, rtol=0, atol=0)
    for (message,), _ in run_ranks(unfreeze_what_ddp_left_out, 2, mode="topk"):
        assert "0.weight, which was frozen when the model was wrapped" in message


def overflow_beside_optimizers(rank, overflowing):
    """The weights share a bucket. Two optimizers have one each, and the rest are in none."""
    model = DDP(Pull())
    weights = model.module.weights
    optimizers = [torch.optim.SGD([weights[index]], lr=0.25) for index in (1, 4)]
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        targets = Run().batches(rank, step)[0]
        if (rank, step) == (1, 1):
            targets[overflowing].fill_(math.inf)
        scaler.scale(model(targets)).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    return scaler.get_scale(), sorted(singa.state_dict(model).get("residuals", ()))


@pytest.mark.parametrize(("overflowing", "scale"), [(1, 2.0**15), (4, 2.0**15), (2, 2.0**16)])
def test_ranks_skip_the_same_steps_with_several_optimizers(overflowing, scale):
    assert run_ranks(overflow_beside_optimizers, 2, overflowing, mode="partial") == [(scale, [])] * 2


def test_an_overflow_outside_the_optimizers_spares_the_other_residuals():
    for _, residuals in run_ranks(overflow_beside_optimizers, 2, 2, mode="topk,warmup=0"):
        assert residuals == [f"weights.{index}" for index in (0, 1, 3, 4)]


def add_group_with_momentum(rank):
    model = DDP(nn.Linear(2, 1))
    optimizer = torch.optim.SGD([model.module.weight], lr=0.1)
    model(torch.ones(2)).backward()
    optimizer.step()
    optimizer.add_param_group({"params": [model.module.bias], "momentum": 0.9})
    optimizer.step()


def test_a_parameter_group_that_is_added_later_is_checked():
    assert_all_raise(add_group_with_momentum, 2, "SGD would apply it again", mode="topk,momentum=0.9")


class Slope(Pull):
    def forward(self, slopes):
        return sum((weight * slope).sum() for weight, slope in zip(self.weights, slopes, strict=True))


def gradients_of(rank, values, dtype=torch.float32):
    model = DDP(Slope().to(dtype))
    model(values).backward()
    return [p.grad.flatten()[-1].item() for p in model.parameters()]


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_large_and_small_gradients_survive_16_bits(mode):
    values = [7e4, 1e30, -torch.finfo().max, 1e-20, 0.0]
    for found in run_ranks(gradients_of, 3, values, mode=mode):
        assert found == pytest.approx(values, rel=2**-7, abs=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", ["fp16", "topk:1,warmup=0", "partial:1"])
def test_other_dtypes(mode, dtype):
    values = [3.0, -0.5, 64.0, 0.0, 1.25]
    assert run_ranks(gradients_of, 2, values, dtype, mode=mode) == [values] * 2


def train_table(rank, device):
    model = DDP(nn.Embedding(100_000, 4, sparse=True).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.tensor([5, 5, 99_999 - step, rank][: 4 - rank]).to(device)).square().sum().backward()
        assert model.module.weight.grad.is_sparse
        optimizer.step()
    return to_host(model.module.weight), singa.traffic(model) if dist.get_backend() == "singa" else None


@pytest.mark.parametrize(("mode", "device"), [*zip(["fp32", *LOSSY], ["singa", "cpu"] * 3, strict=True)])
def test_sparse_gradients_travel_as_exact_rows(mode, device):
    expected = run_ranks(train_table, 2, "cpu", backend="gloo")[0][0]
    for table, traffic in run_ranks(train_table, 2, device, mode=mode):
        assert_same(table, expected, rtol=1e-6, atol=0)
        assert traffic["sent_bytes"] <= 3 * (8 + 3 * (8 + 16))


def share_sent(rank):
    model = DDP(Pull())
    for step in range(4):
        model(Run().batches(rank, step)[0]).backward()
    traffic = singa.traffic(model)
    assert traffic["dense_bytes"] == 4 * 4 * sum(map(math.prod, SHAPES))
    return traffic["sent_bytes"] / traffic["dense_bytes"]


@pytest.mark.parametrize(
    ("mode", "share"),
    [
        ("fp32", 1),
        ("fp16", 0.5),
        ("topk:0.01,warmup=0", 0.0197),  # 750 + 7 + 120 + 1 + 128 entries of 6 bytes
        ("topk:0.9,warmup=0", 1),
        ("topk:0.01,warmup=2", 0.5099),
        ("partial:4", 0.25),
    ],
)
def test_traffic(mode, share):
    assert run_ranks(share_sent, 2, mode=mode) == pytest.approx([share] * 2, abs=5e-4)


def average_replicas(rank, device):
    model = DDP(nn.Conv2d(3, 5, 2).to(device, memory_format=torch.channels_last))
    with torch.no_grad():
        before = to_host([p.mul_(rank + 1).clone() for p in model.parameters()])
    singa.average_parameters(model)
    return before, to_host(list(model.parameters()))


@pytest.mark.parametrize("device", ["cpu", "singa"])
def test_average_parameters(device):
    (first, one), (_, other) = run_ranks(average_replicas, 2, device, mode="partial:1000")
    assert_same(one, other, rtol=0, atol=0)
    assert_same(one, [1.5 * p for p in first])


def modes_from_code(rank):
    groups = [dist.new_group(), dist.new_group(pg_options="fp32")]
    models = [DDP(nn.Linear(1, 1, bias=False), process_group=group) for group in groups]
    models.append(copy.deepcopy(DDP(nn.Linear(1, 1, bias=False))))
    for model in models:
        model(torch.tensor([1.001])).backward()
    return [model.module.weight.grad.item() for model in models]


def test_subgroups_and_copies_inherit_the_mode_unless_given_one():
    assert run_ranks(modes_from_code, 2, mode="bf16")[0] == pytest.approx([1, 1.001, 1], abs=1e-6)


def uneven_inputs(rank, device, options):
    model = DDP(Pull().to(device))
    optimizer = optimizer_for(model.parameters(), "")
    with model.join(**options):
        for step in range(3 * rank):
            optimizer.zero_grad()
            model([t.to(device) for t in Run().batches(rank, step)[0]]).backward()
            optimizer.step()
    return to_host(list(model.parameters()))


@pytest.mark.parametrize(
    ("mode", "device", "options"),
    [("fp32", "singa", {"divide_by_initial_world_size": False}), ("fp16", "cpu", {}), ("topk:1,warmup=0", "singa", {})],
)
def test_join(mode, device, options):
    expected = run_ranks(uneven_inputs, 2, "cpu", options, backend="gloo")
    assert_same(
        run_ranks(uneven_inputs, 2, device, options, mode=mode), expected, atol=1e-3 if mode == "fp16" else 1e-6
    )


def combine(rank, feature):
    model = DDP(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if feature == "hook":
        model.register_comm_hook(None, fp16_compress_hook)
    if feature == "builtin":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    if feature == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with model.join(divide_by_initial_world_size=False) if feature == "join" else contextlib.nullcontext():
        model(torch.full((2,), 1.0001)).sum().backward()
        optimizer.step()
    return model.module.weight.grad[0, 0].item()


@pytest.mark.parametrize(
    ("mode", "feature", "message"),
    [
        ("fp16", "hook", "fp16 cannot work with another communication hook"),
        ("topk", "builtin", "topk:0.01 cannot work with another communication hook"),
        ("partial", "join", "partial:8 cannot work with join()"),
        ("bf16", "join", "divide_by_initial_world_size=False"),
        ("partial", "zero", "cannot work with ZeroRedundancyOptimizer"),
        ("topk,momentum=0.9", "", "SGD would apply it again"),
        ("int8", "hook", "int8 cannot work with another communication hook"),
        ("async", "hook", "async:8 cannot work with another communication hook"),
        ("async", "zero", "async:8 cannot work with ZeroRedundancyOptimizer"),
        ("diloco", "join", "diloco:100 cannot work with join()"),
    ],
)
def test_what_cannot_work_is_refused_by_name(mode, feature, message):
    assert_all_raise(combine, 2, message, feature, mode=mode)


def test_the_exact_mode_leaves_room_for_the_users_hook():
    assert run_ranks(combine, 2, "hook") == [1.0, 1.0]


def train_without_ddp(rank):
    with pytest.warns(UserWarning, match="fp16 applies only to DistributedDataParallel"):
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()


def test_a_lossy_mode_with_no_ddp_warns():
    run_ranks(train_without_ddp, 2, mode="fp16")


def load_wrong_states(rank):
    model = DDP(nn.Linear(3, 2))
    # As version 1 is written. Later releases must keep reading it.
    good = {"version": 1, "mode": "topk", "rank": rank, "world_size": 2, "steps": 40, "sent_bytes": 7, "dense_bytes": 9}
    good |= {"residuals": {"weight": torch.arange(6.0).view(2, 3)}, "velocities": {}}
    singa.load_state_dict(model, good)
    for change, message in [
        ({"version": 2}, "version 2"),
        ({"mode": "partial"}, "saved with mode 'partial'"),
        ({"rank": 1 - rank}, "saved with rank"),
        ({"world_size": 4}, "saved with world_size 4"),
        ({"steps": None}, "damaged"),
        ({"velocities": None}, "damaged"),
        ({"residuals": {"other": torch.ones(1)}}, "does not train"),
        ({"velocities": {"bias": torch.ones(3)}}, r"sizes \[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            singa.load_state_dict(model, good | {"sent_bytes": 0, "residuals": {}} | change)
        assert_same(singa.state_dict(model), good)
    with pytest.raises(ValueError, match="no version"):
        singa.load_state_dict(model, model.state_dict())
    with pytest.raises(TypeError, match="got Linear"):
        singa.traffic(model.module)
    with pytest.raises(ValueError, match="not a singa one"):
        singa.traffic(DDP(nn.Linear(1, 1), process_group=dist.new_group(backend="gloo")))


def test_a_state_that_does_not_fit_changes_nothing():
    run_ranks(load_wrong_states, 2, mode="topk")


@pytest.mark.parametrize(
    "text",
    [
        "fp8",
        "fp16:1",
        "fp16,warmup=1",
        "topk:",
        "topk:0",
        "topk:nan",
        "topk:1%",
        "threshold:inf",
        "threshold:-1",
        "partial:0",
        "partial:2.5",
        "topk,warmup=-1",
        "topk,momentum=1",
        "topk,warmup=1,warmup=2",
        "topk,",
        "int8:4",
        "async:-1",
        "async:0.5",
        "diloco:0",
        "diloco,bits=2",
        "diloco,fragments=0",
        "diloco,outer_lr=0",
        "diloco,outer_momentum=1",
        "diloco,warmup=1",
    ],
)
def test_wrong_texts(text):
    with pytest.raises(ValueError):
        parse(text)


def test_case_and_spaces_do_not_matter():
    assert (
        parse(" Top K : 1E-2 , Momentum = .9") == parse("topk,momentum=0.9") == parse(str(parse("topk,momentum=0.9")))
    )
    assert parse("") == parse("FP32")
    assert parse(" DiLoCo : 100 , Bits = 8") == parse("diloco,bits=8") == parse(str(parse("diloco,bits=8")))
    assert parse("'Async '") == parse("async:8")
