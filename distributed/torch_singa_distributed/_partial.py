"""`partial`: each rank steps on its own gradient, and one chunk of the parameters is averaged in each step.

Parameters do not change during a backward pass, so the chunk travels then, and is written as the pass ends.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from torch_singa_distributed import _loss_scale
from torch_singa_distributed._half import largest
from torch_singa_distributed._link import Channel, Link, completed
from torch_singa_distributed._local import LocalSteps


def _share_overflow(lengths: list[int], channel: Channel, flat: Tensor) -> Tensor:
    """Makes every rank's scaler skip the step if one does, so that their scales and schedules stay the same.

    It goes parameter by parameter, because a scaler sees only the gradients of the optimizer that it steps.
    """
    parts = flat.split(lengths)
    bounds = torch.stack([largest(part) for part in parts])
    overflows = ~torch.stack(channel.all_gather(bounds)).amax(0).isfinite()
    for part, overflow in zip(parts, overflows, strict=True):
        part[:1].masked_fill_(overflow, math.inf)
    return flat


class Partial(LocalSteps):
    def __init__(self, link: Link, model: DistributedDataParallel) -> None:
        super().__init__(link, model)
        if getattr(model, "skip_all_reduce_unused_params", False):
            raise RuntimeError(f"The mode {self.mode} cannot work with DDP's skip_all_reduce_unused_params.")
        self._finish: Callable[[], None] = lambda: None

    def add_unfrozen(self, parameters: dict[str, nn.Parameter]) -> None:
        # This mode needs no gradient from DDP to average them.
        self.parameters |= parameters

    def begin_step(self) -> None:
        # Sparse gradients are averaged exactly, which keeps their tables equal.
        names = [name for name in self.parameters if name not in self.with_sparse_gradients]
        chunks = int(self.mode.value)
        self._finish = self.start_average(names, self.steps % chunks, chunks)
        super().begin_step()

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        result = super().reduce(bucket)
        if bucket.is_last():
            _loss_scale.after_backward(self._finish)
            self._finish = lambda: None
        return result

    def reduce_dense(self, bucket: dist.GradBucket) -> Future[Tensor]:
        flat = bucket.buffer()
        if _loss_scale.current(flat.device) is None or flat.numel() == 0:
            return completed(flat)
        lengths = [length for length in self.lengths_in(bucket).values() if length]
        return self.start(functools.partial(_share_overflow, lengths), flat)

    def average_parameters(self) -> None:
        self.notice_unfrozen()
        self.average_exactly(int(self.mode.value))
