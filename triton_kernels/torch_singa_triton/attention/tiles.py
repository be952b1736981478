"""What attention's forward and backward kernels share: which program takes which block, and how scores are made.

An operand is a pointer with its strides for batch, head and position. `batch_head` indexes the first two.
`sizes` counts the query heads in the whole batch, those in one batch member, the queries, and the keys.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from torch_singa_triton.matmul.tf32 import rounded

LOG2_E = tl.constexpr(1.4426950408889634)
MASKED = tl.constexpr(float("-inf"))
# The heads whose blocks start together, longest first. With more, their keys would not stay in the L2 cache.
_HEADS_TOGETHER = tl.constexpr(16)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Config:
    """What is compiled into a kernel."""

    queries: int  # in a block
    keys: int
    features: int  # in a tile. If the width is larger, the grid's second axis picks a program's part of the result.
    width: int
    group: int  # the heads of queries that share one of keys
    causal: bool
    mask_has_rows: bool  # false if all queries share one row of the mask
    precision: str
    base2: bool  # whether scores are scaled for exp2 at once, which saves a multiplication and rounds once more
    alignment: int  # divides every stride but the mask's
    mask_alignment: int  # divides the mask's strides and the number of keys
    wide: bool
    uses_tma: bool = False  # whether Hopper's tensor memory accelerator loads the keys and values


@triton.jit
def as_tensors(sizes: tl.tuple) -> list:
    """Makes each size a tensor, since Triton passes a size of one as a constant."""
    return [tl.full((), 0, tl.int32) + size for size in sizes]


@triton.jit
def head_and_block(blocks: tl.tensor, heads: tl.tensor, config: tl.constexpr) -> tuple:
    """This program's head, counted across the batch, and the number of its block in the order of launching."""
    program = tl.program_id(0).to(tl.int64 if config.wide else tl.int32)
    first = program // (blocks * _HEADS_TOGETHER) * _HEADS_TOGETHER
    together = tl.minimum(heads - first, _HEADS_TOGETHER)
    program -= first * blocks
    return first + program % together, program // together


