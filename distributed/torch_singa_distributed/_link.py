"""Runs the modes' exchanges beside the backward pass, on the group's own backends.

An exchange is a plain function that blocks on a `Channel`. Sums are taken in the order of the ranks,
so a result does not depend on how DDP has cut the gradients into buckets, which changes on resuming.

Gloo tells exchanges apart by their tags, so those run on threads. NCCL has no tags, and matches calls by their order.
Its exchanges therefore run on the thread that starts them, which only enqueues their work.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from torch_singa_distributed._gloo import Backend, disconnect
from torch_singa_distributed._mode import Mode

# While one exchange encodes and one decodes, a third keeps the network busy.
_THREADS = 3
# Each exchange has a tag of its own, from a range that users' messages are unlikely to be in.
_TAGS = range(2**30 + 2**29, 2**31 - 1)
_MOST_CACHED = 1 << 26  # bytes of scratch memory for each thread: enough for DDP's usual buckets

_thread_scratch = threading.local()


def scratch(size: int, device: torch.device) -> Tensor:
    """Bytes that are valid until this thread's next call. New pages would cost more than encoding into them does."""
    if device.type != "cpu" or size > _MOST_CACHED:
        return torch.empty(size, dtype=torch.uint8, device=device)
    if not hasattr(_thread_scratch, "memory") or len(_thread_scratch.memory) < size:
        _thread_scratch.memory = torch.empty(size, dtype=torch.uint8, device=device)
    return _thread_scratch.memory[:size]


def _travels_over_nccl(tensor: Tensor) -> bool:
    return tensor.is_cuda


