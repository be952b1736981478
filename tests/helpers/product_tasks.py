"""Runs hand-made matrix products and convolutions between guard elements, and compares them with float64."""

import math

import torch
import torch.nn.functional as F
from lowered import interpret, view_of

from torch_singa_triton import lowering
from torch_singa_triton.ir.attributes import Window
from torch_singa_triton.ir.task import H100, Task, View

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FEW_BLOCKS = H100._replace(multiprocessors=3)  # the interpreter is slow for each block
GUARD = 64


def image(dtype, batch, channels, height, width):
    return View(dtype, (batch, channels, height, width), (height * width * channels, 1, width * channels, channels))


class WideTask(Task):
    wide = True


def guarded(sizes, strides, dtype=torch.float32):
    """A tensor of NaN, with more NaN on each side. Dimensions of size one get a stride that must not be used."""
    memory = torch.full((View("", sizes, strides).extent + 2 * GUARD,), math.nan, dtype=dtype)
    return memory.as_strided(sizes, [s if size > 1 else 7 for size, s in zip(sizes, strides, strict=True)], GUARD)


def drawn(sizes, strides, dtype=torch.float32):
    tensor = guarded(sizes, strides, dtype)
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    distinct.copy_(torch.randn(distinct.shape))
    return tensor


def drawn_image(sizes, dtype):
    return drawn(sizes, image("", *sizes).strides, dtype)


def kernels_of(launches):
    return [launch.kernel.__name__ for launch in launches.launches]


def nearest_tf32(tensor):
    """With 11 significant bits, and ties away from zero."""
    fraction, exponent = tensor.double().frexp()
    return torch.ldexp((fraction.abs() * 2**11 + 0.5).floor() * fraction.sign(), exponent - 11)


def check(op, inputs, reference, depth, kind=Task, target=FEW_BLOCKS, most=1, **fields):
    """Runs the first `most` candidates, and returns them."""
    rounds = getattr(fields.get("attributes"), "tf32", False) and inputs[0].dtype == torch.float32
    factors = [nearest_tf32(tensor) if rounds else tensor for tensor in inputs[:2]]
    expected = reference(*(tensor.double() for tensor in factors + inputs[2:]))
    scale = reference(*(tensor.double().abs() for tensor in inputs))
    strides = expected.contiguous().stride() if op == "matmul" else image("", *expected.shape).strides
    output = guarded(expected.shape, strides)
    task = kind(op, tuple(map(view_of, inputs)), (view_of(output),), **fields)
    candidates = lowering.candidates(task, target)[:most]
    for launches in candidates:
        interpret(launches, [*inputs, output.fill_(math.nan)])
        close = (output - expected).abs() <= scale * math.sqrt(depth + 1) * torch.finfo().eps
        assert torch.where(expected.isfinite(), close, output == expected).all()
        assert output._base.isnan().sum() == 2 * GUARD
    return candidates


def check_convolution(op, case, dtype, channels_last=False, spoil=None, **options):
    sizes, filters, kernel, stride, padding, dilation, groups = case
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    weight_sizes = filters, sizes[1] // groups, *kernel
    source, weight = drawn_image(sizes, dtype), drawn_image(weight_sizes, dtype)
    if not channels_last:
        weight = drawn(weight_sizes, torch.empty(weight_sizes).stride(), dtype)
    gradient = drawn_image(F.conv2d(source.float(), weight.float(), **window).shape, dtype)
    if spoil:
        spoil(source, gradient)

    def forward(source, weight, bias):
        return F.conv2d(source, weight, bias, **window)

    def input_grad(gradient, weight, bias):
        return torch.nn.grad.conv2d_input(sizes, weight, gradient, **window) + bias[:, None, None]

    def weight_grad(gradient, source):
        return torch.nn.grad.conv2d_weight(source, weight_sizes, gradient, **window)

    inputs, reference, depth = {
        "conv": ([source, weight, drawn((filters,), (1,))], forward, weight[0].numel()),
        "conv_input_grad": ([gradient, weight, drawn(sizes[1:2], (1,))], input_grad, weight[:, 0].numel() // groups),
        "conv_weight_grad": ([gradient, source], weight_grad, gradient[:, 0].numel()),
    }[op]
    attributes = Window(kernel, stride, padding, dilation, groups, options.pop("tf32", False))
    return check(op, inputs, reference, depth, attributes=attributes, **options)
