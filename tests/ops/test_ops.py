"""Our kernels against the CPU in float64, in strict mode, so that no fallback can answer for them."""

import contextlib
import itertools
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from op_cases import BINARY, CASES, ELEMENTS_PER_THREAD, LARGE_CASES, MOST_THREADS, PRODUCTS, UNARY
from support import assert_like_cpu, assert_same, assert_tests_pass, thread_count, to_host, with_settings
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

GUARD = 64  # NaNs on each side of an argument: a kernel that reads past one spoils its result
CANCELLED = 1e-12  # a result this small in float64 is a zero, made of terms of order one

LAYOUTS = {
    "contiguous": lambda x: x,
    "reversed": lambda x: x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim()))),
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 1 else x,
}


@pytest.fixture(autouse=True)
def guard_bytes():
    """Results and scratch memory begin as NaN, and a kernel that writes outside them raises."""
    with with_settings(guard_bytes=True):
        yield


def guarded(host):
    memory = torch.full((host.numel() + 2 * GUARD,), math.nan, dtype=host.dtype)
    memory.as_strided(host.shape, host.stride(), GUARD).copy_(host)
    return memory.to("singa").as_strided(host.shape, host.stride(), GUARD)


def as_float(tensors):
    return [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]


def values_apart_from_gradients(function, arguments):
    arguments = [argument.requires_grad_() for argument in arguments]
    results = tree_leaves(function(*arguments))
    smooth = [result for result in results if result.requires_grad]
    seeds = torch.Generator().manual_seed(2)
    weights = [torch.randn(result.shape, generator=seeds).to(result) for result in smooth]
    return results, torch.autograd.grad(smooth, arguments, weights) if smooth else []


def values_and_gradients(function, arguments):
    return tree_leaves(values_apart_from_gradients(function, arguments))


def assert_near(actual, expected, depth):
    """The absolute tolerance is for results of order one. It shrinks with smaller ones, or it would pass zeros."""
    for ours, exact in zip(actual, as_float(expected), strict=True):
        largest = exact.float().nan_to_num(0, 0, 0).abs().max().item()
        scale = min(1, largest) if largest > CANCELLED else 1
        assert_same(ours, exact, rtol=1e-5, atol=5e-6 * math.sqrt(depth) * scale)


def assert_like_float64(case, layout):
    hosts = [LAYOUTS[layout](torch.randn(sizes)) for sizes in case.sizes]
    values, gradients = values_apart_from_gradients(case.function, [guarded(host) for host in hosts])
    exact_values, exact_gradients = values_apart_from_gradients(case.function, [host.double() for host in hosts])
    assert_near(values, exact_values, case.depth)
    assert_near(gradients, exact_gradients, case.gradient_depth or case.depth)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_and_gradients(case, layout, strict):
    assert_like_float64(case, layout)


