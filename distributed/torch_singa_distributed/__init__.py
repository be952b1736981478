"""The `singa` process group. Installing the package registers its name, and not the device.

The functions take a `DistributedDataParallel` model on such a group.
"""

# `import torch` imports this package, so torch and the rest of it load only when a function is called.
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch_singa_distributed import _registration

if TYPE_CHECKING:
    from torch import nn

    from torch_singa_distributed._embedding import ShardedEmbedding, ShardedEmbeddingBag
    from torch_singa_distributed._method import Method

__all__ = ["ShardedEmbedding", "ShardedEmbeddingBag", "average_parameters", "load_state_dict", "state_dict", "traffic"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch_singa_distributed import _embedding

    return getattr(_embedding, name)


def _method_of(model: nn.Module) -> Method:
    from torch_singa_distributed._ddp import method_of

    return method_of(model)


def traffic(model: nn.Module) -> dict[str, int]:
    """This rank's `steps`, its `sent_bytes`, and the `dense_bytes` that an exact all-reduce would have sent.

    A sharded table has counts of its own, which this gives if it is passed in place of the model.
    """
    from torch_singa_distributed._steps import TABLES

    return (TABLES[model] if model in TABLES else _method_of(model)).traffic()


def average_parameters(model: nn.Module) -> None:
    """Makes the replicas equal. Every rank must call it. They differ only in `partial`, `diloco` and `async`."""
    _method_of(model).average_parameters()


def state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of this rank's counters and of what its mode keeps, such as residuals. Asking sends nothing."""
    return _method_of(model).state_dict()


def load_state_dict(model: nn.Module, state: dict[str, Any] | list[dict[str, Any]]) -> None:
    """Restores what `state_dict` gave on this rank. If it does not fit, this raises and changes nothing.

    To resume at any number of ranks, give every rank the same list of states, from some or all of the earlier ranks.
    """
    _method_of(model).load_state_dict(state)


_registration.register()