def cut(region: slice, count: int) -> list[slice]:
    """Into parts whose lengths differ by one at most."""
    edges = [region.start + (region.stop - region.start) * edge // count for edge in range(count + 1)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


class Channel:
    """One exchange's view of the other ranks. Lists have a tensor for each rank."""

    def __init__(self, link: "Link", tag: int, count_sent: Callable[[int], None]) -> None:
        self.rank, self.size = link.rank, link.size
        self._link, self._tag, self._count_sent = link, tag, count_sent
        self.has_sent = threading.Event()  # set once the first all-to-all is with Gloo, or the exchange has ended
        # In a different order on each rank, so that they do not all send to the same one first.
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Sends a tensor to each other rank, and receives one from each. This rank's own entries are left alone."""
        for _ in self.all_to_all_in_chunks([outgoing], [incoming]):
            pass

    def all_to_all_in_chunks(
        self, outgoing: Iterable[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]
    ) -> Iterator[int]:
        """Pipelined: one chunk travels while the next is made. Yields the index of each chunk when it has arrived.

        Sending begins when the result is first read. The `outgoing` of a later call may read it, to chain two stages.
        """
        if _travels_over_nccl(incoming[0][0]):
            return self._over_nccl(outgoing, incoming)
        # All receives come first: Gloo sends nothing until it has heard of one.
        receives = [
            [self._receive(chunk[peer], peer) for peer in self._peers if chunk[peer].numel()] for chunk in incoming
        ]
        return self._over_gloo(outgoing, receives)

    def _send(self, tensor: Tensor, peer: int) -> dist.Work:
        return self._link.gloo_for(self.rank, peer).send([tensor], peer, self._tag)

    def _receive(self, tensor: Tensor, peer: int) -> dist.Work:
        return self._link.gloo_for(peer, self.rank).recv([tensor], peer, self._tag)

    def _over_nccl(self, outgoing: Iterable[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]) -> Iterator[int]:
        for chunk, (sent, received) in enumerate(zip(map(list, outgoing), map(list, incoming), strict=True)):
            self._count_sent(sum(sent[peer].nbytes for peer in self._peers))
            sent[self.rank] = received[self.rank] = sent[0].new_empty(0)
            self._link.nccl.alltoall(received, sent).wait()
            yield chunk

    def _over_gloo(self, outgoing: Iterable[Sequence[Tensor]], receives: list[list[dist.Work]]) -> Iterator[int]:
        sends = []
        for parts in outgoing:
            self._count_sent(sum(parts[peer].nbytes for peer in self._peers))
            sends += [self._send(parts[peer], peer) for peer in self._peers if parts[peer].numel()]
        self.has_sent.set()
        for chunk, works in enumerate(receives):
            for work in works:
                work.wait()
            yield chunk
        for work in sends:
            work.wait()

    def all_gather(self, mine: Tensor, lengths: Sequence[int] | None = None) -> list[Tensor]:
        """Every rank's tensor. `lengths` are their first sizes, if these differ."""
        gathered = [
            mine if rank == self.rank else mine.new_empty(length, *mine.shape[1:])
            for rank, length in enumerate(lengths or [len(mine)] * self.size)
        ]
        self.all_to_all([mine] * self.size, gathered)
        return gathered

    def all_reduce(self, flat: Tensor) -> Tensor:
        """Replaces a vector with its sum over the ranks, taken in float32 or wider. Each rank sums a share."""
        if self.size == 2:  # the same bytes and the same bits, in one trip
            return flat.add_(self.all_gather(flat)[1 - self.rank])
        shares = flat.tensor_split(self.size)
        mine = shares[self.rank]
        terms = [mine if rank == self.rank else torch.empty_like(mine) for rank in range(self.size)]
        self.all_to_all(shares, terms)
        total = terms[0].to(torch.promote_types(flat.dtype, torch.float32))
        for term in terms[1:]:
            total += term
        mine.copy_(total)
        self.all_to_all([mine] * self.size, shares)
        return flat


Exchange = Callable[..., Tensor]  # takes a Channel and tensors


class Link:
    """What the DDP models on one group share."""

    def __init__(self, mode: Mode, gloo: Backend, nccl: Backend, store: dist.Store, timeout: timedelta) -> None:
        self.mode, self.gloo, self.nccl = mode, gloo, nccl
        self.store, self.timeout = store, timeout
        self.rank, self.size = gloo.rank(), gloo.size()
        # A second connection to each rank. On a single one, the news that a rank is ready to receive waits behind the
        # data that it sends, and the link stands idle between buckets.
        self._downward = gloo if mode.name == "fp32" else self.connect("downward")
        # Exchanges on singa start at a flush, which need not come at the same point on each rank. So they are
        # numbered apart from the others.
        self._direct_numbers = itertools.count(0, 2)
        self._recorded_numbers = itertools.count(1, 2)
        self._pool = ThreadPoolExecutor(_THREADS, "singa-exchange")
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def connect(self, name: str) -> Backend:
        """A Gloo backend with connections of its own. Every rank must call this."""
        return dist.ProcessGroupGloo(dist.PrefixStore(name, self.store), self.rank, self.size, timeout=self.timeout)

    def gloo_for(self, sender: int, receiver: int) -> Backend:
        return self.gloo if sender < receiver else self._downward

    def start(
        self, exchange: Exchange, count_sent: Callable[[int], None], *tensors: Tensor, is_urgent: bool = False
    ) -> Future[Tensor]:
        """All ranks must start their exchanges in one order. On singa, the result must be the first tensor.

        The backward pass pauses until an urgent exchange has begun to send, so that they do not compete for a core.
        """

        def run(numbers: Iterator[int], *shown: Tensor) -> Future[Tensor]:
            # The tag is taken only now, so that an exchange which a failed flush leaves out takes none.
            channel = Channel(self, _TAGS[next(numbers) % len(_TAGS)], count_sent)
            if not _travels_over_nccl(shown[0]):
                return self._on_thread(exchange, channel, shown, is_urgent)
            with self._side_stream(shown):
                return completed(exchange(channel, *shown))

        if tensors[0].is_cuda or tensors[0].is_cpu:
            return run(self._direct_numbers, *tensors)
        start_recorded = functools.partial(run, self._recorded_numbers)
        torch.get_device_module(tensors[0].device)._exchange(list(tensors), start_recorded)
        return completed(tensors[0])

    def close(self) -> None:
        """Ends the exchanges that are under way, and then does to the others what this process's exit would."""
        self._pool.shutdown()
        self.disconnect()

    def disconnect(self) -> None:
        disconnect(self.gloo)
        disconnect(self._downward)

    def _on_thread(
        self, exchange: Exchange, channel: Channel, tensors: Sequence[Tensor], is_urgent: bool
    ) -> Future[Tensor]:
        begun: Future[None] = Future()
        has_sent = channel.has_sent
        # An exception in a callback fails its future in the way that DDP sees; `set_exception` does not.
        result = begun.then(lambda _: exchange(channel, *tensors))
        self._pool.submit(begun.set_result, None).add_done_callback(lambda _: has_sent.set())
        if is_urgent:
            has_sent.wait()
        return result

    def _side_stream(self, tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
        device = tensors[0].device
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        stream = self._streams[device]
        stream.wait_stream(torch.cuda.current_stream(device))
        for tensor in tensors:
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                part.record_stream(stream)
        return torch.cuda.stream(stream)


def completed(tensor: Tensor) -> Future[Tensor]:
    future: Future[Tensor] = Future(devices=[tensor.device] if tensor.is_cuda else None)
    future.set_result(tensor)
    return future


LINKS: weakref.WeakKeyDictionary[dist.ProcessGroup, Link] = weakref.WeakKeyDictionary()