def strides_of(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_results_have_the_strides_of_the_cpu(case, layout):
    hosts = [LAYOUTS[layout](torch.randn(case.sizes[0])), *map(torch.randn, case.sizes[1:])]
    actual, expected = (tree_leaves(case.function(*(host.to(device) for host in hosts))) for device in ("singa", "cpu"))
    assert list(map(strides_of, actual)) == list(map(strides_of, expected))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_results_repeat_bit_for_bit(case, deterministic):
    hosts = [torch.randn(sizes) for sizes in case.sizes]
    first, *others = (to_host(values_and_gradients(case.function, list(map(guarded, hosts)))) for _ in range(3))
    assert_same(others, [first, first], 0, 0)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_what_is_not_finite_spreads_as_on_the_cpu(case, special):
    hosts = [torch.randn(sizes) for sizes in case.sizes]
    hosts[0].view(-1)[hosts[0].numel() // 3] = special
    # The CPU's flash attention drops a NaN from a row that is shorter than a vector.
    reference = sdpa_kernel(SDPBackend.MATH) if math.isnan(special) else contextlib.nullcontext()
    try:
        with reference:
            expected = tree_leaves(case.function(*(host.double() for host in hosts)))
    except RuntimeError:
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            to_host(case.function(*map(guarded, hosts)))
        return
    actual = tree_leaves(case.function(*map(guarded, hosts)))
    assert_near(actual, expected, case.depth)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_empty_arguments_give_what_the_cpu_gives(case):
    def outcome(device, hosts):
        try:
            return to_host(values_and_gradients(case.function, [host.to(device, copy=True) for host in hosts]))
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            return type(error)

    for emptied in {case.sizes[0][0], case.sizes[0][-1]}:
        hosts = [torch.randn([0 if size == emptied else size for size in sizes]) for sizes in case.sizes]
        if case.name.startswith("attention") and hosts[1].shape[1] == 0 and torch.__version__ < "2.14":
            continue  # PyTorch itself divides by the number of heads, and dies
        assert_same(outcome("singa", hosts), outcome("cpu", hosts))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layouts", list(itertools.product(["contiguous", "reversed"], repeat=2)), ids="-".join)
@pytest.mark.parametrize("shape", PRODUCTS, ids=str)
def test_narrow_products_are_summed_as_float_and_rounded_once(shape, layouts, dtype, strict):
    for batch in [(), (2,)]:
        sizes = [(*batch, *shape[:2]), (*batch, *shape[1:])]
        a, b = (LAYOUTS[layout](torch.randn(size).to(dtype)) for layout, size in zip(layouts, sizes, strict=True))
        actual = guarded(a) @ guarded(b)
        assert actual.dtype == dtype
        rounding = torch.finfo(dtype).eps / 2
        assert_same(actual.double(), a.double() @ b.double(), rtol=rounding, atol=5e-6 * math.sqrt(shape[1]))


def test_max_pool_gradient_follows_indices_that_leave_their_windows(strict):
    def program(device):
        x = torch.zeros(1, 70, 64, 64, device=device)
        indices = torch.randint(64 * 64, (1, 70, 32, 32)).to(device)
        grad = torch.randn(indices.shape).to(device)
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, 2, 2, 0, 1, False, indices)

    assert_like_cpu(program)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_resizing_picks_the_pixels_that_the_cpu_picks(mode):
    """Against float32, because float64 rounds some positions to their neighbours."""
    choose = random.Random(0)
    for _ in range(150):
        host = LAYOUTS[choose.choice(list(LAYOUTS))](torch.randn([choose.randint(1, most) for most in (2, 9, 30, 30)]))
        size, scale = ([choose.randint(1, 50) for _ in "hw"], [choose.randint(100, 300) / 100 for _ in "hw"])
        options = choose.choice([{"size": size}, {"scale_factor": scale}])
        corners = None if mode == "nearest" else choose.random() < 0.5
        resize = partial(F.interpolate, mode=mode, align_corners=corners, **options)
        assert_same(values_and_gradients(resize, [guarded(host)]), values_and_gradients(resize, [host]), atol=1e-4)


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_sines_near_their_zeros_and_peaks(function, strict):
    host = (torch.arange(-700_000, 700_000, 13, dtype=torch.float64) * (math.pi / 2)).float()
    actual = function(host.to("singa"))
    assert_same(actual, function(host.double()).float(), rtol=2e-7, atol=0)
    assert actual.abs().max() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "gelu", "silu", "clamp", "mul", "extremes", "compare"])
