"""`fp16` and `bf16`: gradients travel in 16 bits, and are summed in 32.

Each parameter's gradient is first scaled by a power of two, which all ranks share, so that its largest
element just fits. No finite value then overflows, and small gradients keep their precision.
"""

import functools
import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from torch_singa_distributed._link import Channel
from torch_singa_distributed._method import Method

_WIRE = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TOP_EXPONENT = 15  # half of float16's range, so that rounding cannot leave it
_LARGEST_SHIFT = 126  # the scale and its inverse must be normal floats


def largest(flat: Tensor) -> Tensor:
    """The largest magnitude, or NaN if there is one."""
    least, most = flat.aminmax()
    return torch.maximum(-least, most)


def _average(wire: torch.dtype, lengths: list[int], channel: Channel, flat: Tensor) -> Tensor:
    parts = flat.split(lengths)
    bounds = torch.stack(channel.gather(torch.stack([largest(part) for part in parts]))).amax(0)
    exponents = bounds.nan_to_num(0, 0).frexp().exponent
    scales = (_TOP_EXPONENT - exponents).clamp(max=_LARGEST_SHIFT).to(flat.dtype).exp2()
    for part, scale in zip(parts, scales / channel.size, strict=True):
        part.mul_(scale)
    flat.copy_(channel.total(flat.to(wire)))
    # Rounding up can pass the largest float, but only from the last binade. A GPU is not made to wait for the test.
    most = torch.finfo(flat.dtype).max
    limits = bounds.nan_to_num(math.inf, math.inf).clamp(min=most)
    for part, inverse, bound, limit in zip(parts, 1 / scales, bounds, limits, strict=True):
        part.mul_(inverse)
        if part.is_cuda or bound > most / 2:
            part.clamp_(-limit, limit)
    return flat


class Half(Method):
    def reduce_dense(self, bucket: dist.GradBucket) -> Future[Tensor]:
        flat = bucket.buffer()
        if flat.element_size() <= 2 or flat.numel() == 0:
            return super().reduce_dense(bucket)
        lengths = [length for length in self.lengths_in(bucket).values() if length]
        return self.start(functools.partial(_average, _WIRE[self.mode.name], lengths), flat)
