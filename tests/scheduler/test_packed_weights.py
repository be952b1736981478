"""Weights that are kept as the kernels want them. Their padding shows in the memory count, which tells when."""

import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, assert_tests_pass, randn, thread_count

CALLS = 5


def convolution(**options):
    return lambda x, w, b: F.conv2d(x, w, b, **options).relu()


# The function, and the sizes of its input and its weight. No number of filters fills its last panel.
LAYERS = {
    "short_batch": (F.linear, (24, 1100), (235, 1100)),
    "five_rows": (F.linear, (5, 700), (331, 700)),
    "long_batch": (F.linear, (301, 1700), (171, 1700)),
    "split_depth": (F.linear, (7, 20_000), (63, 20_000)),
    "by_columns": (lambda x, w, b: x @ w + b[0], (50, 203), (203, 203)),
    "pointwise": (convolution(), (1, 90, 14, 14), (203, 90, 1, 1)),
    "strided": (convolution(stride=2, padding=1), (2, 300, 9, 9), (123, 300, 3, 3)),
    "stem": (convolution(stride=2, padding=3), (1, 3, 40, 40), (59, 3, 7, 7)),
    "column_filter": (convolution(padding=(2, 0)), (1, 40, 20, 20), (23, 40, 5, 1)),
    "winograd": (convolution(padding=1), (2, 40, 20, 20), (75, 40, 3, 3)),
    "depthwise": (convolution(padding=2, groups=75), (1, 75, 28, 28), (75, 1, 5, 5)),
}


def allocated():
    torch.singa.synchronize()
    return torch.singa.memory_allocated()


def packed(name="short_batch"):
    """A function that applies the layer, its input and its weight, which has been packed."""
    function, input_sizes, weight_sizes = LAYERS[name]
    x, weight, bias = randn(*input_sizes), randn(*weight_sizes), randn(weight_sizes[0])
    before = allocated()
    for _ in range(CALLS):
        function(x, weight, bias).cpu()
    assert allocated() > before
    return lambda x, weight: function(x, weight, bias.to(x.device)), x, weight


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_every_call_gives_the_same_bits(name, is_channels_last, threads):
    function, input_sizes, weight_sizes = LAYERS[name]
    host = torch.randn(input_sizes), torch.randn(weight_sizes) / weight_sizes[1] ** 0.5, torch.randn(weight_sizes[0])
    x, weight, bias = (tensor.to("singa") for tensor in host)
    if is_channels_last and weight.dim() == 4:
        weight = weight.contiguous(memory_format=torch.channels_last)
    before = allocated()
    with thread_count(threads):
        first, *later = (function(x, weight, bias).cpu() for _ in range(CALLS))
    assert before < allocated() <= before + max(weight.nbytes / 8, 192 << 10)
    assert_same(first, function(*host), atol=1e-4)
    assert_same(later, [first] * len(later), rtol=0, atol=0)
    assert torch.equal(weight.cpu(), host[1])
    assert allocated() == before


WRITES = {
    "in_place": lambda w: w.mul_(2),
    "row": lambda w: w[3].zero_(),
    "data": lambda w: w.data.t()[5].add_(1),
    "upload": lambda w: w.copy_(torch.ones(w.shape)),
    "other_dtype": lambda w: w.view(torch.int32)[1].zero_(),
    "index": lambda w: w.index_add_(0, torch.tensor([2]).to(w.device), w[:1].clone()),
    "fallback": lambda w: w.clamp_(-0.5, 0.5).erfinv_(),
    "numpy": lambda w: w.numpy()[7].fill(3),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_seen_at_the_next_call(write):
    layer, x, weight = packed()
    write(expected := weight.clone().cpu())
    for _ in range(10 * CALLS):  # it waits longer before it is packed again
        layer(x, weight).cpu()
    write(weight)
    for _ in range(CALLS):
        assert_same(layer(x, weight), layer(x.cpu(), expected), atol=1e-3)


def test_memory_that_numpy_shares_stays_plain():
    layer, x, weight = packed()
    array = weight.numpy()
    for _ in range(20 * CALLS):
        layer(x, weight).cpu()
    array[:] = 0
    assert_same(layer(x, weight), layer(x.cpu(), torch.zeros(weight.shape)))


OTHER_READS = {
    "one_row": lambda x, w: F.linear(x[:1], w),
    "transposed": lambda x, w: F.linear(x, w) @ w,
    "slice": lambda x, w: F.linear(x, w[1:]),
    "both_operands": lambda x, w: F.linear(w, w),
    "epilogue": lambda x, w: F.linear(x, w) * w[:, 0],
    "gather": lambda x, w: w[torch.tensor([5, 200])],
}


@pytest.mark.parametrize("read", OTHER_READS.values(), ids=OTHER_READS)
def test_other_reads_see_the_plain_weight(read):
    _, x, weight = packed()
    assert_same(read(x, weight), read(x.cpu(), weight.cpu()), atol=1e-2)


def test_a_plan_for_whole_weights_never_packs_a_part_of_one():
    x = randn(24, 1100)
    for rows, all_rows in (235, 235), (250, 250), (240, 240), (240, 241), (240, 256):
        table = randn(all_rows, 1100)
        expected = table.cpu()
        for _ in range(CALLS):
            assert_same(F.linear(x, table[:rows]), F.linear(x.cpu(), expected[:rows]), atol=1e-3)
        assert torch.equal(table.cpu(), expected)


def test_a_weight_that_is_dropped_still_serves_its_pending_reads():
    layer, x, weight = packed()
    expected, result = layer(x, weight).cpu(), layer(x, weight)
    del weight
    assert torch.equal(result.cpu(), expected)


def test_training_never_packs_and_the_pass_can_be_disabled():
    x, weight = randn(24, 1100).requires_grad_(), randn(235, 1100)
    before = allocated()
    for _ in range(CALLS):
        torch.autograd.grad(F.linear(x, weight).square().sum(), x)[0].cpu()
        assert allocated() == before
    with torch.singa.config(disable="pack_weights"):
        for _ in range(CALLS):
            F.linear(x, weight).cpu()
        assert allocated() == before


def test_threads_serve_requests_while_another_reads_the_weight():
    layer, x, weight = packed()
    expected, plain, agreed = layer(x, weight).cpu(), weight.cpu(), []

    def repeat(check):
        agreed.extend(check() for _ in range(200))

    checks = [lambda: torch.equal(layer(x, weight).cpu(), expected)] * 3 + [lambda: torch.equal(weight.cpu(), plain)]
    threads = [threading.Thread(target=repeat, args=(check,)) for check in checks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 800


@pytest.mark.parametrize("name", ["baseline", "avx2"])
def test_narrower_instruction_sets(name):
    paths = ["tests/scheduler/test_packed_weights.py", "tests/ops/test_narrow_weights.py"]
    assert_tests_pass(paths, "not narrower", SINGA_ISA=name)
