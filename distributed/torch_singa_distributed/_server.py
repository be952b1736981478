"""The parameter server. Each rank's process holds a shard of each served tensor, and answers for it from threads.

Consistency is *stale synchronous parallel* (Ho et al., 2013): a rank's *clock* is the number of steps that it has
pushed, and a pull is answered once the slowest clock has reached the one that it asks for.
"""

import collections
import functools
import itertools
import multiprocessing.util
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch
from torch import Tensor

from torch_singa_distributed._link import LINKS, Link
from torch_singa_distributed._messages import NOTHING, Kind, Message, Messenger

Reply = Future[Message]


def rows_of(rank: int, size: int, count: int) -> slice:
    """The rows that a rank owns, which are those that `torch.chunk` and DTensor give it."""
    most = -(-count // size)
    return slice(min(rank * most, count), min((rank + 1) * most, count))


def _weakly(count_sent: Callable[[int], None]) -> Callable[[int], None]:
    """A shard outlives this rank's model or table while other ranks use it, and must not keep that alive."""
    reference = weakref.WeakMethod(count_sent)
    return lambda size: method(size) if (method := reference()) else None


class Shard:
    """One rank's part of a served tensor. The server calls one method at a time."""

    def apply(self, updates: list[Message]) -> None:
        """Takes one rank's push, or if no staleness is allowed, one step's push from each rank, in their order."""
        raise NotImplementedError

    def read(self, reader: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The `rows` and the `values` of a reply, as copies."""
        raise NotImplementedError


class _Served:
    def __init__(self, shard: Shard, size: int, is_synchronous: bool, count_sent: Callable[[int], None]) -> None:
        self.shard, self.count_sent = shard, count_sent
        self.clocks = [0] * size
        self.pulls: list[tuple[int, Message]] = []
        self.left: set[int] = set()
        self._held = [collections.deque[Message]() for _ in range(size)] if is_synchronous else None

    def push(self, sender: int, update: Message) -> None:
        self.clocks[sender] = update.clock
        if self._held is None:
            return self.shard.apply([update])
        self._held[sender].append(update)
        if all(self._held):
            self.shard.apply([updates.popleft() for updates in self._held])

    def take_replies(self) -> list[tuple[int, Message]]:
        """All that can be answered now, so that a fast rank's next push cannot get into a slow one's reply."""
        replies, pulls, self.pulls, slowest = [], self.pulls, [], min(self.clocks)
        for reader, pull in pulls:
            if pull.clock <= slowest:
                replies.append(
                    (reader, Message(Kind.REPLY, pull.request, slowest, *self.shard.read(reader, pull.rows)))
                )
            elif gone := [rank for rank in self.left if self.clocks[rank] < pull.clock]:
                replies.append((reader, Message(Kind.REFUSAL, pull.request, self.clocks[gone[0]], NOTHING.new(gone))))
            else:
                self.pulls.append((reader, pull))
        return replies


class Server:
    def __init__(self, link: Link) -> None:
        self.rank, self.size, self.timeout = link.rank, link.size, link.timeout.total_seconds()
        self._gloo = link.connect("server")
        self._changed = threading.Condition()  # its lock is reentrant, and guards the rest
        self._served: dict[int, _Served] = {}
        self._requests: dict[int, Reply] = {}
        self._keys, self._request_numbers = itertools.count(), itertools.count()
        self._failure: str | None = None
        self._last_heard = time.monotonic()
        self._messenger = Messenger(self._gloo, self._deliver, self.fail)
        self._messenger.start()

    def serve(self, shard: Shard, description: str, staleness: int, count_sent: Callable[[int], None]) -> "Client":
        """Every rank must call this, with its own shard of the same tensor, and in one order."""
        key, count_sent = next(self._keys), _weakly(count_sent)
        with self._changed:
            self._served[key] = _Served(shard, self.size, staleness == 0, count_sent)
        client = Client(self, key, count_sent)
        weakref.finalize(client, self._messenger.later, functools.partial(self._leave, key)).atexit = False
        mine = NOTHING.new([zlib.crc32(description.encode())])
        everyones = [torch.empty_like(mine) for _ in range(self.size)]
        self._gloo.allgather([everyones], [mine]).wait()  # after it, no message can come before its shard
        if others := [rank for rank, theirs in enumerate(everyones) if theirs != mine]:
            raise ValueError(
                f"Rank {self.rank} has {description}, and ranks {others} have something else in its place."
            )
        return client

    def barrier(self) -> None:
        self._gloo.barrier().wait()

    def send(self, peer: int, message: Message) -> int:
        """Returns the bytes that travel."""
        if peer != self.rank:
            return self._messenger.send(peer, message)
        self._deliver(peer, message)
        return 0

    def expect_reply(self) -> tuple[int, Reply]:
        with self._changed:
            self.check()
            number = next(self._request_numbers)
            self._requests[number] = reply = Reply()
        return number, reply

    def _deliver(self, sender: int, message: Message) -> None:
        with self._changed:
            self._last_heard = time.monotonic()
            if message.kind in (Kind.REPLY, Kind.REFUSAL):
                if (reply := self._requests.pop(message.key, None)) is not None:
                    reply.set_result(message)
                return
            if (served := self._served.get(message.key)) is None:
                return  # a rank may say twice that it leaves
            if message.kind == Kind.PUSH:
                served.push(sender, message)
            elif message.kind == Kind.PULL:
                served.pulls.append((sender, message))
            else:
                served.left.add(sender)
            for reader, answer in served.take_replies():
                served.count_sent(self.send(reader, answer))
            if len(served.left) == self.size:
                del self._served[message.key]
                self._changed.notify_all()

    def fail(self, reason: str) -> None:
        """Fails every request, and by closing the connections, those of the other ranks too."""
        with self._changed:
            if self._failure is not None:
                return
            self._failure = f"The parameter server of rank {self.rank} has stopped: {reason}."
            while self._requests:
                self._requests.popitem()[1].set_exception(RuntimeError(self._failure))
            self._changed.notify_all()
        self._messenger.disconnect()

    def check(self) -> None:
        if self._failure is not None:
            raise RuntimeError(self._failure)

    def _leave(self, key: int) -> None:
        for peer in range(self.size):
            self.send(peer, Message(Kind.LEAVE, key))

    def leave_all(self) -> None:
        with self._changed:
            for key in list(self._served):
                self._leave(key)

    def serve_until_unused(self) -> None:
        with self._changed:
            while self._served and self._failure is None:
                if (patience := self._last_heard + self.timeout - time.monotonic()) <= 0:
                    return
                self._changed.wait(patience)

    def close(self) -> None:
        self.fail("its process is exiting")
        self._messenger.close()


class Client:
    """This rank's use of one served tensor. The shards are kept until no rank has a client for them."""

    def __init__(self, server: Server, key: int, count_sent: Callable[[int], None]) -> None:
        self.server, self._key, self._count_sent = server, key, count_sent

    def push(self, owner: int, clock: int, rows: Tensor, values: Tensor, rate: float = 0) -> None:
        self.server.check()
        self._count_sent(self.server.send(owner, Message(Kind.PUSH, self._key, clock, rows, values, rate=rate)))

    def pull(self, owner: int, clock: int, rows: Tensor = NOTHING) -> Reply:
        number, reply = self.server.expect_reply()
        self._count_sent(self.server.send(owner, Message(Kind.PULL, self._key, clock, rows, request=number)))
        return reply

    def wait(self, replies: list[Reply]) -> list[Message]:
        if wait(replies, self.server.timeout).not_done:
            self.server.fail(
                f"it timed out after {self.server.timeout:g} s, waiting for a rank that is frozen or behind"
            )
        messages = [reply.result() for reply in replies]
        for message in messages:
            if message.kind == Kind.REFUSAL:
                raise RuntimeError(
                    f"Rank {int(message.rows[0])} has left after pushing {message.clock} steps, and this rank needs"
                    " more of them. Every rank must take the same number of steps."
                )
        return messages


_SERVERS: dict[Link, Server] = {}


def server_of(link: Link) -> Server:
    """The first call connects the ranks, so all must make it."""
    if not _SERVERS:
        # Unlike atexit, this also runs in a child of multiprocessing.
        multiprocessing.util.Finalize(None, _shut_down, exitpriority=1)
    if link not in _SERVERS:
        _SERVERS[link] = Server(link)
    return _SERVERS[link]


def _shut_down() -> None:
    """A rank that has finished goes on serving those that have not."""
    if not hasattr(sys, "last_value"):  # an uncaught exception is a death
        for server in _SERVERS.values():
            server.leave_all()
        # A rank that waits for this one in a collective would otherwise be waited for in turn.
        for link in {*_SERVERS, *LINKS.values()}:
            link.close()
        for server in _SERVERS.values():
            server.serve_until_unused()
    for server in _SERVERS.values():
        server.close()
