"""Each pass, by the kernels and bytes that it saves, against the same program with the pass left out."""

import contextlib
import copy
import io

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import assert_like_cpu, assert_same, randn, to_host
from torch import nn

MIB = 2**20


class Run:
    """One call of `program`: its result, its kernels' names, and the memory that it adds at its peak."""

    def __init__(self, program, **config):
        with torch.singa.config(**config), contextlib.redirect_stdout(io.StringIO()):
            torch.singa.synchronize()
            torch.singa.reset_peak_memory_stats()
            start = torch.singa.memory_allocated()
            report = torch.singa.explain(program, html=None)
        self.peak = torch.singa.max_memory_allocated() - start
        self.result, self.flushes = to_host(report.result), report.flushes
        self.details = [k for flush in report.flushes for k in flush["kernels"] if k["name"] != "hand_over"]
        self.kernels = [kernel["name"] for kernel in self.details]


def with_and_without(name, program, **config):
    on, off = Run(program, **config), Run(program, disable=[name, *config.get("disable", [])])
    assert_same(on.result, off.result, rtol=0, atol=0)
    return on, off


def test_dead_code():
    x = randn(8, 8)
    on, off = with_and_without("dead_code", lambda: [x @ x, x.exp()][1])
    assert (on.kernels, len(off.kernels)) == (["map"], 2)


def test_a_store_that_is_overwritten_is_dead():
    x = randn(8, 8)
    on, off = with_and_without("dead_code", lambda: (x @ x).copy_(x))
    assert (on.kernels, len(off.kernels)) == (["map"], 2)


def test_common_subexpressions():
    x = randn(8, 8)
    on, off = with_and_without("common_subexpressions", lambda: ((x * 2) @ x).sum() + ((x * 2) @ x).amax())
    assert (on.kernels.count("matmul"), off.kernels.count("matmul")) == (1, 2)


def test_a_shared_subexpression_parts_again_when_its_scalars_do():
    def program(device):
        x = randn(8, 8, device=device)
        return [(((x * 2) @ x).sum() + ((x * scale) @ x).amax()).item() for scale in (2, 2, 3, 2)]

    assert_like_cpu(program)


def test_a_product_reads_through_a_copy():
    x = randn(8, 8)
    on, off = with_and_without("copies", lambda: x.t().contiguous() @ x.clone())
    assert (on.kernels, len(off.kernels)) == (["matmul"], 3)


def test_zero_fills_and_copies_vanish_into_their_readers():
    x = randn(8, 8)
    assert Run(lambda: torch.zeros_like(x).add_(x.clone()).clone()).kernels == ["map"]
    assert Run(lambda: (x @ x).clone()).kernels in (["matmul"], ["matmul+map"])


def test_a_chain_with_broadcasts_casts_and_views_is_one_kernel():
    x, row = randn(512, 512), randn(512)
    on, off = with_and_without(
        "fusion", lambda: ((x + row).half().float().t().tanh() * (x > 0)).reshape(64, 8, 512)[1:] - 1
    )
    assert on.kernels == ["map"]
    assert on.peak <= MIB < off.peak


def test_a_chain_fuses_into_its_reduction():
    x = randn(512, 512)
    run = Run(lambda: (x.exp() * x).sum(0))
    assert run.kernels == ["reduce"]
    assert run.peak < MIB / 4


def test_a_broadcast_operand_is_not_computed_for_each_element():
    x, row = randn(64, 64), randn(64)
    assert Run(lambda: x * row.exp()).kernels == ["map", "map"]


def test_results_that_are_kept_share_a_kernel():
    x = randn(64, 64)
    on, off = with_and_without("merge", lambda: [y := x.exp(), y * 2, y.sum(0)])
    assert (on.kernels, len(off.kernels)) == (["reduce"], 3)


@pytest.mark.parametrize(
    ("layer", "sizes", "kind"),
    [
        (nn.Linear(70, 70), (3, 50, 70), "matmul"),
        (nn.Linear(70, 70), (1, 70), "matmul"),
        (nn.Conv2d(20, 20, 1), (2, 20, 9, 9), "conv"),
        (nn.Sequential(nn.Conv2d(20, 20, 3, padding=1), nn.BatchNorm2d(20).eval()), (2, 20, 9, 9), "conv"),
        (nn.Conv2d(20, 20, 3, padding=1, groups=2), (2, 20, 9, 9), "conv"),
        (nn.Conv2d(20, 20, 3, padding=1, groups=20), (2, 20, 9, 9), "conv"),
    ],
)
@torch.no_grad()
def test_bias_activation_and_residual_are_an_epilogue(layer, sizes, kind):
    host = torch.randn(sizes).movedim(1, -1).contiguous().movedim(-1, 1) if kind == "conv" else torch.randn(sizes)
    x, moved = host.to("singa"), copy.deepcopy(layer).to("singa")
    on, off = with_and_without("epilogue", lambda: F.gelu(moved(x)) + x)
    assert (on.kernels[-1], len(on.kernels)) == (f"{kind}+map", len(off.kernels) - 1)
    assert_same(on.result, F.gelu(layer(host)) + host)


