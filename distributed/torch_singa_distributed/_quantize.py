"""An all-reduce in 8- or 4-bit integers with error feedback, whose bytes do not grow with the number of ranks.

Each block of elements has an owner. The others send it their block, encoded. It adds them to its own, encodes the sum,
and sends that to all. What either encoding loses stays in the encoding rank's residual, and is added to its next block.
csrc/codec/quantize.cpp describes the format.
"""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_singa_distributed._link import Channel, cut, scratch
from torch_singa_distributed._native import library

BLOCK = 256
_SCALE_BYTES = 4
_CHUNK_BLOCKS = 1 << 11  # of one owner, which are encoded or decoded at once while others travel
_BUCKET_BLOCKS = 1 << 14  # a little under DDP's default bucket


def block_count(length: int) -> int:
    return -(-length // BLOCK)


def record_bytes(bits: int) -> int:
    return _SCALE_BYTES + BLOCK * bits // 8


def _bits_of(records: Tensor) -> int:
    return (records.shape[1] - _SCALE_BYTES) * 8 // BLOCK


def _scales_of(records: Tensor) -> Tensor:
    return records.view(torch.float32)[:, :1]


def encode_with_torch(values: Tensor, residual: Tensor, factor: float, records: Tensor) -> None:
    bits = _bits_of(records)
    totals = torch.nn.functional.pad(residual + values * factor, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    scales = (totals.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)).clamp(min=torch.finfo(torch.float32).tiny)
    is_finite = scales.isfinite()
    levels = (totals * scales.reciprocal()).round().where(is_finite, 0)
    residual.copy_((totals - levels * scales).where(is_finite, 0).view(-1)[: len(values)])
    _scales_of(records).copy_(scales.where(is_finite, math.nan))
    packed = levels.to(torch.int8)
    if bits == 4:
        low, high = packed.chunk(2, 1)
        packed = (low & 15) | (high << 4)
    records[:, _SCALE_BYTES:] = packed.view(torch.uint8)


def decode_with_torch(records: Tensor, factor: float, adds: bool, values: Tensor) -> None:
    levels = records[:, _SCALE_BYTES:].view(torch.int8)
    if _bits_of(records) == 4:
        levels = torch.cat([levels << 4, levels], 1) >> 4
    decoded = (levels * (_scales_of(records) * factor)).view(-1)[: len(values)]
    (values.add_ if adds else values.copy_)(decoded)


def encode(values: Tensor, residual: Tensor, factor: float, records: Tensor) -> None:
    """Writes `residual + values * factor` as a row of `records` for each block. The residual keeps what is lost."""
    if not values.is_cpu:
        return encode_with_torch(values, residual, factor, records)
    bits = _bits_of(records)
    library().singa_quantize(values.data_ptr(), residual.data_ptr(), len(values), factor, bits, records.data_ptr())


def decode(records: Tensor, factor: float, adds: bool, values: Tensor) -> None:
    """Sets `values` to the decoded records times `factor`, or adds that to them."""
    if not values.is_cpu:
        return decode_with_torch(records, factor, adds, values)
    library().singa_dequantize(records.data_ptr(), len(values), factor, _bits_of(records), adds, values.data_ptr())


class Piece(NamedTuple):
    """Contiguous float32 vectors. Blocks are numbered through the model, so their owners do not depend on buckets."""

    values: Tensor
    residual: Tensor
    first_block: int


class _Share:
    """The blocks that one rank owns, laid end to end."""

    def __init__(self) -> None:
        self._runs: list[tuple[Piece, int]] = []  # a piece, and the block of it at which a run begins
        self._edges = [0]

    def __len__(self) -> int:
        return self._edges[-1]

    def append(self, piece: Piece, begin: int, end: int) -> None:
        self._runs.append((piece, begin))
        self._edges.append(len(self) + end - begin)

    def _spans(self, region: slice) -> Iterator[tuple[Piece, slice, slice]]:
        """Each run within a region of the share: its piece, its elements in that, and its blocks in the share."""
        if region.start == region.stop:
            return
        for index in range(bisect.bisect(self._edges, region.start) - 1, bisect.bisect_left(self._edges, region.stop)):
            piece, first = self._runs[index]
            begin, end = max(self._edges[index], region.start), min(self._edges[index + 1], region.stop)
            shift = first - self._edges[index]
            yield piece, slice((begin + shift) * BLOCK, (end + shift) * BLOCK), slice(begin, end)

    def encode(self, region: slice, factor: float, records: Tensor) -> Tensor:
        for piece, elements, blocks in self._spans(region):
            encode(piece.values[elements], piece.residual[elements], factor, records[blocks])
        return records[region]

    def decode(self, region: slice, factor: float, records: Tensor, adds: bool = False) -> None:
        for piece, elements, blocks in self._spans(region):
            decode(records[blocks], factor, adds, piece.values[elements])


def _shares(pieces: list[Piece], all_blocks: int, size: int) -> list[_Share]:
    """The ranks own runs of blocks in turn, which are short enough that each has about two in a bucket."""
    run = max(1, min(all_blocks, _BUCKET_BLOCKS) // (2 * size))
    shares = [_Share() for _ in range(size)]
    for piece in pieces:
        count = block_count(len(piece.values))
        for begin in range(-(piece.first_block % run), count, run):
            shares[(piece.first_block + begin) // run % size].append(piece, max(begin, 0), min(begin + run, count))
    return shares


def average(channel: Channel, pieces: list[Piece], all_blocks: int, bits: int, loss_scale: float = 1) -> Tensor:
    """Replaces the values with their mean over the ranks, which has the same bits on each. Returns the blocks' scales.

    The values carry `loss_scale`, and the residuals and what travels do not.
    """
    rank, size, device = channel.rank, channel.size, pieces[0].values.device
    shares = _shares(pieces, all_blocks, size)
    lengths = [len(share) for share in shares]
    rows = sum(lengths) + (size - 1) * lengths[rank]
    memory = scratch(rows * record_bytes(bits), device).view(rows, record_bytes(bits))
    # A sum comes back to the memory from which its term was sent, and cannot arrive before that has left.
    wires = memory[: sum(lengths)].split(lengths)
    terms = list(memory[sum(lengths) :].unflatten(0, (size - 1, lengths[rank])))
    terms.insert(rank, wires[rank])
    count = 1 if device.type == "cuda" else max(1, math.ceil(max(lengths) / _CHUNK_BLOCKS))
    chunks = list(zip(*(cut(slice(0, length), count) for length in lengths), strict=True))

    def own_terms() -> Iterator[list[Tensor]]:
        for regions in chunks:
            yield [
                wires[rank] if owner == rank else shares[owner].encode(region, 1 / loss_scale, wires[owner])
                for owner, region in enumerate(regions)
            ]

    def sums(arrivals: Iterator[int]) -> Iterator[list[Tensor]]:
        for chunk in arrivals:
            region = chunks[chunk][rank]
            for term in terms[:rank] + terms[rank + 1 :]:
                shares[rank].decode(region, loss_scale, term, adds=True)
            yield [shares[rank].encode(region, 1 / loss_scale, wires[rank])] * size
            shares[rank].decode(region, loss_scale / size, wires[rank])

    arrivals = channel.all_to_all_in_chunks(
        own_terms(), [[term[regions[rank]] for term in terms] for regions in chunks]
    )
    places = [[wire[region] for wire, region in zip(wires, regions, strict=True)] for regions in chunks]
    for chunk in channel.all_to_all_in_chunks(sums(arrivals), places):
        for owner, region in enumerate(chunks[chunk]):
            if owner != rank:
                shares[owner].decode(region, loss_scale / size, wires[owner])
    return _scales_of(memory[: sum(lengths)]).clone()
