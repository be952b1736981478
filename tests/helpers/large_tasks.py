"""Tasks of real sizes. compiled_kernels.py compiles them for each GPU, where none of them may spill."""

import dataclasses

from fused_tasks import apply, load, scalar, store, task_of
from product_tasks import image
from sequence_tasks import large_attention, recurrence

from torch_singa_triton.elementwise.epilogue import result_matrix
from torch_singa_triton.ir.attributes import AttentionOptions, MatMulOptions, SoftmaxOptions, Window
from torch_singa_triton.ir.task import ANCHOR_RESULT, Instruction, Task, View


def large(sizes, program, operands, outputs, **options):
    """An operand is its dtype and strides."""
    return task_of(program, [View(dtype, sizes, *rest) for dtype, *rest in operands], outputs, **options)


def large_softmax(rows, length, logarithm):
    view = View("float32", (rows, length), (length, 1))
    return Task("softmax", (view,), (view,), attributes=SoftmaxOptions(logarithm))


IN_TF32 = AttentionOptions(causal=True, masked=False, drops=False, tf32=True)
MOMENTS = [load(0), store(0, 0, "float64", "sum"), store(1, 0, "float64", "squares")]
FUSED_TASKS = [
    large(  # bias and GELU, past 32-bit offsets
        (2**20, 3072),
        [load(0, "bfloat16"), load(1), apply("Add", 0, 1), apply("GeluTanh", 2), store(0, 3, "bfloat16")],
        [("bfloat16", (3072, 1)), ("float32", (0, 1)), ("bfloat16", (3072, 1))],
        1,
    ),
    large(  # the end of an Adam step
        (768 * 3072,),
        [*map(load, range(3)), scalar(0), apply("Sqrt", 2), apply("AddDiv", 0, 1, 4, 3), store(0, 5)],
        [("float32", (1,))] * 4,
        1,
        aliases=(0, -1, -1),
    ),
    large((64, 256, 3136), [load(0), store(0, 0)], [("float32", (802816, 3136, 1)), ("float32", (802816, 1, 256))], 1),
    large(  # an embedding
        (8192, 768),
        [load(0, "int64"), Instruction("gather", "float32", 1, (0,)), store(0, 1)],
        [("int64", (1, 0)), ("float32", (0, 1), True), ("float32", (768, 1))],
        1,
    ),
    large((200704, 256), MOMENTS, [("float32", (256, 1)), *[("float64", (0, 1))] * 2], 2),  # batch norm
    large((8192, 768), MOMENTS, [("float32", (768, 1)), *[("float64", (1, 0))] * 2], 2),  # layer norm
    large((2**24,), [load(0), apply("Abs", 0), store(0, 1, reduce="max")], [("float32", (1,)), ("float32", (0,))], 1),
    large_softmax(4096, 16384, 0),
    large_softmax(8192, 50257, 1),
]


def matrix(dtype, rows, columns, transposed=False):
    return View(dtype, (rows, columns), (1, rows) if transposed else (columns, 1))


def matmul_task(dtype, rows, depth, columns, transposed="", tf32=False):
    inputs = matrix(dtype, rows, depth, "a" in transposed), matrix(dtype, depth, columns, "b" in transposed)
    return Task("matmul", inputs, (matrix("float32", rows, columns),), attributes=MatMulOptions(tf32))


def conv_task(op, dtype, batch, channels, size, filters, kernel, stride, tf32=False):
    source, result = (batch, channels, size, size), (batch, filters, size // stride, size // stride)
    sizes = filters, channels, kernel, kernel
    weight = View(dtype, sizes, (channels * kernel**2, kernel**2, kernel, 1))
    inputs, output = {
        "conv": ((image(dtype, *source), weight), result),
        "conv_input_grad": ((image(dtype, *result), weight), source),
        "conv_weight_grad": ((image(dtype, *result), image(dtype, *source)), sizes),
    }[op]
    window = Window((kernel,) * 2, (stride,) * 2, (kernel // 2,) * 2, tf32=tf32)
    return Task(op, inputs, (image("float32", *output),), attributes=window)


def with_moments(task):
    """As under autocast, before batch norm: the result is stored in bfloat16, and its columns are summed."""
    sizes = result_matrix(task).sizes
    rounded, sums = View("bfloat16", sizes, (sizes[1], 1)), View("float64", sizes, (0, 1))
    program = load(ANCHOR_RESULT), Instruction("cast", "bfloat16", 0, (0,)), store(1, 1, "bfloat16")
    program += store(2, 1, "float64", "sum"), store(3, 1, "float64", "squares")
    return dataclasses.replace(task, outputs=(*task.outputs, rounded, sums, sums), program=program, keeps_result=False)


def with_padded_rows(task):
    first = task.inputs[0]
    return dataclasses.replace(task, inputs=(first._replace(strides=(first.sizes[1] + 7 & ~7, 1)), task.inputs[1]))


# From GPT-2 and ResNet-50.
PRODUCT_TASKS = [
    matmul_task("bfloat16", 8192, 768, 3072, "b"),
    matmul_task("float32", 768, 8192, 768, "a", tf32=True),
    matmul_task("float32", 8192, 3072, 768, "b"),
    matmul_task("bfloat16", 1, 768, 50257, "b"),
    with_padded_rows(matmul_task("bfloat16", 8192, 50257, 768)),
    conv_task("conv", "bfloat16", 64, 3, 224, 64, 7, 2),
    with_moments(conv_task("conv", "bfloat16", 64, 256, 14, 1024, 1, 1)),
    with_moments(conv_task("conv", "bfloat16", 64, 128, 28, 128, 3, 1)),
    conv_task("conv", "float32", 64, 128, 28, 128, 3, 1, tf32=True),
    conv_task("conv_input_grad", "bfloat16", 64, 256, 28, 256, 3, 2),
    conv_task("conv_weight_grad", "bfloat16", 64, 128, 28, 128, 3, 1),
    conv_task("conv_weight_grad", "float32", 64, 64, 56, 64, 3, 1, tf32=True),
]


SEQUENCE_TASKS = [
    *(large_attention(op, "float16", 8, 12, 12, 1024, 64) for op in ("attention", "attention_grad")),
    *(large_attention(op, "bfloat16", 2, 32, 8, 4096, 128) for op in ("attention", "attention_grad")),
    large_attention("attention", "float32", 8, 12, 12, 512, 64, causal=False, masked=True, drops=True),
    *(recurrence(op, is_lstm, (64, 33, 1), 512) for op in ("recurrent", "recurrent_grad") for is_lstm in (True, False)),
]

TASKS = FUSED_TASKS + PRODUCT_TASKS + SEQUENCE_TASKS
# The other rows of attention's tables, and TF32, which `make test` has no time for.
RARER_TASKS = [
    *(
        large_attention(op, dtype, 8, 12, 12, 1024, width)
        for op in ("attention", "attention_grad")
        for dtype, width in [("bfloat16", 256), ("float32", 64), ("float32", 128)]
    ),
    dataclasses.replace(large_attention("attention", "float32", 8, 12, 12, 1024, 64), attributes=IN_TF32),
]