def test_other_floats_round_as_the_cpu_does(name, dtype, strict):
    function = (UNARY | BINARY)[name]
    hosts = [torch.randn(37, 67).to(dtype) for _ in range(1 + (name in BINARY))]
    step = torch.finfo(dtype).eps
    assert_same(function(*map(guarded, hosts)), function(*hosts), rtol=step, atol=max(step * step, 1e-15))


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "expm1",
        "log",
        "log1p",
        "tanh",
        "sigmoid",
        "erf",
        "sqrt",
        "rsqrt",
        "sin",
        "cos",
        "relu",
        "sign",
        "abs",
        "round",
    ],
)
def test_functions_over_the_whole_range_of_floats(name, strict):
    special = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.7, 88.8, -87.4, -103.0, 1e-45])
    host = torch.cat([special, torch.randint(-(2**31), 2**31, (50_000,), dtype=torch.int32).view(torch.float32)])
    function = getattr(torch, name)
    assert_same(function(host.to("singa")), function(host.double()).float(), rtol=1e-6, atol=1e-38)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "mish", "elu", "softplus", "logsigmoid"])
def test_activations_far_from_zero(name, strict):
    host = torch.cat([torch.linspace(-120, 120, 20_001), torch.tensor([-1e12, 1e12])])
    actual = values_and_gradients(UNARY[name], [host.to("singa")])
    assert_same(actual, as_float(values_and_gradients(UNARY[name], [host.double()])), rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_a_convolution_keeps_what_is_not_finite_in_its_window(special, strict):
    image, weight = torch.randn(2, 32, 16, 16), torch.randn(32, 32, 3, 3)
    image[1, 3, 5, 6] = special
    actual = values_and_gradients(F.conv2d, [guarded(image), guarded(weight)])
    assert_same(
        actual,
        [tensor.float() for tensor in values_and_gradients(F.conv2d, [image.double(), weight.double()])],
        atol=1e-4,
    )


DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("source", DTYPES)
def test_casts(source, strict):
    host = (torch.rand(35, 67) * 120).to(getattr(torch, source)).t()
    dtypes = [getattr(torch, name) for name in DTYPES]
    assert_same([host.to("singa").to(dtype) for dtype in dtypes], [host.to(dtype) for dtype in dtypes], 0, 0)


@pytest.mark.parametrize("case", [case for case in CASES if case.depth > 100], ids=lambda case: case.name)
def test_more_threads_than_there_is_work_for(case, strict):
    for threads in (1, 3, 7, MOST_THREADS):
        with thread_count(threads):
            assert_like_float64(case, "contiguous")


@pytest.mark.parametrize("case", LARGE_CASES, ids=lambda case: case.name)
def test_work_that_is_split_among_all_threads(case, strict):
    """Each run has new numbers, or a part that no thread wrote could hold the last run's right result."""
    for threads in (7, MOST_THREADS):
        with thread_count(threads):
            assert_like_float64(case, "contiguous")


def test_remainders_of_the_largest_integers(strict):
    values = torch.cat([torch.randint(-(2**63), 2**63 - 1, (999,)), torch.tensor([-(2**63), 2**63 - 1, 0, -1])])
    for divisor in 1, 3, 10, 64, 2**31 - 1, 2**50 - 1:
        assert_same(values.to("singa") % divisor, values % divisor)
    for dtype in torch.int8, torch.uint8, torch.int16, torch.int32:
        assert_same(values.to(dtype).to("singa") % 101, values.to(dtype) % 101)


def test_ranges_and_draws_do_not_depend_on_the_threads(strict):
    def program(threads):
        torch.manual_seed(0)
        count = MOST_THREADS * ELEMENTS_PER_THREAD + 3
        with thread_count(threads):
            return to_host([make(count, device="singa") for make in (torch.arange, torch.rand, torch.randn)])

    assert_same(program(MOST_THREADS), program(1), 0, 0)


@pytest.mark.parametrize("name", ["baseline", "avx2"])
def test_narrower_instruction_sets(name):
    paths = ["tests/ops/test_ops.py", "tests/ops/conv/test_thin_layers.py", "tests/ops/test_streamed_results.py"]
    alike_on_all = "not have_the_strides and not empty_arguments"
    assert_tests_pass(paths, f"not narrower and not split_among and {alike_on_all}", SINGA_ISA=name)
