"""`async`: each rank steps with its own optimizer, pushes the change to the servers, and pulls their parameters.

The servers add `1 / world_size` of each change, so a step of all ranks moves the model as far as one of DDP's does.
A rank has one push and pull under way at a time. The steps that it takes meanwhile go into its next push, and stay on
top of the parameters that it pulls.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torch_singa_distributed import _state
from torch_singa_distributed._link import Channel, Link
from torch_singa_distributed._local import checksum, on_host
from torch_singa_distributed._messages import NOTHING, Message
from torch_singa_distributed._no_reducer import WithoutReducer
from torch_singa_distributed._server import Client, Reply, Shard, rows_of, server_of

_AVERAGE_CHUNKS = 8  # bounds the memory that an exact average takes


def _all_agree(channel: Channel, mine: Tensor) -> Tensor:
    return (torch.stack(channel.all_gather(mine)) == mine).all()


class _DenseShard(Shard):
    def __init__(self, initial: Tensor, size: int) -> None:
        self._dtype, self._size = initial.dtype, size
        self._values = initial.to(torch.promote_types(initial.dtype, torch.float32), copy=True)

    def apply(self, updates: list[Message]) -> None:
        # The sum comes first, so that a small change is not rounded away against the parameter.
        total = updates[0].values_as(self._dtype).to(self._values.dtype)
        for update in updates[1:]:
            total += update.values_as(self._dtype)
        self._values.add_(total, alpha=1 / self._size)

    def read(self, reader: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        return NOTHING, self._values.to(self._dtype, copy=True)


class _RowShard(_DenseShard):
    """Sends each reader the rows that have changed since its last pull."""

    def __init__(self, initial: Tensor, size: int) -> None:
        super().__init__(initial, size)
        self._version = 0
        self._changed_at = NOTHING.new_zeros(len(initial))
        self._read_at = [0] * size

    def apply(self, updates: list[Message]) -> None:
        self._version += 1
        for update in updates:
            changes = update.values_as(self._dtype).view(-1, self._values.shape[1]).to(self._values.dtype)
            self._values.index_add_(0, update.rows, changes, alpha=1 / self._size)
            self._changed_at[update.rows] = self._version

    def read(self, reader: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = (self._changed_at > self._read_at[reader]).nonzero()[:, 0]
        self._read_at[reader] = self._version
        return rows, self._values[rows].to(self._dtype)


class _Dense:
    """Parameters of one dtype, end to end. The replica differs from `_anchor` by the steps that are not yet pushed."""

    def __init__(self, vectors: Callable[[], list[Tensor]], link: Link) -> None:
        self._vectors, self._link = vectors, link
        self._anchor = self._read()
        self._regions = [rows_of(rank, link.size, len(self._anchor)) for rank in range(link.size)]

    def _read(self) -> Tensor:
        vectors = self._vectors()
        return on_host(vectors, vectors[0].dtype)

    def description(self) -> str:
        return f"parameters of sizes {list(self._anchor.shape)} and {self._anchor.dtype}"

    def checksum(self) -> int:
        return checksum(self._anchor.view(-1))

    def shard(self) -> Shard:
        return _DenseShard(self._anchor[self._regions[self._link.rank]], self._link.size)

    def take_changes(self) -> list[tuple[Tensor, Tensor]]:
        """The rows and the values to push to each owner."""
        before, self._anchor = self._anchor, self._read()
        changes = torch.sub(self._anchor, before, out=before)
        return [(NOTHING, changes[region]) for region in self._regions]

    def merge(self, replies: list[Message]) -> None:
        fresh = torch.cat([reply.values_as(self._anchor.dtype) for reply in replies])
        vectors = self._vectors()
        lengths = list(map(len, vectors))
        for vector, old, new in zip(vectors, self._anchor.split(lengths), fresh.split(lengths), strict=True):
            # In this order, a replica with no steps to push gets the servers' bits.
            vector.sub_(old.to(vector.device)).add_(new.to(vector.device))
        self._anchor = fresh


class _Rows(_Dense):
    """A table with sparse gradients, of which only the rows that have changed travel."""

    def _read(self) -> Tensor:
        return self._vectors()[0].to("cpu", copy=True, memory_format=torch.contiguous_format)

    def shard(self) -> Shard:
        return _RowShard(self._anchor[self._regions[self._link.rank]], self._link.size)

    def take_changes(self) -> list[tuple[Tensor, Tensor]]:
        # Not the gradient's rows: an optimizer with momentum moves others too.
        table, changes = self._vectors()[0].cpu(), []
        for region in self._regions:
            now, before = table[region], self._anchor[region]
            rows = (now != before).any(1).nonzero()[:, 0]
            changes.append((rows, now[rows] - before[rows]))
            before[rows] = now[rows]
        return changes

    def merge(self, replies: list[Message]) -> None:
        (table,) = self._vectors()
        rows = torch.cat([reply.rows + region.start for reply, region in zip(replies, self._regions, strict=True)])
        fresh = torch.cat([reply.values_as(table.dtype) for reply in replies]).view(-1, table.shape[1])
        for values in (-self._anchor[rows], fresh):
            table.index_add_(0, rows.to(table.device), values.to(table.device))
        self._anchor[rows] = fresh


class Async(WithoutReducer):
    def __init__(self, link: Link, model: DistributedDataParallel) -> None:
        super().__init__(link, model)
        self._staleness = int(self.mode.value)
        self._optimized: set[int] = set()  # the ids of the parameters that an optimizer had in an earlier step
        self._stepped: set[int] = set()  # and in this one
        self._forget_servers()

    def _forget_servers(self) -> None:
        """They start from the replicas at the next forward pass, after any checkpoint has been loaded."""
        self._parts: list[tuple[_Dense, Client]] = []
        self._replies: list[list[Reply]] = []  # for each part, from each owner
        # Steps since then: this rank's, those that it has pushed, and the slowest rank's in the last pull.
        self._clock = self._pushed = self._slowest = 0
        self._awaits_optimizer = False
        self._is_between_steps = False

    def _vectors(self, names: list[str]) -> list[Tensor]:
        if names[0] in self.with_sparse_gradients:
            return [self.parameters[names[0]].detach()]
        return list(map(self.in_memory_order, names))

    def _make_parts(self) -> list[_Dense]:
        by_dtype: dict[torch.dtype, list[str]] = {}
        tables: list[_Dense] = []
        for name, parameter in self.parameters.items():
            if parameter.numel() and name in self.with_sparse_gradients:
                tables.append(_Rows(functools.partial(self._vectors, [name]), self.link))
            elif parameter.numel():
                by_dtype.setdefault(parameter.dtype, []).append(name)
        return [_Dense(functools.partial(self._vectors, names), self.link) for names in by_dtype.values()] + tables

    def _start_servers(self) -> None:
        parts = self._make_parts()
        mine = NOTHING.new([part.checksum() for part in parts])
        if not self.start(_all_agree, mine).wait():
            self.average_exactly(_AVERAGE_CHUNKS)  # each rank has loaded its own checkpoint
            parts = self._make_parts()
        server = server_of(self.link)
        self._parts = [
            (part, server.serve(part.shard(), part.description(), self._staleness, self.count_sent)) for part in parts
        ]

    def _push(self) -> None:
        for part, client in self._parts:
            for owner, (rows, values) in enumerate(part.take_changes()):
                client.push(owner, self._clock, rows, values)
        self._pushed = self._clock

    def _pull(self, clock: int) -> None:
        self._replies = [[client.pull(owner, clock) for owner in range(self.link.size)] for _, client in self._parts]

    def _merge(self) -> None:
        """Waits for the pull that is under way, if there is one."""
        if self._replies:
            answers = [client.wait(replies) for (_, client), replies in zip(self._parts, self._replies, strict=True)]
            self._replies = []
            self._slowest = min(message.clock for messages in answers for message in messages)
            for (part, _), messages in zip(self._parts, answers, strict=True):
                part.merge(messages)

    def _exchange(self, must_wait: bool) -> None:
        if must_wait or all(reply.done() for replies in self._replies for reply in replies):
            self._merge()
            if self._pushed < self._clock:
                self._push()
                self._pull(self._clock - self._staleness)

    def before_forward(self) -> None:
        if not self._parts:
            self._start_servers()
        if not self._is_between_steps:  # an earlier forward pass has saved the parameters for its backward pass
            return
        self.after_optimizer(None)  # the script may have skipped the step, or taken it with no optimizer
        self._exchange(must_wait=False)
        while self._slowest < self._clock - self._staleness:
            self._exchange(must_wait=True)
        self._is_between_steps = False

    def after_backward(self) -> None:
        super().after_backward()
        self._clock += 1
        self._awaits_optimizer = self._is_between_steps = True
        if self._staleness == 0 and (model := self.model()) is not None:
            model.require_forward_param_sync = True  # the ranks wait for each other anyway, so buffers are as in DDP

    def after_optimizer(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Pushes once all the model's optimizers have stepped. None means that no more of them will."""
        if not self._awaits_optimizer:
            return
        if optimizer is not None:
            self._stepped.update(id(parameter) for group in optimizer.param_groups for parameter in group["params"])
            unstepped = {id(parameter) for parameter in self.parameters.values() if parameter.grad is not None}
            unstepped -= self._stepped
            if unstepped & (self._optimized or unstepped):  # another optimizer is still to come
                return
        self._optimized |= self._stepped
        self._awaits_optimizer, self._stepped = False, set()
        # The others may need this rank's older steps while it is busy elsewhere, as in a barrier.
        self._exchange(must_wait=self._pushed < self._clock - self._staleness)
        if self._staleness == 0:
            self._merge()

    def average_parameters(self) -> None:
        if self._parts:
            self.after_optimizer(None)
            self._merge()
            self._push()
            # A reply shows that this rank's push has arrived, and the barrier that all have. The second keeps later
            # steps out of the last pull.
            for _ in range(2):
                self._pull(0)
                self._merge()
                server_of(self.link).barrier()
        else:
            self.average_exactly(_AVERAGE_CHUNKS)
        self.broadcast_buffers()

    def load_tensors(self, states: list[_state.State]) -> None:
        self._forget_servers()
