"""Matrix products and elementary functions in float64, which have no wider dtype to be compared with."""

import itertools
import math

import mpmath
import pytest
import torch
from op_cases import MOST_THREADS, PRODUCTS
from support import assert_like_cpu, assert_same, assert_tests_pass, thread_count, with_settings

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: torch.stack([x, x * math.nan], -1)[..., 0],
}
# Beside the usual ones: whole vectors and panels, a depth of one, and a matrix that is far deeper than it is high.
SHAPES = [*PRODUCTS, (12, 64, 64), (200, 1, 48), (40, 20_000, 1)]

# Sums of products of these are exact in float64, in any order, and not in float32.
LARGEST_INTEGER = 2**18


@pytest.fixture(autouse=True)
def guard_bytes():
    with with_settings(guard_bytes=True):
        yield


def integers(*sizes):
    return torch.randint(-LARGEST_INTEGER, LARGEST_INTEGER, sizes, dtype=torch.float64)


@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, repeat=2)), ids="-".join)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_products_of_integers_are_exact(shape, layouts, strict):
    rows, depth, columns = shape
    hosts = integers(2, rows, depth), integers(2, depth, columns), integers(columns)

    def program(device):
        a, b, bias = (host.to(device) for host in hosts)
        a, b = LAYOUTS[layouts[0]](a), LAYOUTS[layouts[1]](b)
        return a[0] @ b[0], a @ b, a[1] @ b[1, :, 0], bias.addmm(a[1], b[1]), bias.baddbmm(a, b, beta=-3, alpha=2)

    assert_like_cpu(program, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3, MOST_THREADS])
@pytest.mark.parametrize("shape", [(1, 301, 900, 403), (1, 7, 60_000, 9), (1, 2, 3000, 700), (5000, 3, 9, 5)], ids=str)
def test_products_that_threads_share(shape, threads, strict):
    batch, rows, depth, columns = shape
    a, b = integers(batch, rows, depth), integers(batch, depth, columns)
    expected = a @ b
    with thread_count(threads):
        assert_same(a.to("singa") @ b.to("singa"), expected, 0, 0)


def test_factors_of_a_sum_keep_their_digits_and_their_range(strict):
    a, b, addend = integers(5, 7), integers(7, 3), integers(5, 3)
    options = {"beta": 1e300, "alpha": 1 + 2**-40}
    assert_like_cpu(lambda d: addend.to(d).addmm(a.to(d), b.to(d), **options), rtol=1e-15, atol=0)
    without_addend = (addend * math.nan).to("singa").addmm(a.to("singa"), b.to("singa"), beta=0, alpha=options["alpha"])
    assert_same(without_addend, a @ b * options["alpha"], rtol=0, atol=0)  # the product is exact, so this rounds once


def test_a_product_that_is_read_as_floats(strict):
    a, b = integers(9, 7), integers(7, 8)
    assert_like_cpu(lambda d: (a.to(d) @ b.to(d)).view(torch.float32).neg(), rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [(0, 3), (3, 0)], ids=str)
def test_an_empty_matrix_times_a_vector(sizes, strict):
    assert_like_cpu(lambda device: integers(*sizes).to(device) @ integers(sizes[1]).to(device))


def test_a_network_has_second_derivatives_without_fallbacks(strict):
    def program(device):
        net = torch.nn.Sequential(torch.nn.Linear(1, 20), torch.nn.Tanh(), torch.nn.Linear(20, 1)).double().to(device)
        x = torch.linspace(0, 1, 50, dtype=torch.float64)[:, None].to(device).requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, net[0].weight, net[2].weight])

    assert_like_cpu(program, rtol=1e-12, atol=1e-14)


EXACT = {
    name: getattr(mpmath, name) for name in ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "erf"]
}


