"""Makes the process group: a plain one, which holds a Gloo backend and, where there is a GPU, NCCL."""

import os
from typing import Any

import torch
import torch.distributed as dist

from torch_singa_distributed import _ddp, _restart, _watch
from torch_singa_distributed._gloo import Backend
from torch_singa_distributed._link import LINKS, Link
from torch_singa_distributed._mode import ALLOWED, Mode, parse

_LONGEST_TEXT = 256
_Kind = dist.ProcessGroup.BackendType


def create(options: Any, pg_options: object) -> dist.ProcessGroup:
    """`options` are c10d's for an outside backend. `pg_options` is the caller's: a mode, or NCCL's options."""
    rank, size = options.group_rank, options.group_size
    has_gpu = dist.is_nccl_available() and torch.cuda.is_available()
    for_nccl = dist.is_nccl_available() and isinstance(pg_options, dist.ProcessGroupNCCL.Options)
    if not (pg_options is None or isinstance(pg_options, str) or for_nccl):
        raise TypeError(f"pg_options is {pg_options!r}; a singa group takes a mode, as a string, or NCCL's options")

    store = _restart.fresh_store(options.store, rank, size, options.timeout)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout=options.timeout)
    mode = _agree(gloo, pg_options if isinstance(pg_options, str) else _default_text())

    group = dist.ProcessGroup(store, rank, size)
    # The last is singa's, whether or not it has been imported yet.
    for device in ("cpu", *(() if has_gpu else ("cuda",)), torch._C._get_privateuse1_backend_name()):
        group._register_backend(torch.device(device), _Kind.GLOO, gloo)
    nccl = _nccl(options, store, pg_options if for_nccl else None) if has_gpu else None
    if nccl:
        group._register_backend(torch.device("cuda"), _Kind.NCCL, nccl)
    group._set_default_backend(_Kind.NCCL if nccl else _Kind.GLOO)

    LINKS[group] = Link(mode, gloo, nccl, store, options.timeout)
    _ddp.install(mode)
    # Two ranks on Gloo always wait on each other, and so see a death by themselves.
    if not options.global_ranks_in_group and (size > 2 or (nccl and size > 1)):
        _watch.start(group, dist.PrefixStore("watch", store), options.timeout)
    return group


def _nccl(options: Any, store: dist.Store, given: Any) -> Backend:
    chosen = given or dist.ProcessGroupNCCL.Options()
    chosen._timeout = options.timeout
    chosen.global_ranks_in_group = options.global_ranks_in_group
    chosen.group_name = options.group_id
    return dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), options.group_rank, options.group_size, chosen)


def _default_text() -> str:
    world = LINKS.get(dist.group.WORLD) if dist.group.WORLD is not None else None
    return str(world.mode) if world else os.environ.get("SINGA_COMM", "")


def _agree(gloo: Backend, text: str) -> Mode:
    """Every rank judges every rank's text, so that all of them raise, and none is left waiting."""
    padded = " ".join(text.split()).encode(errors="replace")[:_LONGEST_TEXT].ljust(_LONGEST_TEXT)
    mine = torch.tensor(list(padded), dtype=torch.uint8, device="cpu")
    gathered = [torch.empty_like(mine) for _ in range(gloo.size())]
    gloo.allgather([gathered], [mine]).wait()

    ranks: dict[Mode, list[int]] = {}
    for rank, row in enumerate(gathered):
        text = bytes(row.tolist()).decode(errors="replace").strip()
        try:
            ranks.setdefault(parse(text), []).append(rank)
        except ValueError as error:
            raise ValueError(
                f"The mode (SINGA_COMM or pg_options) is {text!r} on rank {rank}: {error}. It must be {ALLOWED}."
            ) from None
    if len(ranks) > 1:
        found = "; ".join(f"{mode} on ranks {numbers}" for mode, numbers in ranks.items())
        raise ValueError(f"The ranks disagree on the mode (SINGA_COMM or pg_options): {found}. All need the same one.")
    return next(iter(ranks))
