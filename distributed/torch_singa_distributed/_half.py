"""`fp16` and `bf16`: gradients travel in 16 bits, and are summed in 32.

Each parameter's gradient is first scaled by a power of two, so that its largest element just fits. No finite value
then overflows, and small gradients keep their precision. A rank sends its scales with its data: to agree on them
first would leave the network idle.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from torch_singa_distributed._link import Channel, cut, scratch
from torch_singa_distributed._method import Method
from torch_singa_distributed._native import library

_WIRE = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TOP_EXPONENT = 15  # half of float16's range, so that rounding cannot leave it
_LARGEST_SHIFT = 126  # the scale and its inverse must be normal floats
_CHUNK_ELEMENTS = 1 << 20  # encoded or decoded at once, while others travel


def largest(flat: Tensor) -> Tensor:
    """The largest magnitude, or NaN if there is one."""
    least, most = flat.aminmax()
    return torch.maximum(-least, most)


def _scales(bounds: Tensor) -> Tensor:
    exponents = bounds.nan_to_num(0, 0).frexp().exponent
    return (_TOP_EXPONENT - exponents).clamp(max=_LARGEST_SHIFT).to(bounds.dtype).exp2()


class _Bucket:
    """Gradients laid end to end, and their 16-bit form. Factors are vectors, with an element for each gradient."""

    def __init__(self, flat: Tensor, lengths: list[int], wire: Tensor) -> None:
        self.flat, self.wire = flat, wire
        self._edges = [0, *itertools.accumulate(lengths)]

    def bounds(self) -> Tensor:
        return torch.stack([largest(self.flat[begin:end]) for begin, end in itertools.pairwise(self._edges)])

    def _spans(self, region: slice) -> Iterator[tuple[int, int, int]]:
        for index in range(bisect.bisect(self._edges, region.start) - 1, bisect.bisect_left(self._edges, region.stop)):
            yield index, max(self._edges[index], region.start), min(self._edges[index + 1], region.stop)

    def encode(self, region: slice, factors: Tensor) -> Tensor:
        for index, begin, end in self._spans(region):
            self.flat[begin:end].mul_(factors[index])
        return self.wire[region].copy_(self.flat[region])

    def decode(self, region: slice, encoded: Tensor, factors: Tensor, adds: bool = False) -> None:
        wide = encoded.to(self.flat.dtype) if adds else self.flat[region].copy_(encoded)
        for index, begin, end in self._spans(region):
            wide[begin - region.start : end - region.start].mul_(factors[index])
        if adds:
            self.flat[region].add_(wide)


class _NativeBucket(_Bucket):
    """The same for float32 on the CPU, with one pass over the memory where torch's ops take two or three."""

    def _address(self, position: int) -> int:
        return self.flat.data_ptr() + position * self.flat.itemsize

    def bounds(self) -> Tensor:
        spans = itertools.pairwise(self._edges)
        return self.flat.new_tensor(
            [library().singa_largest(self._address(begin), end - begin) for begin, end in spans]
        )

    def encode(self, region: slice, factors: Tensor) -> Tensor:
        is_bfloat = self.wire.dtype == torch.bfloat16
        for index, begin, end in self._spans(region):
            target = self.wire.data_ptr() + begin * self.wire.itemsize
            library().singa_narrow(self._address(begin), end - begin, factors[index].item(), is_bfloat, target)
        return self.wire[region]

    def decode(self, region: slice, encoded: Tensor, factors: Tensor, adds: bool = False) -> None:
        is_bfloat = encoded.dtype == torch.bfloat16
        for index, begin, end in self._spans(region):
            source = encoded.data_ptr() + (begin - region.start) * encoded.itemsize
            library().singa_widen(source, end - begin, factors[index].item(), is_bfloat, adds, self._address(begin))


def _average(wire: torch.dtype, lengths: list[int], channel: Channel, flat: Tensor) -> Tensor:
    rank, size, parts = channel.rank, channel.size, flat.split(lengths)
    whole = slice(0, len(flat))
    # Each rank sums a share, and passes that on. Two ranks send as much if each sums everything, in one trip.
    shares = cut(whole, size) if size > 2 else [whole] * size
    mine = shares[rank]
    memory = scratch(wire.itemsize * (len(flat) + (size - 1) * (mine.stop - mine.start)), flat.device).view(wire)
    bucket = (_NativeBucket if flat.is_cpu and flat.dtype == torch.float32 else _Bucket)(flat, lengths, memory[whole])
    count = 1 if flat.is_cuda else math.ceil(len(flat) / _CHUNK_ELEMENTS)
    chunks = list(zip(*(cut(share, count) for share in shares), strict=True))
    bounds = flat.new_empty(size, len(parts))
    bounds[rank] = bucket.bounds()
    factors = _scales(bounds[rank]) / size

    def outgoing() -> Iterator[list[Tensor]]:
        yield [bounds[rank]] * size
        for regions in chunks:
            yield (
                [bucket.encode(region, factors) for region in regions]
                if size > 2
                else [bucket.encode(regions[0], factors)] * size
            )

    rows = list(memory[len(flat) :].view(size - 1, mine.stop - mine.start))
    rows.insert(rank, bucket.wire[mine])
    terms = [[row[chunk.start : chunk.stop] for row in rows] for chunk in cut(slice(0, mine.stop - mine.start), count)]
    arrivals = channel.all_to_all_in_chunks(outgoing(), [bounds.unbind(), *terms])
    next(arrivals)
    inverses, bound = 1 / _scales(bounds), bounds.amax(0)
    for chunk in arrivals:
        for other, term in enumerate(terms[chunk - 1]):
            bucket.decode(chunks[chunk - 1][rank], term, inverses[other], adds=other > 0)
    _limit(parts, bound)
    if size > 2:
        shared = _scales(bound)
        channel.all_to_all([bucket.encode(mine, shared)] * size, [bucket.wire[share] for share in shares])
        bucket.decode(whole, bucket.wire, 1 / shared)
        _limit(parts, bound)
    return flat


def _limit(parts: tuple[Tensor, ...], bounds: Tensor) -> None:
    """Clamps what rounding took past the largest float. On a GPU it always clamps, since testing first would wait."""
    most = torch.finfo(bounds.dtype).max
    for part, bound, limit in zip(parts, bounds, bounds.nan_to_num(math.inf, math.inf).clamp(min=most), strict=True):
        if part.is_cuda or bound > most / 2:
            part.clamp_(-limit, limit)


class Half(Method):
    IS_BOUND_BY_LINK = True

    def reduce_dense(self, bucket: dist.GradBucket) -> Future[Tensor]:
        flat = bucket.buffer()
        if flat.element_size() <= 2 or flat.numel() == 0:
            return super().reduce_dense(bucket)
        lengths = [length for length in self.lengths_in(bucket).values() if length]
        return self.start(functools.partial(_average, _WIRE[self.mode.name], lengths), flat)
