"""The single ops that are timed, each with the work that it cannot avoid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

Sizes = tuple[int, ...]
LARGE = (8192, 4096)  # 128 MiB of floats, which no cache holds


class Case(NamedTuple):
    function: Callable[..., torch.Tensor]
    sizes: list[Sizes]
    flops: float = 0  # of the direct method, forward
    backward: bool = False
    numpy: Callable[..., Any] | None = None
    dtype: torch.dtype = torch.float32
    passes: int = 1  # over the arguments, forward


def product(rows: int, depth: int, columns: int, *batch: int) -> Case:
    sizes = [(*batch, rows, depth), (*batch, depth, columns)]
    flops = 2.0 * rows * depth * columns * float(np.prod(batch))
    return Case(torch.matmul, sizes, flops, numpy=np.matmul)


def linear(rows: int, depth: int, columns: int, dtype: torch.dtype = torch.float32) -> Case:
    numpy = (lambda x, weight: x @ weight.T) if dtype == torch.float32 else None
    return Case(F.linear, [(rows, depth), (columns, depth)], 2.0 * rows * depth * columns, numpy=numpy, dtype=dtype)


def convolution(channels: int, side: int, kernel: int, stride: int = 1, groups: int = 1) -> Case:
    sizes: list[Sizes] = [(16, channels, side, side), (channels, channels // groups, kernel, kernel)]
    flops = 2.0 * 16 * (side // stride) ** 2 * float(np.prod(sizes[1]))
    return Case(lambda x, weight: F.conv2d(x, weight, None, stride, kernel // 2, 1, groups), sizes, flops, True)


def attention(batch: int, queries: int, keys: int) -> Case:
    """Causal and with backward, unless it decodes one token."""
    trains = queries > 1
    sizes: list[Sizes] = [(batch, 8, length, 64) for length in (queries, keys, keys)]
    flops = (2.0 if trains else 4.0) * batch * 8 * queries * keys * 64
    return Case(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=trains), sizes, flops, trains)


def cross_entropy(scores: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


CASES = {
    "matmul 2048": product(2048, 2048, 2048),
    "matmul 64": product(64, 64, 64),
    "matmul 96 of 128x64x128": product(128, 64, 128, 96),
    "matmul 1x8192x4096": product(1, 8192, 4096),
    "linear 512x768x3072": linear(512, 768, 3072),
    "linear 512x768x3072, bfloat16": linear(512, 768, 3072, torch.bfloat16),
    "linear 16x4096x8192": linear(16, 4096, 8192),
    "linear 1x4096x8192": linear(1, 4096, 8192),
    "linear 1x4096x16384, bfloat16": linear(1, 4096, 16384, torch.bfloat16),
    "conv 1x1, 256 at 28": convolution(256, 28, 1),
    "conv 3x3, 64 at 56": convolution(64, 56, 3),
    "conv 3x3, 512 at 7": convolution(512, 7, 3),
    "conv 3x3 stride 2, 128 at 56": convolution(128, 56, 3, stride=2),
    "conv 3x3 depthwise, 144 at 80": convolution(144, 80, 3, groups=144),
    "attention 1024, causal": attention(2, 1024, 1024),
    "attention 1x4096": attention(8, 1, 4096),
    "copy": Case(torch.clone, [LARGE], numpy=np.copy),
    "add": Case(torch.add, [LARGE] * 2, numpy=np.add),
    "gelu": Case(F.gelu, [LARGE]),
    "transpose": Case(lambda x: x.t().contiguous(), [LARGE]),
    "cat": Case(lambda a, b: torch.cat([a, b], 1), [LARGE] * 2, numpy=lambda a, b: np.concatenate([a, b], 1)),
    "sum of rows": Case(lambda x: x.sum(1), [LARGE], numpy=lambda x: x.sum(1)),
    "sum of columns": Case(lambda x: x.sum(0), [LARGE], numpy=lambda x: x.sum(0)),
    "argmax": Case(lambda x: x.argmax(1), [LARGE], numpy=lambda x: x.argmax(1)),
    "softmax": Case(lambda x: x.softmax(1), [LARGE]),
    "layer norm": Case(lambda x, weight, bias: F.layer_norm(x, LARGE[1:], weight, bias), [LARGE, LARGE[1:], LARGE[1:]]),
    "batch norm": Case(lambda x: F.batch_norm(x, None, None, training=True), [(32, 256, 56, 56)], passes=2),
    "max pool": Case(lambda x: F.max_pool2d(x, 3, 2, 1), [(32, 64, 112, 112)]),
    "bilinear upsampling": Case(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [(32, 64, 56, 56)]),
    "cross-entropy 50257": Case(cross_entropy, [(512, 50257)], backward=True),
    "sort": Case(lambda x: x.sort(1).values, [(256, 4096)]),
    "top 50": Case(lambda x: x.topk(50, 1).values, [(64, 50257)]),
    "normal draws": Case(lambda x: torch.randn_like(x).mul_(0), [(2048, 4096)]),
    "exp, sin and tanh, float64": Case(lambda x: x.exp().sin().tanh(), [(1024, 4096)], dtype=torch.float64),
    "matmul 100000 of 3x3": Case(torch.bmm, [(100_000, 3, 3), (100_000, 3, 3)]),
}
