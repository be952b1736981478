"""The codecs of int8, diloco, fp16 and bf16: the native kernels against torch's ops, which `cuda` tensors use."""

import math

import pytest
import torch
from support import assert_same

from torch_singa_distributed import _half, _quantize

VALUES = {
    "normal": torch.randn,
    "zeros": torch.zeros,
    "ties": lambda count: torch.randint(-14, 15, (count,)) / 2,
    "all sizes": lambda count: torch.randn(count) * torch.logspace(-44, 37, count),
    "non-finite": lambda count: torch.randn(count).index_fill(0, torch.tensor(count // 2), math.inf),
    "nan": lambda count: torch.randn(count).index_fill(0, torch.tensor(0), math.nan),
}


def round_trip(encode, decode, values, residual, bits):
    records = torch.empty(_quantize.block_count(len(values)), _quantize.record_bytes(bits), dtype=torch.uint8)
    encode(values, residual := residual.clone(), 0.5, records)
    decode(records, 1, False, decoded := torch.empty_like(values))
    decode(records, 0.25, True, added := torch.ones_like(values))
    return decoded, residual, added, records[:, 4:]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("count", [1, 255, 256, 1301])
@pytest.mark.parametrize("kind", VALUES)
def test_quantizing_loses_nothing_but_non_finite_blocks(kind, count, bits):
    values = VALUES[kind](count)
    before = values.flip(0).nan_to_num(0, 0, 0) / 64 * (kind == "normal")
    found = round_trip(_quantize.encode, _quantize.decode, values, before, bits)
    expected = round_trip(_quantize.encode_with_torch, _quantize.decode_with_torch, values, before, bits)
    assert_same(found, expected, rtol=0, atol=0)
    for total, decoded, residual in zip(*(v.split(256) for v in (before + values / 2, *found[:2])), strict=True):
        if total.isfinite().all():
            assert_same(residual, total - decoded, rtol=0, atol=0)
            half_level = max(total.abs().max() / (2**bits - 2), torch.finfo().tiny)
            assert residual.abs().max() <= 1.0001 * half_level
        else:
            assert decoded.isnan().all() and not residual.any()


@pytest.mark.parametrize("size", [1, 3, 64, 1024])
def test_ranks_own_equal_shares(size):
    pieces, first = [], 0
    for length in (1, 7_000_000, 300, 2_000_001):
        pieces.append(_quantize.Piece(torch.empty(length, device="meta"), None, first))
        first += _quantize.block_count(length)
    lengths = list(map(len, _quantize._shares(pieces, first, size)))
    assert sum(lengths) == first and max(lengths) <= 1.25 * first / size


@pytest.mark.parametrize("wire", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", VALUES)
def test_the_native_16_bit_conversions_are_torchs(kind, wire):
    values, factors, region = VALUES[kind](1301), torch.tensor([2.0, 2.0**-14, 1 / 3]), slice(3, 1300)
    results = []
    for make in (_half._NativeBucket, _half._Bucket):
        bucket = make(values.clone(), [5, 1000, 296], torch.zeros(1301, dtype=wire))
        bounds, encoded = bucket.bounds(), bucket.encode(region, factors)
        bucket.decode(region, encoded, 1 / factors)
        bucket.decode(region, encoded, factors, adds=True)
        results.append([bounds, bucket.wire, bucket.flat])
    assert_same(*results, rtol=0, atol=0)