def arguments_of(name):
    """Each scale at which some function changes its method, and the places where its terms cancel."""
    uniform = 2 * torch.rand(6, 150, dtype=torch.float64) - 1
    x = (uniform * torch.tensor([[0.1], [1], [7], [45], [705], [1e6]])).flatten()
    tiny = uniform[0] * 2.0 ** -torch.arange(150)
    anything = torch.randint(-(2**63), 2**63 - 1, (150,)).view(torch.float64).nan_to_num(1)
    right_angles = torch.randint(600_000, (150,), dtype=torch.float64) * (math.pi / 2)
    x = torch.cat([x, tiny, 1 + tiny, right_angles, anything, torch.tensor([1e-310, 5e-324, 709.78], dtype=x.dtype)])
    if name in ("log", "log1p"):
        return x[x > (0 if name == "log" else -1)]
    return x if name in ("sin", "cos") else x[x.abs() < 709.781]


@pytest.mark.parametrize("name", EXACT)
def test_functions_are_within_two_units_in_the_last_place(name, strict):
    x = arguments_of(name)
    # A tile with one far angle takes another loop, so the near ones go by themselves too.
    x = [x, x[x.abs() <= 1e6]]
    actual = torch.cat([getattr(torch, name)(some.to("singa")).cpu() for some in x])
    with mpmath.workprec(100):
        for argument, result in zip(torch.cat(x).tolist(), actual.tolist(), strict=True):
            exact = EXACT[name](argument)
            assert abs(result - exact) <= 2 * math.ulp(float(exact)), argument


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("sizes", [[0.0, math.inf, math.nan], [0.0, 5e-324]], ids=["not_finite", "near_zero"])
def test_functions_of_special_values(name, sizes, strict):
    x = torch.tensor([sign * size for size in sizes for sign in (1, -1)], dtype=torch.float64).repeat(9)
    actual, expected = getattr(torch, name)(x.to("singa")).cpu(), getattr(torch, name)(x)
    if name == "log1p":  # PyTorch's vectorized one gives zero for the smallest number
        expected = x.where(x.abs() < 1e-300, expected)
    assert_same(actual, expected, rtol=1e-15, atol=0)
    assert_same(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


def test_functions_where_their_results_leave_the_range(strict):
    x = torch.tensor([709.79, 1e308, -720, -745.1, -745.2, -1e308, -1, -2], dtype=torch.float64)
    for function in (torch.exp, torch.expm1, torch.log1p, torch.tanh, torch.erf):
        assert_same(function(x.to("singa")), function(x), rtol=1e-15, atol=0)


@pytest.mark.parametrize("name", ["baseline", "avx2"])
def test_narrower_instruction_sets(name):
    assert_tests_pass(["tests/ops/test_float64.py"], "not narrower", SINGA_ISA=name)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolutions_and_their_gradients(axes, transposed, strict):
    def program(device):
        sizes = [(2, 4, *(7, 6, 5)[:axes]), (4, 2, *(3, 2, 3)[:axes]), (4,)]
        operands = [torch.randn(size, dtype=torch.float64).to(device).requires_grad_() for size in sizes]
        stride, padding, dilation = (2, 1, 3)[:axes], (1, 0, 2)[:axes], (1, 2, 1)[:axes]
        result = torch.convolution(*operands, stride, padding, dilation, transposed, [0] * axes, 2)
        return result, torch.autograd.grad(result.sin().sum(), operands)

    assert_like_cpu(program, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("masked", [False, True], ids=["causal", "masked"])
def test_attention_and_its_gradients(masked, strict):
    def program(device):
        operands = [torch.randn(2, 3, 9, 8, dtype=torch.float64).to(device).requires_grad_() for _ in range(3)]
        mask = torch.ones(9, 9, dtype=torch.bool).triu(2).to(device) if masked else None  # two rows see no key
        result = torch.nn.functional.scaled_dot_product_attention(*operands, mask, is_causal=not masked)
        return result, result.stride(), torch.autograd.grad(result.sin().sum(), operands)

    assert_like_cpu(program, rtol=1e-12, atol=1e-12)
