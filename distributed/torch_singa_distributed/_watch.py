"""Makes a rank's death an error on every other rank, within moments.

Gloo tells only the ranks that were waiting on the dead one; the rest wait for those until the timeout.
So each rank listens to the one before it, on connections of their own. If these close with no goodbye,
it closes all its own connections, which fails its collectives and passes the news on round the ring.
"""

import contextlib
import logging
import multiprocessing.util
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_singa_distributed._gloo import FOR_EVER, Backend, disconnect
from torch_singa_distributed._link import LINKS

_GOODBYE_TIMEOUT = timedelta(seconds=2)


def start(world: dist.ProcessGroup, store: dist.Store, timeout: timedelta) -> None:
    rank, size = world.rank(), world.size()
    ring: Backend = dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
    goodbye = ring.recv([torch.zeros(1, device="cpu")], (rank - 1) % size, 0)
    leaving = threading.Event()

    def listen() -> None:
        try:
            goodbye.wait(FOR_EVER)
        except RuntimeError:
            if leaving.is_set():
                return
            logging.getLogger(__name__).error("A rank has died, so the collectives of rank %d now fail.", rank)
            disconnect(ring)
            for link in list(LINKS.values()):
                link.disconnect()
                if link.nccl:
                    link.nccl.abort()

    def leave() -> None:
        leaving.set()
        if not hasattr(sys, "last_value"):  # an uncaught exception is a death
            with contextlib.suppress(RuntimeError):
                ring.send([torch.zeros(1, device="cpu")], (rank + 1) % size, 0).wait(_GOODBYE_TIMEOUT)
        disconnect(ring)
        # A thread that came back from Gloo while Python shuts down would abort the process.
        if listener is not threading.current_thread():
            listener.join()

    listener = threading.Thread(target=listen, name="singa-watch", daemon=True)
    listener.start()
    # Unlike atexit, this also runs in a child of multiprocessing, and when the group is destroyed.
    multiprocessing.util.Finalize(world, leave, exitpriority=0)
