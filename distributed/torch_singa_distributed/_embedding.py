"""`ShardedEmbedding` and `ShardedEmbeddingBag`: the modules around a sharded table."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from torch_singa_distributed._link import LINKS
from torch_singa_distributed._server import rows_of
from torch_singa_distributed._steps import TABLES
from torch_singa_distributed._table import Table, TableShard

_OPTIMIZERS = ("sgd", "adagrad")
_BAG_MODES = ("sum", "mean", "max")
_SEEDED_ELEMENTS = 1 << 18  # about this many initial values come from one seed


def _random_rows(region: slice, width: int, dtype: torch.dtype) -> Tensor:
    """Standard normal rows, which depend on torch's seed and not on the number of ranks."""
    seed, run = int(torch.randint(2**31, (), device="cpu")), max(1, _SEEDED_ELEMENTS // width)
    rows = torch.empty(region.stop - region.start, width, dtype=dtype, device="cpu")
    for first in range(region.start - region.start % run, region.stop, run):
        drawn = rows.new_empty(run, width).normal_(generator=torch.Generator().manual_seed(seed + first // run))
        begin, end = max(first, region.start), min(first + run, region.stop)
        rows[begin - region.start : end - region.start] = drawn[begin - first : end - first]
    return rows


class ShardedModule(nn.Module):
    """The table is neither a parameter nor a buffer, so DDP and the script's optimizer leave it alone."""

    def __init__(
        self,
        sizes: tuple[int, int],
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        given: Tensor | None,
        dtype: torch.dtype | None,
        optimizer: str,
        lr: float,
        process_group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__()
        name, group = type(self).__name__, process_group or dist.group.WORLD
        count, width = self.num_embeddings, self.embedding_dim = sizes
        dtype = given.dtype if given is not None else dtype or torch.get_default_dtype()
        self.optimizer = str(optimizer).strip().lower()
        if group is None or group not in LINKS:
            raise ValueError(f"{name} needs a singa process group. Call init_process_group('singa') first.")
        if self.optimizer not in _OPTIMIZERS:
            raise ValueError(f"{name}: optimizer is {optimizer!r}, and must be 'sgd' or 'adagrad'.")
        if count < 1 or width < 1 or not dtype.is_floating_point:
            raise ValueError(f"{name} needs positive sizes and a floating dtype, and got {list(sizes)} and {dtype}.")
        if padding_idx is not None and not -count <= padding_idx < count:
            raise ValueError(f"{name}: padding_idx is {padding_idx}, and there are {count} rows.")
        if given is not None and given.shape != sizes:
            raise ValueError(f"{name}: _weight has sizes {list(given.shape)}, and must have {list(sizes)}.")
        self.padding_idx = None if padding_idx is None else padding_idx % count
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self._trains = True

        link = LINKS[group]
        self._mesh = DeviceMesh.from_group(group, "cpu")
        self._own = own = rows_of(link.rank, link.size, count)
        if given is not None:
            weight = given.detach()[own].to("cpu", copy=True, memory_format=torch.contiguous_format)
        else:
            weight = _random_rows(own, width, dtype)
            if self.padding_idx is not None and own.start <= self.padding_idx < own.stop:
                weight[self.padding_idx - own.start] = 0
        shard = TableShard(weight, self.optimizer == "adagrad", max_norm, norm_type)
        description = f"a table of sizes {list(sizes)}, {dtype} and {self.optimizer}"
        self._table = Table(link, shard, count, self._checked_rate(lr), description)
        TABLES[self] = self._table

    def _checked_rate(self, lr: float) -> float:
        if not 0 <= lr < math.inf:
            raise ValueError(f"{type(self).__name__}: lr is {lr!r}, and must be a number that is not negative.")
        return float(lr)

    @property
    def lr(self) -> float:
        """The learning rate. A schedule may set it before any backward pass, to the same value on each rank."""
        return self._table.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._table.lr = self._checked_rate(lr)

    @property
    def weight(self) -> DTensor:
        """The table, as a DTensor on the CPU that shares this rank's rows."""
        self._table.settle()
        return self._distributed(self._table.shard.weight)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """Each rank passes the whole table, which may be memory-mapped, and copies its own rows."""
        if embeddings.dim() != 2:
            raise ValueError(f"{cls.__name__}: embeddings has {embeddings.dim()} dimensions, and must have 2.")
        make: Callable[..., Self] = cls
        return make(*embeddings.shape, _weight=embeddings, **options).requires_grad_(not freeze)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._trains = requires_grad
        return self

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, optimizer={self.optimizer!r}, lr={self.lr}"

    @torch.compiler.disable
    def _fetch(self, indices: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """A small table of the distinct rows, on the indices' device, with the indices and the padding row in it."""
        name = type(self).__name__
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name}: the indices are {indices.dtype}, and must be torch.int64 or torch.int32.")
        rows, places = indices.cpu().long().unique(return_inverse=True)
        for row in (int(rows[0]), int(rows[-1])) if len(rows) else ():
            if not 0 <= row < self.num_embeddings:
                raise IndexError(f"{name}: the index {row} is out of range for {self.num_embeddings} rows.")
        padding = [] if self.padding_idx is None else (rows == self.padding_idx).nonzero().tolist()
        values = self._table.fetch(rows, indices.device, self._trains and torch.is_grad_enabled())
        return values, places.to(indices.device, indices.dtype), padding[0][0] if padding else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The rows stay in host memory on any device, but follow a change of dtype."""
        shard = self._table.shard
        dtype = fn(shard.weight.new_empty(0)).dtype
        if dtype != shard.weight.dtype:
            self._change_shards(lambda: shard.convert(dtype))
        return self

    def _change_shards(self, change: Callable[[], None]) -> None:
        """Every rank must call this. No push or lookup crosses the change."""
        self._table.settle()
        self._table.barrier()
        try:
            change()
        finally:
            self._table.barrier()

    def _distributed(self, rows: Tensor) -> DTensor:
        sizes = torch.Size([self.num_embeddings, self.embedding_dim])
        return DTensor.from_local(rows, self._mesh, [Shard(0)], shape=sizes, stride=(self.embedding_dim, 1))

    def _own_tensors(self) -> dict[str, Tensor]:
        shard = self._table.shard
        return {"weight": shard.weight} | ({} if shard.square_sums is None else {"square_sums": shard.square_sums})

    @property
    def square_sums(self) -> DTensor | None:
        """Adagrad's state, in the same form as `weight`."""
        self._table.settle()
        sums = self._table.shard.square_sums
        return None if sums is None else self._distributed(sums)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """`torch.distributed.checkpoint` asks each module for its own, to learn which keys need DDP's prefix."""
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        for name, rows in () if recurse else self._own_tensors().items():
            yield f"{prefix}.{name}" if prefix else name, self._distributed(rows)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._table.settle()
        for name, rows in self._own_tensors().items():
            destination[prefix + name] = self._distributed(rows)

    def _own_rows(self, saved: object) -> Tensor:
        sizes = (self.num_embeddings, self.embedding_dim)
        if not isinstance(saved, Tensor) or saved.shape != sizes:
            raise ValueError(f"it is not a tensor of sizes {list(sizes)}")
        if not isinstance(saved, DTensor):
            return saved[self._own]
        mesh = saved.device_mesh
        place = (mesh.shape, mesh.get_coordinate(), saved.placements)
        if place != (self._mesh.shape, self._mesh.get_coordinate(), (Shard(0),)):
            raise ValueError("it has another rank's rows; save and load it with torch.distributed.checkpoint")
        return saved.to_local()

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        own = {prefix + name: rows for name, rows in self._own_tensors().items()}
        missing += [key for key in own if key not in state]
        unexpected += [key for key in state if key.startswith(prefix) and key not in own]

        def load() -> None:
            for key in filter(state.__contains__, own):
                try:
                    own[key].copy_(self._own_rows(state[key]).detach())
                except ValueError as error:
                    errors.append(f"Cannot load {key}: {error}.")

        if not own.keys().isdisjoint(state):
            self._change_shards(load)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} cannot be copied or pickled. Save its state_dict() instead.")


class ShardedEmbedding(ShardedModule):
    """`nn.Embedding`, with its rows spread over the host memory of the ranks. Every rank must construct it.

    The owner of a row applies `optimizer`, "sgd" or "adagrad", with the rate `lr` as each backward pass ends. The
    result is on the indices' device, so `device` has no effect. Nor has `sparse`: only distinct rows ever travel.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        optimizer: str = "sgd",
        lr: float = 0.01,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        shared = (padding_idx, max_norm, norm_type, scale_grad_by_freq, _weight, dtype, optimizer, lr, process_group)
        super().__init__((num_embeddings, embedding_dim), *shared)
        self.requires_grad_(not _freeze)

    def forward(self, input: Tensor) -> Tensor:
        values, places, padding = self._fetch(input)
        return F.embedding(places, values, padding, scale_grad_by_freq=self.scale_grad_by_freq)


class ShardedEmbeddingBag(ShardedModule):
    """`nn.EmbeddingBag`, sharded and trained as `ShardedEmbedding` is."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        optimizer: str = "sgd",
        lr: float = 0.01,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if mode not in _BAG_MODES:
            raise ValueError(f"ShardedEmbeddingBag: mode is {mode!r}, and must be 'sum', 'mean' or 'max'.")
        shared = (padding_idx, max_norm, norm_type, scale_grad_by_freq, _weight, dtype, optimizer, lr, process_group)
        super().__init__((num_embeddings, embedding_dim), *shared)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        values, places, padding = self._fetch(input)
        return F.embedding_bag(
            places,
            values,
            offsets,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
