"""Tells torch.distributed about the name `singa`. This runs inside `import torch`, so it is quick and never raises."""

import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

_DEFAULT_PORT = "29500"  # torchrun's


def register() -> None:
    try:
        import torch.distributed as dist

        if not dist.is_available():
            return
        if "singa" not in dist.Backend.backend_list:
            dist.Backend.register_backend("singa", _create, extended_api=True, devices=["cpu", "cuda"])
            if "OMPI_COMM_WORLD_RANK" in os.environ:
                handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
                handlers["env"] = functools.partial(_rendezvous, handlers["env"])
    except Exception as error:
        warnings.warn(f"The singa process group is not available: {error!r}", stacklevel=1)


def _create(options: Any, pg_options: object) -> Any:
    from torch_singa_distributed._group import create

    return create(options, pg_options)


def _is_for_singa() -> bool:
    """A rendezvous is not told the backend, so this looks at the call of `init_process_group`."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    return "torch_singa" in sys.modules or "singa" in str(frame.f_locals.get("backend")).lower()


def _rendezvous(handler: Callable[..., Any], url: str, **options: Any) -> Any:
    """Under Open MPI's `mpiexec`, first sets the variables that torchrun would have, where they are missing."""
    variables = os.environ
    if _is_for_singa():
        for ours, theirs in (("RANK", "RANK"), ("WORLD_SIZE", "SIZE"), ("LOCAL_RANK", "LOCAL_RANK")):
            variables.setdefault(ours, variables[f"OMPI_COMM_WORLD_{theirs}"])
        if variables["OMPI_COMM_WORLD_LOCAL_SIZE"] == variables["OMPI_COMM_WORLD_SIZE"]:
            variables.setdefault("MASTER_ADDR", "127.0.0.1")
        if "MASTER_ADDR" not in variables:
            raise ValueError("The ranks are on several hosts. Name the first one: mpiexec -x MASTER_ADDR=<host> ...")
        variables.setdefault("MASTER_PORT", _DEFAULT_PORT)
    return handler(url, **options)
