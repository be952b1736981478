"""The base of `async` and `diloco`, in which DDP's reducer stays idle, as it does under `no_sync`.

The reducer's own collectives (of buffers, of unused parameters and of the buckets' order) would make the ranks wait for
each other in every step. These modes exchange host copies over Gloo, even of `cuda` tensors, because their exchanges
span steps and run on threads, and NCCL needs all ranks to issue their collectives in one order.
"""

import weakref

from torch.nn.parallel import DistributedDataParallel

from torch_singa_distributed._link import Link
from torch_singa_distributed._local import LocalSteps


class WithoutReducer(LocalSteps):
    def __init__(self, link: Link, model: DistributedDataParallel) -> None:
        super().__init__(link, model)
        self.model = weakref.ref(model)

    def before_forward(self) -> None:
        """Called before a forward pass that records gradients."""

    def after_backward(self) -> None:
        """Called when a backward pass has ended in which DDP would have averaged the gradients."""
        self.begin_step()

    def broadcast_buffers(self) -> None:
        """Gives all ranks the buffers of rank 0, if DDP would do so in a forward pass."""
        if (model := self.model()) is not None:
            model.require_forward_param_sync = True
            if model.will_sync_module_buffers():
                model._sync_buffers()
            model.require_forward_param_sync = False
