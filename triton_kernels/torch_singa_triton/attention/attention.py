"""Scaled dot-product attention and its gradients: the choice of blocks, and the launches.

Operands are [batch, head, position, feature], with contiguous features. The results are those of
csrc/cpu/kernels/attention/, except that the weights are rounded to the operands' type before they multiply the values.
A product of float32 factors is three of TF32 ones, which keeps 21 bits of each factor and uses the tensor cores.
"""

import dataclasses
import math
from typing import NamedTuple

import triton

from torch_singa_triton.attention.backward import key_gradients, query_gradient
from torch_singa_triton.attention.forward import STATE_EXTRA, attend, merge
from torch_singa_triton.attention.tiles import Config
from torch_singa_triton.ir.attributes import AttentionOptions
from torch_singa_triton.ir.task import DTYPES, Target, Task, View
from torch_singa_triton.launch.launches import Argument, Count, Launches, Pointer, Scalar

_LEAST = 16  # the fewest rows or features that tl.dot takes
_WARP_GROUP_ROWS = 64  # what four warps multiply at once on sm_90
_VECTOR_BYTES = 16  # the widest load
_MOST_ROW_BYTES = 512  # of a tile. Wider heads go in parts, each of which makes the scores again.
_TIMED_SCORES = 1 << 22  # with fewer, no choice of blocks saves as much time as compiling it takes
_LEAST_SPLIT_KEYS = 256  # for each split of a head's keys, to pay for the merging
_MOST_SPLITS = 32  # which are merged one after the other
_PROGRAMS_PER_MULTIPROCESSOR = 2  # to hide the latency of memory
_SHARED_SLACK = 2 << 10  # for reductions, the rows' statistics and alignment


class Blocks(NamedTuple):
    """A program holds a block of queries and loops over blocks of keys, or the reverse for the keys' gradients.

    In backward, `held` is a multiple of `looped`.
    """

    held: int
    looped: int
    warps: int
    stages: int


Table = dict[tuple[int, int], tuple[list[Blocks], list[Blocks]]]

# By the bytes of an element and the most features. The first list is for sm_90, which multiplies from shared memory,
# and the second for other GPUs, which need registers for the factors. Each begins with its default, and none spills.
_FORWARD: Table = {
    (2, 64): (
        [Blocks(128, 64, 8, 3), Blocks(128, 64, 4, 3), Blocks(128, 128, 8, 3), Blocks(64, 64, 4, 3)],
        [Blocks(128, 64, 4, 3), Blocks(128, 64, 8, 3), Blocks(64, 64, 4, 3)],
    ),
    (2, 128): ([Blocks(128, 64, 8, 3), Blocks(64, 64, 4, 3)], [Blocks(128, 32, 8, 3), Blocks(64, 64, 4, 3)]),
    (2, 256): ([Blocks(128, 32, 8, 3)], [Blocks(64, 16, 8, 3)]),
    (4, 64): ([Blocks(128, 32, 8, 2)], [Blocks(64, 16, 4, 2)]),
    (4, 128): ([Blocks(16, 16, 4, 2)], [Blocks(32, 32, 8, 2)]),
}
_QUERY_GRADIENT: Table = {
    (2, 64): (
        [Blocks(64, 64, 4, 3), Blocks(128, 64, 8, 3), Blocks(128, 32, 4, 3)],
        [Blocks(64, 64, 4, 3), Blocks(128, 64, 8, 3)],
    ),
    (2, 128): ([Blocks(128, 64, 8, 3), Blocks(128, 16, 8, 3)], [Blocks(128, 16, 8, 3)]),
    (2, 256): ([Blocks(64, 32, 8, 2)], [Blocks(32, 32, 8, 2)]),
    (4, 64): ([Blocks(32, 32, 8, 2)], [Blocks(32, 32, 8, 2)]),
    (4, 128): ([Blocks(16, 16, 4, 2)], [Blocks(16, 16, 4, 2)]),
}
_KEY_GRADIENTS: Table = {  # a candidate pairs the entries at one index of this table and the one above
    (2, 64): (
        [Blocks(64, 64, 4, 3), Blocks(128, 64, 8, 3), Blocks(64, 32, 4, 3)],
        [Blocks(128, 32, 8, 3), Blocks(128, 64, 8, 3)],
    ),
    (2, 128): ([Blocks(128, 32, 8, 3), Blocks(128, 16, 8, 3)], [Blocks(128, 16, 8, 3)]),
    (2, 256): ([Blocks(32, 32, 8, 2)], [Blocks(32, 32, 8, 2)]),
    (4, 64): ([Blocks(32, 16, 4, 2)], [Blocks(32, 32, 8, 2)]),
    (4, 128): ([Blocks(16, 16, 4, 2)], [Blocks(16, 16, 4, 2)]),
}
# For sm_90 and 16 bits, up to this many features. TMA needs no registers for addresses.
_MOST_TMA_FEATURES, _WITH_TMA = 128, [Blocks(128, 64, 8, 3), Blocks(128, 128, 8, 3)]
_FEW_QUERIES = Blocks(_LEAST, 64, 4, 3)


