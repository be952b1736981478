"""A table whose rows are spread over the ranks' servers. The owner of a row applies the optimizer to it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_singa_distributed import _loss_scale
from torch_singa_distributed._link import Link
from torch_singa_distributed._messages import NOTHING, Message
from torch_singa_distributed._method import Counters
from torch_singa_distributed._server import Shard, rows_of, server_of
from torch_singa_distributed._steps import Steps

_ADAGRAD_EPSILON = 1e-10  # torch.optim.Adagrad's


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _coalesce(rows: list[Tensor], values: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The distinct rows in order, and the sum of the values of each."""
    distinct, places = torch.cat(rows).unique(return_inverse=True)
    terms = torch.cat(values)
    return distinct, terms.new_zeros(len(distinct), terms.shape[1]).index_add_(0, places, terms)


class TableShard(Shard):
    def __init__(self, weight: Tensor, uses_adagrad: bool, max_norm: float | None, norm_type: float) -> None:
        self.weight = weight
        self.square_sums = torch.zeros_like(weight, dtype=_wide(weight.dtype)) if uses_adagrad else None
        self._max_norm, self._norm_type = max_norm, norm_type

    def convert(self, dtype: torch.dtype) -> None:
        self.weight = self.weight.to(dtype)
        if self.square_sums is not None:
            self.square_sums = self.square_sums.to(_wide(dtype))

    def apply(self, updates: list[Message]) -> None:
        if any(math.isnan(update.rate) for update in updates) or not any(len(update.rows) for update in updates):
            return
        terms = [update.values_as(_wide(self.weight.dtype)).view(-1, self.weight.shape[1]) for update in updates]
        rows, gradient = _coalesce([update.rows for update in updates], terms)
        if self.square_sums is not None:
            self.square_sums[rows] = sums = self.square_sums[rows].addcmul_(gradient, gradient)
            gradient /= sums.sqrt_().add_(_ADAGRAD_EPSILON)
        self.weight[rows] = self.weight[rows].add_(gradient, alpha=-updates[0].rate)

    def read(self, reader: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self._max_norm is not None and len(rows):
            torch.embedding_renorm_(self.weight, rows, self._max_norm, self._norm_type)
        return NOTHING, self.weight[rows]


class _Gradient(NamedTuple):
    rows: Tensor
    values: Tensor  # on the model's device
    loss_scale: Tensor | None


class Table(Counters):
    """This rank's view of the whole table."""

    def __init__(self, link: Link, shard: TableShard, count: int, lr: float, description: str) -> None:
        super().__init__()
        self.shard, self.lr = shard, lr
        self.backward_passes = Steps([self])  # a DDP model that has the table puts its own here
        self._link, self._count = link, count
        self._regions = [rows_of(rank, link.size, count) for rank in range(link.size)]
        self._staleness = int(link.mode.value) if link.mode.name == "async" else 0
        self._gradients: list[_Gradient] = []
        self._client = server_of(link).serve(shard, description, self._staleness, self.count_sent)
        _loss_scale.install()

    def _by_owner(self, rows: Tensor) -> list[slice]:
        edges = torch.searchsorted(rows, rows.new_tensor([region.stop for region in self._regions])).tolist()
        return [slice(begin, end) for begin, end in zip([0, *edges], edges, strict=False)]

    def fetch(self, rows: Tensor, device: torch.device, trains: bool) -> Tensor:
        """The values of distinct rows, which are in order. If it `trains`, their gradient goes into the next push."""
        self.backward_passes.before_forward()
        clock, weight = self.steps - self._staleness, self.shard.weight
        replies = [
            self._client.pull(owner, clock, rows[part] - self._regions[owner].start)
            for owner, part in enumerate(self._by_owner(rows))
            if part.start < part.stop
        ]
        parts = [reply.values_as(weight.dtype) for reply in self._client.wait(replies)]
        values = torch.cat([weight.new_empty(0), *parts]).view(len(rows), weight.shape[1]).to(device)
        if trains:
            values.requires_grad_().register_post_accumulate_grad_hook(lambda leaf: self._take_gradient(rows, leaf))
        return values

    def _take_gradient(self, rows: Tensor, leaf: Tensor) -> None:
        if leaf.grad is not None:
            self._gradients.append(_Gradient(rows, leaf.grad.detach(), _loss_scale.current(leaf.device)))
            leaf.grad = None
        self.backward_passes.note_gradient()

    def drop_gradients(self) -> None:
        self._gradients = []

    def push(self) -> None:
        """Ends a step. Every owner gets a push, even an empty one, because it counts them."""
        weight, size = self.shard.weight, self._link.size
        terms = [weight.new_empty(0, weight.shape[1], dtype=_wide(weight.dtype))]
        for _, values, scale in self._gradients:
            terms.append(values.to("cpu", terms[0].dtype) / (size * (1 if scale is None else scale.item())))
        rows, gradient = _coalesce([NOTHING, *(pending.rows for pending in self._gradients)], terms)
        # A rate of NaN tells the owners to skip the step, as the GradScaler has the optimizer do.
        is_scaled = any(pending.loss_scale is not None for pending in self._gradients)
        rate = math.nan if is_scaled and not gradient.isfinite().all() else self.lr
        self.drop_gradients()
        self.steps += 1
        self.dense_bytes += 2 * (size - 1) * self._count * weight.shape[1] * weight.itemsize // size
        for owner, part in enumerate(self._by_owner(rows)):
            self._client.push(owner, self.steps, rows[part] - self._regions[owner].start, gradient[part], rate)

    def settle(self) -> None:
        """Waits until this rank's shard has every rank's steps, up to this rank's own."""
        self._client.wait([self._client.pull(self._link.rank, self.steps)])

    def barrier(self) -> None:
        self._client.server.barrier()
