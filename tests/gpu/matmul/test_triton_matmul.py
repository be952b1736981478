"""Matrix products in Triton's interpreter against float64, and the tiling that they share with convolutions."""

import math

import pytest
import torch
from large_tasks import PRODUCT_TASKS
from lowered import interpret, view_of
from product_tasks import DTYPES, FEW_BLOCKS, WideTask, check, check_convolution, drawn, guarded, kernels_of

from torch_singa_triton import lowering
from torch_singa_triton.conv import conv
from torch_singa_triton.ir.attributes import MatMulOptions
from torch_singa_triton.ir.task import A100, ANCHOR_RESULT, H100, Instruction, Target, Task
from torch_singa_triton.launch import interpreter
from torch_singa_triton.matmul import matmul, persistent, results, tiling

pytestmark = pytest.mark.skipif(not interpreter.is_on(), reason="needs TRITON_INTERPRET=1")

SMALL_CARD = Target(86, 28, 99 << 10)
PRODUCT_KERNELS = [matmul._multiply, conv._correlate, conv._weight_gradient]


def laid_out(layout, batch, rows, columns, dtype):
    strides = {
        "rows": (rows * columns, columns, 1),
        "columns": (rows * columns, 1, rows),
        "gaps": (rows * (2 * columns + 3) + 1, 2 * columns + 3, 2),
        "shared": (0, columns, 1),
        "repeated": (columns, 0, 1),
        "constant": (0, 0, 0),
    }[layout]
    return drawn((batch, rows, columns), strides, dtype) if batch else drawn((rows, columns), strides[1:], dtype)


def check_matmul(shape, layouts, dtype, bias=True, tf32=False, **options):
    batch, rows, depth, columns = shape
    inputs = [laid_out(layouts[0], batch, rows, depth, dtype), laid_out(layouts[1], batch, depth, columns, dtype)]
    inputs += [drawn((columns,), (1,))] * bias
    return check("matmul", inputs, lambda a, b, bias=0: a @ b + bias, depth, attributes=MatMulOptions(tf32), **options)


MATMULS = [  # batch or none, rows, depth, columns
    ((0, 37, 45, 29), ("rows", "rows")),
    ((0, 24, 40, 56), ("rows", "columns")),
    ((2, 19, 70, 21), ("columns", "gaps")),
    ((3, 17, 9, 8), ("gaps", "shared")),
    ((2, 18, 33, 20), ("repeated", "constant")),
    ((0, 21, 1, 19), ("rows", "rows")),
    ((0, 1, 130, 11), ("rows", "columns")),
    ((2, 3, 50, 70), ("rows", "rows")),
    ((0, 13, 67, 1), ("columns", "rows")),
    ((0, 1, 1, 1), ("rows", "rows")),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "layouts"), MATMULS)
def test_matmul(shape, layouts, dtype):
    check_matmul(shape, layouts, dtype, bias=dtype != torch.float16)


@pytest.mark.parametrize(("dtype", "tf32"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)])
@pytest.mark.parametrize(("shape", "layouts"), MATMULS[:5])
def test_repacked_matmul(as_if_large, shape, layouts, dtype, tf32):
    check_matmul(shape, layouts, dtype, tf32=tf32, kind=WideTask if tf32 else Task)


@pytest.mark.parametrize(
    ("dtype", "rows", "depth"), [(torch.float32, 2, 1100), (torch.float32, 5, 70), (torch.float16, 5, 150)]
)
def test_every_candidate_of_a_split_matmul(as_if_large, dtype, rows, depth):
    candidates = check_matmul((2, rows, depth, 7), ("rows", "columns"), dtype, most=4)
    assert all(kernels_of(launches)[-1] == "_add_splits" for launches in candidates)


def test_more_splits_than_are_added_at_once():
    (launches,) = check_matmul((0, 5, 1500, 6), ("rows", "rows"), torch.float32, target=H100)
    assert launches.launches[0].grid[0] > results._SMALL_RESULT_TILE[0]


def test_bands_of_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "_FMA_TILES", [tiling.Tile(16, 16, 16, 4, 3)])
    check_matmul((0, 150, 5, 20), ("rows", "rows"), torch.float32)


def test_an_infinity_meets_no_padding(as_if_large):
    a, b = laid_out("rows", 0, 9, 21, torch.bfloat16), laid_out("rows", 0, 21, 11, torch.bfloat16)
    a[-1, -1] = b[-1, -1] = math.inf
    check("matmul", [a, b], torch.matmul, 21)


