"""Keeps the keys of one of torchrun's attempts apart from those of the attempts before it.

torchrun's store outlives the ranks that it restarts, so a new rank could read a dead one's address, and fail to
connect. `TORCHELASTIC_RESTART_COUNT` cannot serve as a prefix, because each host has its own count.
"""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

_POLL_SECONDS = 0.01


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A part of the store that no earlier attempt has used. Every rank of the group must call this."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return store
    return dist.PrefixStore(_offer_prefix(store, size, timeout) if rank == 0 else _ask_for_prefix(store), store)


def _ask_for_prefix(store: dist.Store) -> str:
    """The ticket's number is new, so no dead rank can have answered it."""
    prefix = store.get(f"answer/{store.add('tickets', 1)}").decode()
    store.add(f"{prefix}/ranks", 1)
    return prefix


def _offer_prefix(store: dist.Store, size: int, timeout: timedelta) -> str:
    """Answers tickets until all ranks have the prefix. Some of the tickets may be those of dead ranks."""
    prefix, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    answered = max(store.add("tickets", 0) - size, 0)
    while (joined := 1 + store.add(f"{prefix}/ranks", 0)) < size:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Only {joined} of {size} ranks joined the singa group within {timeout}.")
        tickets = store.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"answer/{ticket}", prefix)
        answered = tickets
        time.sleep(_POLL_SECONDS)
    return prefix
