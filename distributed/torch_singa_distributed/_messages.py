"""Messages that a rank does not have to expect, over Gloo's send and receive.

A thread for each peer waits for a header, which gives the sizes of what follows. The backend is not the group's own,
because the only way to end such a wait is to close all of a backend's connections.
"""

import enum
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_singa_distributed._gloo import FOR_EVER, Backend, disconnect

NOTHING = torch.empty(0, dtype=torch.int64, device="cpu")
_TAG = 0


class Kind(enum.IntEnum):
    PUSH = enum.auto()  # an update, which completes the sender's step `clock`
    PULL = enum.auto()  # asks for rows, once every rank has completed step `clock`
    REPLY = enum.auto()  # the rows, and as `clock` the slowest rank's
    REFUSAL = enum.auto()  # in place of a reply: the rank in `rows` has left, at step `clock`
    LEAVE = enum.auto()  # the sender will not use the shard again


class Message(NamedTuple):
    kind: Kind
    key: int  # of the shard, or in a reply, of the request
    clock: int = 0
    rows: Tensor = NOTHING  # int64
    values: Tensor = NOTHING  # contiguous; they arrive as bytes
    request: int = 0
    rate: float = 0

    def values_as(self, dtype: torch.dtype) -> Tensor:
        return self.values.view(-1).view(dtype) if self.values.numel() else self.values.new_empty(0, dtype=dtype)


class Messenger:
    """Messages from one rank to another arrive in order. `fail` is called, from any thread, if a connection is lost."""

    def __init__(self, gloo: Backend, deliver: Callable[[int, Message], None], fail: Callable[[str], None]) -> None:
        self._gloo, self._deliver, self._fail = gloo, deliver, fail
        self._send_lock = threading.Lock()
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._do_chores, name="singa-send", daemon=True)]
        self._threads += [
            threading.Thread(target=self._listen, args=(peer,), name="singa-serve", daemon=True)
            for peer in range(gloo.size())
            if peer != gloo.rank()
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, peer: int, message: Message) -> int:
        """Returns the number of bytes without waiting, so the tensors must not change afterwards."""
        kind, key, clock, rows, values, request, rate = message
        fields = [kind, key, clock, len(rows), values.nbytes, request, rate]
        parts = [torch.tensor(fields, dtype=torch.float64, device="cpu"), rows, values]
        try:
            with self._send_lock:
                for part in parts:
                    if part.numel():
                        self.later(self._gloo.send([part], peer, _TAG).wait)
        except RuntimeError as error:
            self._fail(f"the connection to rank {peer} is lost ({error})")
        return sum(part.nbytes for part in parts)

    def later(self, chore: Callable[[], object]) -> None:
        """Runs it on another thread. This takes no lock, so a finalizer may call it."""
        self._chores.put(chore)

    def _do_chores(self) -> None:
        while (chore := self._chores.get()) is not None:
            try:
                chore()
            except RuntimeError as error:
                self._fail(f"a rank does not receive ({error})")
            del chore  # it holds the tensor that was sent

    def _receive(self, peer: int) -> Message:
        header = torch.empty(len(Message._fields), dtype=torch.float64, device="cpu")
        self._gloo.recv([header], peer, _TAG).wait(FOR_EVER)
        *counts, rate = header.tolist()
        kind, key, clock, row_count, value_bytes, request = map(int, counts)
        rows, values = NOTHING.new_empty(row_count), NOTHING.new_empty(value_bytes, dtype=torch.uint8)
        for work in [self._gloo.recv([part], peer, _TAG) for part in (rows, values) if part.numel()]:
            work.wait()
        return Message(Kind(kind), key, clock, rows, values, request, rate)

    def _listen(self, peer: int) -> None:
        try:
            while True:
                self._deliver(peer, self._receive(peer))
        except Exception as error:
            self._fail(f"the connection to rank {peer} is lost ({error})")

    def disconnect(self) -> None:
        disconnect(self._gloo)

    def close(self) -> None:
        """A thread that came back from Gloo while Python shuts down would abort the process."""
        self.disconnect()
        self._chores.put(None)
        for thread in self._threads:
            thread.join()
