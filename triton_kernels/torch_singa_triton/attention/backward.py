"""Attention's gradients. Each block of weights is made again from the saved log-sum-exp, once by the program that holds
its queries and once by the one that holds its keys, so that every sum has one owner and a fixed order.

The first kernel stores `statistics` for the second. For each head they are a padded row of its queries' log-sum-exps,
and then a row of deltas, each the dot product of a query's result with that result's gradient.
"""

import triton
import triton.language as tl

from torch_singa_triton.attention.tiles import (
    LOG2_E,
    as_tensors,
    dot,
    dropout_scale,
    exponential,
    first_feature,
    head_and_block,
    keep_mask,
    key_bounds,
    load_mask,
    load_tile,
    products,
    row_addresses,
    store_tile,
    visible,
)


@triton.jit
def _weights(
    product: tl.tensor, scale: tl.tensor, added: tl.tensor, log_sum: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    if config.base2:
        excess = tl.fma(product, scale * LOG2_E, -log_sum)
    elif added is None:
        excess = product * scale - log_sum
    else:
        excess = product * scale + added - log_sum
    return exponential(excess, config)


@triton.jit
def query_gradient(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    result_grad: tl.tuple,
    mask: tl.tuple,
    saved: tl.tuple,
    query_grad: tl.tuple,
    statistics: tl.tensor,
    padded: tl.tensor,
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

    rows = first + tl.arange(0, config.queries)
    # Queries past the last get no weight, whatever the mask adds.
    log_sum = tl.load(
        row_addresses(saved[1], batch_head, first, config.queries, 1, config), rows < queries, float("inf")
    )
    if config.base2:
        log_sum *= LOG2_E
    delta = tl.full((config.queries,), 0, tl.float32)
    for part in range(0, config.width, config.features):
        result = load_tile(saved[0], batch_head, first, queries, part, config.queries, config).to(tl.float32)
        part_grad = load_tile(result_grad, batch_head, first, queries, part, config.queries, config).to(tl.float32)
        delta += tl.sum(result * part_grad, 1)
    row_statistics = statistics + head.to(tl.int64) * padded * 2 + rows
    tl.store(row_statistics, log_sum, feature == 0)
    tl.store(row_statistics + padded, delta, feature == 0)

    q = load_tile(query, batch_head, first, queries, feature, config.queries, config)
    out_grad = load_tile(result_grad, batch_head, first, queries, feature, config.queries, config)
    grad = tl.full((config.queries, config.features), 0, tl.float32)
    common, seen = key_bounds(first, keys, config)
    for at_edge in tl.static_range(2):
        low, high = (common, seen) if at_edge else (0, common)
        if low < high:  # without this test, ptxas waits after each wgmma instruction
            for start in range(low, high, config.keys):
                k = load_tile(key, key_batch_head, start, keys if at_edge else None, feature, config.keys, config)
                v = load_tile(value, key_batch_head, start, keys if at_edge else None, feature, config.keys, config)
                product = products(
                    q, k, (query, batch_head, first, queries), (key, key_batch_head, start, keys), config
                )
                weight_grad = products(
                    out_grad, v, (result_grad, batch_head, first, queries), (value, key_batch_head, start, keys), config
                )
                added = None if mask is None else load_mask(mask, batch_head, first, start, sizes, config)
                weights = _weights(product, scale, added, log_sum[:, None], config)
                if dropout is not None:
                    keep = keep_mask(dropout, head, first, start, sizes, config)
                    weight_grad = tl.where(keep, weight_grad * dropout_scale(dropout), 0.0)
                score_grad = weights * (weight_grad - delta[:, None])
                if at_edge:
                    score_grad = tl.where(visible(first, start, keys, config), score_grad, 0.0)
                grad = dot(score_grad.to(k.dtype), k, grad, config)
    store_tile(query_grad, batch_head, first, queries, grad * scale, config)


@triton.jit
def key_gradients(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    result_grad: tl.tuple,
    mask: tl.tuple,
    grads: tl.tuple,
    statistics: tl.tensor,
    padded: tl.tensor,
    sizes: tl.tuple,
    scale: tl.tensor,
    dropout: tl.tuple,
    config: tl.constexpr,
) -> None:
    """Blocks of scores are [keys, queries] here, so that they enter the next products from registers."""
    sizes = as_tensors(sizes)
    all_heads, heads, queries, keys = sizes
    key_head, block = head_and_block(tl.cdiv(keys, config.keys), all_heads // config.group, config)
    first, feature = block * config.keys, first_feature(config)
    key_batch_head = (key_head // (heads // config.group), key_head % (heads // config.group))

    k = load_tile(key, key_batch_head, first, keys, feature, config.keys, config)
    v = load_tile(value, key_batch_head, first, keys, feature, config.keys, config)
    key_grad = tl.full((config.keys, config.features), 0, tl.float32)
    value_grad = tl.full((config.keys, config.features), 0, tl.float32)
    unmasked_from = first + config.keys if config.causal else 0  # queries from here on see all these keys
    for at_edge in tl.static_range(2 if config.causal else 1):
        low, high = (first, tl.minimum(unmasked_from, queries)) if at_edge else (unmasked_from, queries)
        if low < high:  # for ptxas, as in query_gradient
            for step in range(tl.cdiv(high - low, config.queries) * config.group):
                start, member = low + step // config.group * config.queries, step % config.group
                head = key_head * config.group + member
                batch_head = key_batch_head[0], key_batch_head[1] * config.group + member
                q = load_tile(query, batch_head, start, queries, feature, config.queries, config)
                out_grad = load_tile(result_grad, batch_head, start, queries, feature, config.queries, config)
                row_statistics = statistics + (head.to(tl.int64) * padded * 2 + start) + tl.arange(0, config.queries)
                product = products(
                    k, q, (key, key_batch_head, first, keys), (query, batch_head, start, queries), config
                )
                added = None if mask is None else tl.trans(load_mask(mask, batch_head, start, first, sizes, config))
                weights = _weights(product, scale, added, tl.load(row_statistics)[None, :], config)
                if at_edge:
                    sees = tl.arange(0, config.queries)[None, :] >= first - start + tl.arange(0, config.keys)[:, None]
                    weights = tl.where(sees, weights, 0.0)
                weight_grad = products(
                    v, out_grad, (value, key_batch_head, first, keys), (result_grad, batch_head, start, queries), config
                )
                used = weights
                if dropout is not None:
                    keep = tl.trans(keep_mask(dropout, head, start, first, sizes, config))
                    used = tl.where(keep, weights, 0.0)
                    weight_grad = tl.where(keep, weight_grad * dropout_scale(dropout), 0.0)
                value_grad = dot(used.to(q.dtype), out_grad, value_grad, config)
                score_grad = weights * (weight_grad - tl.load(row_statistics + padded)[None, :])
                key_grad = dot(score_grad.to(q.dtype), q, key_grad, config)
    store_tile(grads[0], key_batch_head, first, keys, key_grad * scale, config)
    store_tile(grads[1], key_batch_head, first, keys, value_grad * dropout_scale(dropout), config)
