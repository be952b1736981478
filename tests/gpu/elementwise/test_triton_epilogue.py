"""Generated epilogues in Triton's interpreter, after a kernel that only loads its product."""

import pytest
import torch
import triton
import triton.language as tl
from fused_tasks import apply, assert_close, load, store
from lowered import interpret, view_of

from torch_singa_triton.elementwise.epilogue import Epilogue
from torch_singa_triton.ir.task import ANCHOR_RESULT, Task
from torch_singa_triton.launch.launches import Launches


@triton.jit
def anchor(product, row_count, column_count, operands, finish: tl.constexpr):
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 8)[None, :]
    mask = (rows < row_count) & (columns < column_count)
    finish(tl.load(product + rows * column_count + columns, mask), rows, columns, mask, None, operands)


def finished(program, inputs, outputs, **options):
    """Returns what stands for the product. The anchor only loads it."""
    product = torch.randn(13, 5)
    views = tuple(view_of(tensor.expand(13, 5)) for tensor in [product, *inputs])
    task = Task("matmul", views, tuple(map(view_of, outputs)), tuple(program), epilogue_inputs=len(inputs), **options)
    launches = Launches(task)
    epilogue = Epilogue(launches, 1)
    launches.add(anchor, (1,), launches.input(0), 13, 5, epilogue.operands, finish=epilogue.finish)
    interpret(launches, [product, *inputs, *outputs])
    return product


def test_epilogue_stores_the_result_or_what_replaces_it():
    out, scale, shift = torch.empty(13, 5), torch.randn(5), torch.randn(13, 1)
    assert_close(out, finished([], [], [out]))
    program = [load(ANCHOR_RESULT), load(1), load(2), apply("Mul", 0, 1), apply("Add", 3, 2), store(0, 4)]
    assert_close(out, finished(program, [scale, shift], [out]) * scale + shift)


@pytest.mark.parametrize("keeps_result", [False, True])
def test_epilogue_with_an_output_of_its_own(keeps_result):
    raw, out = torch.zeros(13, 5), torch.empty(5, 13, dtype=torch.bfloat16).t()
    program = [load(ANCHOR_RESULT), apply("Relu", 0), store(1, 1, "bfloat16")]
    product = finished(program, [], [raw, out], keeps_result=keeps_result)
    assert_close(out, product.relu())
    assert_close(raw, product * keeps_result)