def test_batch_norm_takes_its_activation_along_both_ways():
    x, grad, norm = randn(8, 6, 10, 10).requires_grad_(), randn(8, 6, 10, 10), nn.BatchNorm2d(6).to("singa")
    run = Run(lambda: torch.autograd.grad(norm(x).relu(), x, grad))
    over_images = [kernel for kernel in run.details if torch.Size(kernel["shapes"][0]).numel() == x.numel()]
    assert [kernel["name"] for kernel in over_images] == ["reduce", "reduce", "map"]


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.9, "centered": True},
    **{name: {} for name in ["AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "ASGD", "Rprop"]},
}


@pytest.mark.parametrize("style", [{}, {"foreach": False}], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_makes_one_pass_over_each_parameter(name, style):
    options = OPTIMIZERS[name] | style | ({} if name == "Rprop" else {"weight_decay": 0.1})
    counts = []

    def program(device):
        parameters = [randn(sizes, device=device).requires_grad_() for sizes in [(30, 7), (210,), (5, 6, 7)]]
        optimizer = getattr(torch.optim, name)(parameters, lr=0.01, **options)
        for _ in range(7):
            for parameter in parameters:
                parameter.grad = randn(parameter.shape, device=device)
            details = Run(optimizer.step).details
            counts.append(sum(torch.Size(kernel["shapes"][0]).numel() == 210 for kernel in details if kernel["shapes"]))
        return parameters

    assert_like_cpu(program)
    assert counts[1:7] == [3] * 6


NODES, EDGES, WIDTH = 200, 30_000, 32


def softmax_over_edges(scores, target):
    index = target[:, None].expand_as(scores)
    largest = scores.new_zeros(NODES, 2).scatter_reduce_(0, index, scores.detach(), "amax", include_self=False)
    powers = (scores - largest.index_select(0, target)).exp()
    return powers / scores.new_zeros(NODES, 2).scatter_add_(0, index, powers).index_select(0, target)


def attend(h, source, target, _):
    heads = h.view(NODES, 2, -1)
    shares = softmax_over_edges((heads[source] * heads[target]).sum(-1) / WIDTH, target)
    return torch.zeros_like(heads).index_add_(0, target, heads[source] * shares[..., None])


def reduced(kind):
    return lambda h, source, target, weight: torch.zeros_like(h).scatter_reduce_(
        0, target[:, None].expand(EDGES, h.shape[1]), h.index_select(0, source) * weight, kind, include_self=False
    )


MESSAGES = {
    "index_add": lambda h, source, target, weight: torch.zeros_like(h).index_add_(0, target, h[source] * weight),
    "scatter_add": lambda h, source, target, weight: torch.zeros_like(h).scatter_add_(
        0, target[:, None].expand(EDGES, h.shape[1]), (h.index_select(0, source) - h[target]).relu() * weight
    ),
    **{kind: reduced(kind) for kind in ("sum", "mean", "amax", "amin")},
    "attention": attend,
}


@pytest.mark.parametrize("name", MESSAGES)
def test_message_passing_stores_no_row_per_edge(name, strict):
    data = [torch.randn(NODES, 4 * WIDTH), *torch.randint(NODES, (2, EDGES)), torch.rand(EDGES, 1)]

    def program(h, source, target, weight):
        leaves = [h.detach().requires_grad_(), weight.detach().requires_grad_()]
        result = MESSAGES[name](leaves[0], source, target, leaves[1])
        return result, torch.autograd.grad(result.sin().sum(), leaves, materialize_grads=True)

    moved = [tensor.to("singa") for tensor in data]
    on, off = Run(lambda: program(*moved)), Run(lambda: program(*moved), disable="gather_scatter")
    assert 4 * on.peak < EDGES * data[0][0].nbytes <= off.peak
    assert_same(on.result, program(*data), rtol=1e-3, atol=1e-3)


def test_rows_per_edge_stay_unmade_across_a_shape_that_depends_on_data():
    h, weight = randn(NODES, 4 * WIDTH).requires_grad_(), randn(EDGES, 1).requires_grad_()
    source, target = torch.randint(NODES, (2, EDGES)).to("singa")

    def program():
        first = MESSAGES["index_add"](h, source, target, weight)
        # As graph libraries remove self-loops in each layer. The count waits for a sum of floats, and so flushes.
        kept = (source != target) & weight.detach().sum().isfinite()
        second = MESSAGES["index_add"](first, source[kept], target[kept], weight.detach()[kept])
        return torch.autograd.grad(second.sum(), [h, weight])

    on, off = with_and_without("defer", program)
    assert 4 * on.peak < EDGES * h[0].nbytes <= off.peak


def residual_step(read_early=False):
    """A function that does forward and backward, and the bytes of one activation."""
    torch.manual_seed(0)
    blocks = [torchvision.models.resnet.BasicBlock(16, 16) for _ in range(8)]
    model, x = nn.Sequential(*blocks).to("singa"), randn(4, 16, 64, 64)

    def step():
        loss = model(x).square().mean()
        if read_early:
            loss.item(), (loss * 2).item()
        return torch.autograd.grad(loss, list(model.parameters()))

    return step, x.nbytes


def test_images_stay_channels_last_inside():
    step, _ = residual_step()
    on, off = Run(step, disable="fusion"), Run(step, disable=["fusion", "layout"])
    conversions = [sum(k["name"] == "map" and k["ops"] == ["convolution"] for k in run.details) for run in (on, off)]
    assert conversions[0] <= 2 < 32 <= conversions[1]


BETWEEN_CONVOLUTIONS = {
    "cat": lambda a, b: torch.cat([a, b.relu()], 1),
    "padding": lambda a, b: F.pad(a * b, (1, 2) * (a.dim() - 2) + (0, 8)),
    "instance norm": lambda a, b: F.instance_norm(torch.cat([a, b], 1)),
}


@pytest.mark.parametrize("between", BETWEEN_CONVOLUTIONS.values(), ids=BETWEEN_CONVOLUTIONS)
@pytest.mark.parametrize("extent", [(6, 7), (5, 6, 7)], ids=["images", "volumes"])
def test_pieces_and_volumes_stay_channels_last(between, extent):
    x, ones = randn(2, 3, *extent), [1] * len(extent)
    first, last = randn(16, 3, *ones), randn(4, 16, *ones)
    convolve = F.conv2d if len(extent) == 2 else F.conv3d

    def program():
        return convolve(between(convolve(x, first[:8]), convolve(x, first[8:])), last)

    on, off = Run(program, disable="fusion"), Run(program, disable=["fusion", "layout"])
    assert_same(on.result, off.result)
    assert len(on.kernels) <= len(off.kernels) - 3  # two results and one input are not converted


def test_only_the_convolutions_outputs_are_kept_for_backward():
    step, activation = residual_step()
    on, off = with_and_without("recompute", step)
    assert on.peak <= (16 + 7) * activation
    assert off.peak >= 32 * activation


def test_reading_the_loss_early_keeps_the_saving():
    step, activation = residual_step(read_early=True)
    on, off = Run(step), Run(step, disable="defer")
    assert on.peak <= (16 + 8) * activation
    assert off.peak >= 32 * activation
    assert_same(on.result, Run(residual_step()[0]).result, rtol=0, atol=0)


def test_a_deferred_tensor_keeps_its_value_when_its_inputs_change():
    def program(device):
        x = randn(4 * MIB, device=device)
        y = x * 2
        total = y.sum().item()
        assert device == "cpu" or torch.singa.memory_allocated() - start == x.nbytes
        x.zero_()
        return round(total), y

    start = torch.singa.memory_allocated()
    assert_like_cpu(program)


def test_in_place_reuse():
    x = randn(512, 512)
    on, off = with_and_without("in_place", lambda: (x @ x).softmax(1))
    assert (on.peak, off.peak // MIB) == (MIB, 2)


def test_the_memory_schedule_frees_early():
    x = randn(512, 512)

    def program():
        products = [x @ (x + i) for i in range(8)]
        return [product.softmax(1).sum() for product in products]

    peaks = {name: Run(program, schedule=name).peak // MIB for name in ("memory", "serial", "bfs")}
    assert peaks["memory"] <= 3 < 8 <= min(peaks["serial"], peaks["bfs"])


def test_temporaries_share_the_arena():
    x = randn(512, 512)
    on, off = with_and_without("arena", lambda: (x @ x @ x @ x @ x @ x).sum())
    assert (on.flushes[0]["arena_bytes"] // MIB, off.flushes[0]["arena_bytes"]) == (2, 0)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize(("disable", "misses"), [([], 0), (["plan_cache"], 20)])
def test_a_steady_loop_plans_once_under_a_schedule(kind, disable, misses):
    model, data = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to("singa"), randn(110, 4)
    optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    with torch.singa.config(disable=disable):
        for step, x in enumerate(data.split(5)):
            if step == 2:
                torch.singa.reset_stats()
            optimizer.zero_grad()
            loss = model(x).sum()
            loss.backward()
            optimizer.step()
            schedule.step()
            loss.item()
    assert torch.singa.stats()["plan_misses"] == misses
