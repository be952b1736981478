"""Attention's result. A program holds a block of queries, and a running maximum and sum for each (Dao et al., 2022).

With too few queries to fill the GPU, programs along the grid's third axis split the keys, and `merge` joins their
states. A state in memory is a row of weighted values, then the maximum, then the sum.
"""

import triton
import triton.language as tl

from torch_singa_triton.attention.tiles import (
    LOG2_E,
    MASKED,
    as_tensors,
    dot,
    dropout_scale,
    exponential,
    first_feature,
    head_and_block,
    head_tiles,
    keep_mask,
    key_bounds,
    load_mask,
    load_tile,
    products,
    row_addresses,
    store_tile,
    visible,
)

STATE_EXTRA = tl.constexpr(4)  # floats after the weighted values: two, and padding to 16 bytes


@triton.jit
def _new_maximum(largest: tl.tensor, other: tl.tensor) -> tuple:
    """The new maximum, and what to subtract from scores, which is finite while all of them are masked."""
    most = tl.maximum(largest, other)
    return most, tl.where(most == MASKED, 0.0, most)


@triton.jit
def _finish(
    results: tl.tuple,
    batch_head: tl.tuple,
    first: tl.tensor,
    queries: tl.tensor,
    state: tl.tuple,
    dropout: tl.tuple,
    config: tl.constexpr,
) -> None:
    weighted, largest, total = state
    all_masked = total == 0  # a query that may see no key gives zeros
    result = weighted * tl.where(all_masked, 1.0, dropout_scale(dropout) / total)[:, None]
    store_tile(results[0], batch_head, first, queries, result, config)
    if config.base2:
        largest *= 1 / LOG2_E
    inside = (first + tl.arange(0, config.queries) < queries) & (first_feature(config) == 0)
    log_sums = row_addresses(results[1], batch_head, first, config.queries, 1, config)
    tl.store(log_sums, tl.where(all_masked, 0.0, largest + tl.log(total)), inside)


@triton.jit
def _state_addresses(
    states: tl.tensor, head: tl.tensor, split: tl.tensor, sizes: tl.tuple, config: tl.constexpr
) -> tuple:
    """The addresses of a split's weighted values and maxima, and the mask of its rows. A head has one block here."""
    query = tl.arange(0, config.queries)
    rows = states + ((split * sizes[0] + head) * sizes[2] + query) * (config.features + STATE_EXTRA)
    return rows[:, None] + tl.arange(0, config.features)[None, :], rows + config.features, query < sizes[2]


@triton.jit
def attend(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    mask: tl.tuple,
    results: tl.tuple,
    states: tl.tensor,
    sizes: tl.tuple,
    scale: tl.tensor,
    dropout: tl.tuple,
    config: tl.constexpr,
) -> None:
    sizes = as_tensors(sizes)
    all_heads, heads, queries, keys = sizes
    blocks = tl.cdiv(queries, config.queries)
    head, block = head_and_block(blocks, all_heads, config)
    first, feature = (blocks - 1 - block) * config.queries, first_feature(config)
    batch_head, key_batch_head = (head // heads, head % heads), (head // heads, head % heads // config.group)
    if config.base2:
        scale *= LOG2_E

    common, seen = key_bounds(first, keys, config)
    begin = 0
    if states is not None:
        span = tl.cdiv(tl.cdiv(seen, config.keys), tl.num_programs(2)) * config.keys
        begin = tl.program_id(2) * span
        seen = tl.minimum(seen, begin + span)
        common = tl.maximum(begin, tl.minimum(common, seen))

    if config.uses_tma:
        key_tiles = head_tiles(key, key_batch_head, keys, config)
        value_tiles = head_tiles(value, key_batch_head, keys, config)
    q = load_tile(query, batch_head, first, queries, feature, config.queries, config)
    weighted = tl.full((config.queries, config.features), 0, tl.float32)
    largest = tl.full((config.queries,), MASKED, tl.float32)
    total = tl.full((config.queries,), 0, tl.float32)
    for at_edge in tl.static_range(2):
        low, high = (common, seen) if at_edge else (begin, common)
        if low < high:  # without this test, ptxas waits after each wgmma instruction
            for start in range(low, high, config.keys):
                if config.uses_tma:
                    k = key_tiles.load([start, 0])
                else:
                    k = load_tile(key, key_batch_head, start, keys if at_edge else None, feature, config.keys, config)
                scores = products(q, k, (query, batch_head, first, queries), (key, key_batch_head, start, keys), config)
                scores *= scale
                if mask is not None:
                    scores += load_mask(mask, batch_head, first, start, sizes, config)
                if at_edge:
                    scores = tl.where(visible(first, start, keys, config), scores, MASKED)
                most, shift = _new_maximum(largest, tl.max(scores, 1))
                weights, rescale = exponential(scores - shift[:, None], config), exponential(largest - shift, config)
                largest, total = most, tl.fma(total, rescale, tl.sum(weights, 1))
                if dropout is not None:
                    weights = tl.where(keep_mask(dropout, head, first, start, sizes, config), weights, 0.0)
                if config.uses_tma:
                    v = value_tiles.load([start, 0])
                else:
                    v = load_tile(value, key_batch_head, start, keys if at_edge else None, feature, config.keys, config)
                weighted = dot(weights.to(v.dtype), v, weighted * rescale[:, None], config)

    if states is None:
        _finish(results, batch_head, first, queries, (weighted, largest, total), dropout, config)
    else:
        values, extras, inside = _state_addresses(states, head, tl.program_id(2), sizes, config)
        tl.store(values, weighted, inside[:, None])
        tl.store(extras, largest, inside)
        tl.store(extras + 1, total, inside)


@triton.jit
def merge(
    states: tl.tensor, splits: tl.tensor, results: tl.tuple, sizes: tl.tuple, dropout: tl.tuple, config: tl.constexpr
) -> None:
    head = tl.program_id(0)
    weighted = tl.full((config.queries, config.features), 0, tl.float32)
    largest = tl.full((config.queries,), MASKED, tl.float32)
    total = tl.full((config.queries,), 0, tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        values, extras, inside = _state_addresses(states, head, split, sizes, config)
        its_largest = tl.load(extras, inside, 0.0)
        most, shift = _new_maximum(largest, its_largest)
        rescale, its_rescale = exponential(largest - shift, config), exponential(its_largest - shift, config)
        weighted = weighted * rescale[:, None] + tl.load(values, inside[:, None], 0.0) * its_rescale[:, None]
        largest, total = most, total * rescale + tl.load(extras + 1, inside, 0.0) * its_rescale
    _finish(results, (head // sizes[1], head % sizes[1]), 0, sizes[2], (weighted, largest, total), dropout, config)