def _strides(view: View) -> tuple[int, ...]:
    """The strides of batch, head and position. A size of one gets zero, so that it causes no new compilation."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(view.sizes[:3], view.strides, strict=False))


def _alignment(dtype: str, counts: list[int]) -> int:
    elements = _VECTOR_BYTES // DTYPES[dtype][1]
    return elements if math.gcd(elements, *counts) == elements else 1


def _with_groups_as_queries(task: Task) -> Task:
    """When each head has one query, those that share their keys can be one block, which reads the keys once."""
    heads, key_heads = task.inputs[0].sizes[1], task.inputs[1].sizes[1]

    def regrouped(view: View) -> View:
        sizes = (view.sizes[0], key_heads, heads // key_heads, *view.sizes[3:])
        strides = (view.strides[0], view.strides[1] * sizes[2], view.strides[1], *view.strides[3:])
        return View(view.dtype, sizes, strides)

    inputs = tuple(view if index in (1, 2) else regrouped(view) for index, view in enumerate(task.inputs))
    return dataclasses.replace(task, inputs=inputs, outputs=tuple(map(regrouped, task.outputs)))


class _Attention:
    def __init__(self, task: Task, target: Target) -> None:
        self.task, self.target = task, target
        options = task.attributes_as(AttentionOptions)
        self.causal, masked, drops = options.causal, options.masked, options.drops
        if task.op == "attention" and task.inputs[0].sizes[2] == 1 and not self.causal:
            task = _with_groups_as_queries(task)
        views = task.inputs + task.outputs
        # Config's alignments say all that the kernels need to know of the strides.
        self.operands: list[Argument] = [
            (Pointer(i, view.dtype), *map(Count, _strides(view))) for i, view in enumerate(views)
        ]
        self.mask_view = task.inputs[-1] if masked else None
        self.mask_has_rows = masked and _strides(task.inputs[-1])[2] != 0
        self.mask = self.operands[len(task.inputs) - 1] if masked else None
        self.dropout = (Scalar(1, "float64"), Scalar(2, "int64"), Scalar(3, "int64")) if drops else None

        self.dtype = task.inputs[0].dtype
        batch, heads, self.queries, self.width = task.inputs[0].sizes
        _, key_heads, self.keys, _ = task.inputs[1].sizes
        self.heads, self.key_heads = batch * heads, batch * key_heads
        self.sizes = Count(self.heads), heads, Count(self.queries), Count(self.keys)
        self.element = DTYPES[self.dtype][1]
        self.features = min(max(triton.next_power_of_2(self.width), _LEAST), _MOST_ROW_BYTES // self.element)
        self.parts = triton.cdiv(self.width, self.features)
        self.may_split = self.queries <= _LEAST and not self.causal and self.parts == 1
        tiled = [view for view in task.inputs[: len(task.inputs) - masked] + task.outputs if len(view.sizes) == 4]
        self.alignment = _alignment(self.dtype, [stride for view in tiled for stride in _strides(view)])

    def config(self, queries: int, keys: int) -> Config:
        mask = self.mask_view
        return Config(
            queries,
            keys,
            self.features,
            self.width,
            self.heads // self.key_heads,
            self.causal,
            self.mask_has_rows,
            precision="ieee" if self.element == 2 else "tf32" if self.task.tf32 else "tf32x3",
            base2=self.element == 2 and mask is None,  # a mask's least finite number would overflow
            alignment=self.alignment,
            mask_alignment=_alignment(mask.dtype, [*_strides(mask), self.keys]) if mask else 1,
            wide=self.task.wide,
        )

    def shared_bytes(self, blocks: Blocks) -> int:
        """An upper bound on the shared memory that Triton allocates."""
        row, scores = self.features * self.element, blocks.held * blocks.looped
        held = (1 if self.task.op == "attention" else 2) * blocks.held * row
        stage = 2 * blocks.looped * row
        if self.mask_view and self.mask_has_rows:
            stage += scores * DTYPES[self.mask_view.dtype][1]
        if self.element == 4:  # factors are split in two, and weights change their layout
            held = 2 * held + 4 * scores
        return held + blocks.stages * stage + (scores if self.dropout else 0) + _SHARED_SLACK

    def fitted(self, blocks: Blocks) -> Blocks:
        while self.shared_bytes(blocks) > self.target.shared_bytes:
            if blocks.stages > 2:
                blocks = blocks._replace(stages=blocks.stages - 1)
            elif blocks.held > blocks.looped:
                blocks = blocks._replace(held=blocks.held // 2, warps=4)
            elif blocks.looped > _LEAST:
                blocks = blocks._replace(looped=blocks.looped // 2)
            else:
                raise NotImplementedError(f"attention does not fit {self.target.shared_bytes} bytes of shared memory")
        return blocks

    def choices(self, table: Table, length: int) -> list[Blocks]:
        """The table's blocks that are worth timing. `length` counts the positions that programs hold parts of."""
        row = next(row for (size, most), row in table.items() if size == self.element and self.features <= most)
        listed = row[self.target.capability != 90]
        if self.task.op == "attention_grad" and (self.mask_has_rows or self.dropout):  # which need registers too
            listed = [blocks._replace(looped=max(blocks.looped // 2, _LEAST)) for blocks in listed]
        if length <= _WARP_GROUP_ROWS:
            listed = [
                Blocks(_WARP_GROUP_ROWS, min(blocks.looped, _WARP_GROUP_ROWS), 4, blocks.stages)
                if blocks.held > _WARP_GROUP_ROWS
                else blocks
                for blocks in listed
            ]
        timed = self.heads * self.queries * self.keys >= _TIMED_SCORES or self.target.is_lenient
        return [self.fitted(blocks) for blocks in (listed if timed else listed[:1])]

    def splits(self) -> int:
        """Among how many programs the keys of one head are split."""
        if not self.may_split:
            return 1
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * self.target.multiprocessors // self.heads
        return max(1, min(wanted, self.keys // _LEAST_SPLIT_KEYS, _MOST_SPLITS))

    def suits_tma(self) -> bool:
        has_rows = all(_strides(view)[2] for view in self.task.inputs[1:3])
        is_narrow = self.features <= _MOST_TMA_FEATURES
        is_aligned = self.alignment > 1 and not self.task.misaligned & {1, 2}
        return self.target.capability == 90 and self.element == 2 and is_narrow and has_rows and is_aligned

    def forward(self, blocks: Blocks, uses_tma: bool = False) -> Launches:
        launches, splits = Launches(self.task), self.splits()
        config = dataclasses.replace(self.config(blocks.held, blocks.looped), uses_tma=uses_tma)
        results, states = tuple(self.operands[-2:]), None
        # A growing cache will need splits, and should not have to wait for their kernels then.
        if splits > 1 or (self.may_split and self.task.sizes_vary):
            states = launches.scratch(
                "float32", splits * self.heads * self.queries * (self.features + STATE_EXTRA.value)
            )
        grid = self.heads * triton.cdiv(self.queries, blocks.held), self.parts, splits
        arguments = *self.operands[:3], self.mask, results, states, self.sizes, Scalar(0, "float32"), self.dropout
        launches.add(attend, grid, *arguments, warps=blocks.warps, stages=blocks.stages, config=config)
        if states:
            launches.add(merge, (self.heads,), states, Count(splits), results, self.sizes, self.dropout, config=config)
        return launches

    def backward(self, by_query: Blocks, by_key: Blocks) -> Launches:
        launches = Launches(self.task)
        # The second kernel must read only the statistics that the first has written.
        by_key = by_key._replace(looped=min(by_key.looped, by_query.held))
        query_blocks = triton.cdiv(self.queries, by_query.held)
        padded = query_blocks * by_query.held
        inputs = *self.operands[:4], self.mask
        rest = (
            launches.scratch("float32", 2 * self.heads * padded),
            padded,
            self.sizes,
            Scalar(0, "float32"),
            self.dropout,
        )
        launches.add(
            query_gradient,
            (self.heads * query_blocks, self.parts),
            *(*inputs, tuple(self.operands[4:6]), self.operands[-3], *rest),
            warps=by_query.warps,
            stages=by_query.stages,
            config=self.config(by_query.held, by_query.looped),
        )
        launches.add(
            key_gradients,
            (self.key_heads * triton.cdiv(self.keys, by_key.held), self.parts),
            *(*inputs, tuple(self.operands[-2:]), *rest),
            warps=by_key.warps,
            stages=by_key.stages,
            config=self.config(by_key.looped, by_key.held),
        )
        return launches


def lower(task: Task, target: Target) -> list[Launches]:
    attention = _Attention(task, target)
    if task.op == "attention_grad":
        by_query = attention.choices(_QUERY_GRADIENT, attention.queries)
        pairs = zip(by_query, attention.choices(_KEY_GRADIENTS, attention.keys), strict=True)
        return [attention.backward(*pair) for pair in dict.fromkeys(pairs)]
    if attention.queries <= _LEAST:
        return [attention.forward(attention.fitted(_FEW_QUERIES))]
    choices = list(dict.fromkeys(attention.choices(_FORWARD, attention.queries)))
    with_tma = map(attention.fitted, _WITH_TMA if len(choices) > 1 and attention.suits_tma() else [])
    return [*map(attention.forward, choices), *(attention.forward(blocks, uses_tma=True) for blocks in with_tma)]