@triton.jit
def first_feature(config: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * config.features if config.features < config.width else 0


@triton.jit
def row_addresses(
    operand: tl.tuple,
    batch_head: tl.tuple,
    start: tl.tensor,
    rows: tl.constexpr,
    alignment: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    # Rounding to the alignment changes nothing, but shows the compiler that loads of 16 bytes are aligned.
    stride = tl.cast(operand[3], tl.int64 if config.wide else tl.int32) // alignment * alignment
    head = tl.cast(batch_head[0], tl.int64) * operand[1] + tl.cast(batch_head[1], tl.int64) * operand[2]
    first_row = operand[0] + (head // alignment * alignment + tl.cast(start, tl.int64) * stride)
    return first_row + tl.arange(0, rows) * stride


@triton.jit
def load_tile(
    operand: tl.tuple,
    batch_head: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    feature: tl.tensor,
    rows: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Gives zeros past the width, and in the rows from `end` on unless that is None."""
    features = feature + tl.arange(0, config.features)[None, :]
    inside = features < config.width if config.width % config.features else tl.full((1, 1), 1, tl.int1)
    if end is not None:
        inside = inside & (tl.arange(0, rows)[:, None] < end - start)
    addresses = row_addresses(operand, batch_head, start, rows, config.alignment, config)
    return tl.load(addresses[:, None] + features, inside, 0.0)


@triton.jit
def head_tiles(operand: tl.tuple, batch_head: tl.tuple, keys: tl.tensor, config: tl.constexpr) -> tl.tensor_descriptor:
    """TMA's descriptor of one head's keys or values. It gives zeros past the last key and past the width."""
    head = tl.cast(batch_head[0], tl.int64) * operand[1] + tl.cast(batch_head[1], tl.int64) * operand[2]
    first = operand[0] + head
    return tl.make_tensor_descriptor(first, [keys, config.width], [operand[3], 1], [config.keys, config.features])


@triton.jit
def store_tile(
    operand: tl.tuple, batch_head: tl.tuple, start: tl.tensor, end: tl.tensor, tile: tl.tensor, config: tl.constexpr
) -> None:
    features = first_feature(config) + tl.arange(0, config.features)[None, :]
    inside = (features < config.width) & (tl.arange(0, tile.shape[0])[:, None] < end - start)
    rows = row_addresses(operand, batch_head, start, tile.shape[0], config.alignment, config)
    tl.store(rows[:, None] + features, tile.to(operand[0].dtype.element_ty), inside)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, config: tl.constexpr) -> tl.tensor:
    rounds: tl.constexpr = config.precision == "tf32"
    return tl.dot(rounded(a, rounds), rounded(b, rounds), total, input_precision=config.precision)


@triton.jit
def products(a: tl.tensor, b: tl.tensor, a_source: tl.tuple, b_source: tl.tuple, config: tl.constexpr) -> tl.tensor:
    """a @ b.T. Rows that are wider than a tile are loaded in parts: each source has load_tile's first arguments."""
    if config.features >= config.width:
        result = dot(a, tl.trans(b), None, config)
    else:
        result = tl.full((a.shape[0], b.shape[0]), 0, tl.float32)
        for feature in tl.range(0, config.width, config.features, num_stages=1):
            left = load_tile(a_source[0], a_source[1], a_source[2], a_source[3], feature, a.shape[0], config)
            right = load_tile(b_source[0], b_source[1], b_source[2], b_source[3], feature, b.shape[0], config)
            result = dot(left, tl.trans(right), result, config)
    return result


@triton.jit
def key_bounds(first_query: tl.tensor, keys: tl.tensor, config: tl.constexpr) -> tuple:
    """The end of the whole blocks of keys that all of a block's queries see, and of the keys that any sees."""
    common, seen = keys, keys
    if config.causal:
        common, seen = tl.minimum(keys, first_query), tl.minimum(keys, first_query + config.queries)
    return common // config.keys * config.keys, seen


@triton.jit
def visible(first_query: tl.tensor, first_key: tl.tensor, keys: tl.tensor, config: tl.constexpr) -> tl.tensor:
    if config.causal:
        keys = tl.minimum(keys, first_query + 1 + tl.arange(0, config.queries)[:, None])
    return tl.arange(0, config.keys)[None, :] < keys - first_key


@triton.jit
def load_mask(
    mask: tl.tuple,
    batch_head: tl.tuple,
    first_query: tl.tensor,
    first_key: tl.tensor,
    sizes: tl.tuple,
    config: tl.constexpr,
) -> tl.tensor:
    """The additive mask of a block, as [queries, keys] or [1, keys]."""
    key = first_key + tl.arange(0, config.keys)[None, :]
    inside = key < sizes[3] // config.mask_alignment * config.mask_alignment
    if config.mask_has_rows:
        rows = row_addresses(mask, batch_head, first_query, config.queries, config.mask_alignment, config)
        inside = inside & (first_query + tl.arange(0, config.queries)[:, None] < sizes[2])
    else:
        rows = row_addresses(mask, batch_head, 0, 1, config.mask_alignment, config)
    return tl.load(rows[:, None] + key, inside, 0.0).to(tl.float32)


@triton.jit
def exponential(x: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """exp of a difference of scores. Triton's exp2 would spend three more instructions on results below 2^-126."""
    if not config.base2:
        x *= LOG2_E
    if _INTERPRETED:
        result = tl.exp2(x)
    else:
        result = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return result


@triton.jit
def keep_mask(
    dropout: tl.tuple,
    head: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    sizes: tl.tuple,
    config: tl.constexpr,
) -> tl.tensor:
    """The weights that dropout keeps, as [queries, keys]. Each query has its own Philox counters, one for four keys."""
    probability, seed, counter = dropout
    rows = head.to(tl.int64) * sizes[2] + first_query + tl.arange(0, config.queries)
    counters = rows * ((sizes[3] + 3) // 4) + counter + first_key // 4
    a, b, c, d = tl.randint4x(seed, counters[:, None] + tl.arange(0, config.keys // 4)[None, :])
    least = (probability * 4294967296.0).to(tl.int64).to(tl.uint32)
    return tl.reshape(
        tl.join(tl.join(a >= least, c >= least), tl.join(b >= least, d >= least)), config.queries, config.keys
    )


@triton.jit
def dropout_scale(dropout: tl.tuple) -> tl.tensor:
    """The factor that makes up for the dropped weights."""
    return 1.0 if dropout is None else (1 / (1 - dropout[0])).to(tl.float32)