@pytest.mark.parametrize("depth", [15, 100])
def test_epilogue(as_if_large, depth):
    """The product is stored only as bfloat16, after the splits are added."""
    a, b = (torch.randint(-3, 4, sizes).float() for sizes in [(2, 5, depth), (2, depth, 7)])
    unused, rounded = guarded((2, 5, 7), (35, 7, 1)), guarded((10, 7), (7, 1), torch.bfloat16)
    program = Instruction("load", "float32", ANCHOR_RESULT), Instruction("cast", "bfloat16", 0, (0,))
    program += (Instruction("store", "bfloat16", 1, (1,)),)
    task = Task("matmul", (view_of(a), view_of(b)), (view_of(unused), view_of(rounded)), program, keeps_result=False)
    launches = lowering.candidates(task, FEW_BLOCKS)[0]
    interpret(launches, [a, b, unused, rounded])
    assert ("_add_splits" in kernels_of(launches)) == (depth > 15)
    assert torch.equal(rounded, (a @ b).view(10, 7).bfloat16()) and unused.isnan().all()


@pytest.mark.parametrize("layouts", [("rows", "rows"), ("rows", "columns"), ("columns", "rows")], ids="-".join)
def test_rows_with_gaps_are_read_in_whole_vectors_and_by_tma(monkeypatch, as_if_large, layouts):
    """The gaps hold NaN. No factor is copied."""
    monkeypatch.setattr(persistent, "_TILES", [tiling.Tile(16, 32, 16, 4, 3)])

    def with_gaps(layout, rows, columns):
        strides = (columns + 7 & ~7, 1) if layout == "rows" else (1, rows + 7 & ~7)
        return drawn((rows, columns), strides, torch.bfloat16)

    inputs = [with_gaps(layouts[0], 35, 77), with_gaps(layouts[1], 77, 43), drawn((43,), (1,))]
    candidates = check("matmul", inputs, lambda a, b, bias: a @ b + bias, 77, most=None)
    assert kernels_of(candidates[-1]) == ["multiply_persistently"]
    assert not any("_copy" in kernels_of(each) for each in candidates)


@pytest.mark.parametrize(
    ("dtype", "batch", "depth"), [(torch.bfloat16, 2, 9), (torch.float32, 1, 9), (torch.float32, 1, 200)]
)
@pytest.mark.parametrize("rows", [2, 150])
def test_an_epilogue_sums_columns(as_if_large, dtype, batch, rows, depth):
    a, b = (torch.randint(-2, 3, sizes).to(dtype) for sizes in [(batch, rows, depth), (batch, depth, 37)])
    result, bias = guarded((batch, rows, 37), (rows * 37, 37, 1)), torch.full((37,), 4096.0)
    sums = [guarded((37,), (1,), torch.float64).expand(batch * rows, 37) for _ in range(2)]
    program = (Instruction("load", "float32", ANCHOR_RESULT),)
    program += tuple(Instruction("store", "float64", 1 + i, (0,), how) for i, how in enumerate(["sum", "squares"]))
    task = Task("matmul", tuple(map(view_of, (a, b, bias))), tuple(map(view_of, (result, *sums))), program)
    expected = (a.double() @ b.double() + 4096).flatten(0, 1)
    for launches in lowering.candidates(task, FEW_BLOCKS)[:2]:
        interpret(launches, [a, b, bias, result, *sums])
        assert torch.equal(sums[0][0], expected.sum(0)) and torch.equal(sums[1][0], expected.square().sum(0))


def test_large_tiles_are_finished_in_slices(monkeypatch):
    monkeypatch.setattr(tiling, "_TENSOR_CORE_TILES", [tiling.Tile(128, 128, 64, 8, 3)])
    case = (1, 4, 3, 3), 2 * 135, (2, 2), (1, 1), (0, 0), (1, 1), 2
    candidates = check_matmul((0, 131, 5, 230), ("rows", "rows"), torch.float16)
    candidates += check_convolution("conv", case, torch.float16)
    assert all(launches.launches[0].constants["slices"] == 4 for launches in candidates)


@pytest.mark.parametrize("target", [A100, H100, SMALL_CARD])
def test_large_tasks_have_few_candidates_and_all_fit(target):
    for task in PRODUCT_TASKS:
        candidates = lowering.candidates(task, target)
        assert 1 <= len(candidates) <= 6
        for launch in (launch for each in candidates for launch in each.launches if launch.kernel in PRODUCT_KERNELS):
            rows, columns, depth = launch.constants["tile"]
            item_bytes = getattr(torch, task.inputs[0].dtype).itemsize
            assert (rows + columns) * depth * item_bytes * launch.stages <= target.shared_bytes
