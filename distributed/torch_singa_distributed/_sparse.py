"""`topk` and `threshold`: each rank sends the largest elements of its residual, and keeps the rest for later."""

import math

import torch
from torch import Tensor

from torch_singa_distributed._feedback import ErrorFeedback
from torch_singa_distributed._link import Channel
from torch_singa_distributed._method import Groups
from torch_singa_distributed._select import select

# A position travels as its 16-bit offset in a block of this many elements, after a count for each block.
_BLOCK = 1 << 16
_ENTRY_BYTES = 6
# The fewest elements that topk sends of a parameter. Of a bias or a small head, 1% would be an element or two, so that
# each would wait for a hundred steps, which costs accuracy.
_FEWEST = 128


def all_reduce_entries(channel: Channel, flat: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """Sets `flat` to the sum of every rank's entries, whose positions ascend. Returns the values that made it."""
    starts = torch.arange(0, len(flat) + _BLOCK, _BLOCK, device=flat.device)
    counts = channel.all_gather(torch.searchsorted(positions, starts).diff().int())
    lengths = torch.stack(counts).sum(1).tolist()
    flat.zero_()
    if sum(lengths) * _ENTRY_BYTES >= 2 * flat.nbytes:
        return channel.all_reduce(flat.index_copy_(0, positions, values))
    # As bytes, because NCCL has no 16-bit integers.
    offsets = (positions % _BLOCK - _BLOCK // 2).short().view(torch.uint8)
    mine = torch.cat([values.view(torch.uint8), offsets])
    received = []
    for count, message in zip(counts, channel.all_gather(mine, [n * _ENTRY_BYTES for n in lengths]), strict=True):
        length = len(message) // _ENTRY_BYTES
        received.append(message[: 4 * length].view(torch.float32))
        middles = (starts[:-1] + _BLOCK // 2).repeat_interleave(count, output_size=length)
        flat.index_add_(0, middles + message[4 * length :].view(torch.int16), received[-1])
    return torch.cat(received)


class Sparse(ErrorFeedback):
    KINDS = ("residuals", "velocities")

    def average(self, channel: Channel, step: int, flat: Tensor, parts: dict[str, Tensor], scale: float) -> Tensor:
        if step <= self.mode.warmup:
            self._step_velocities(parts, 1 / scale)
            summed = channel.all_reduce(flat.mul_(1 / channel.size))
        else:
            picks = [self._pick(name, part, 1 / scale) for name, part in parts.items()]
            begins = [part.storage_offset() - flat.storage_offset() for part in parts.values()]
            positions = torch.cat([found + begin for (found, _), begin in zip(picks, begins, strict=True)])
            values = torch.cat([values for _, values in picks]).mul_(1 / channel.size)
            summed = all_reduce_entries(channel, flat, positions, values)
        if scale != 1:
            flat.mul_(scale)
        return summed

    def _step_velocities(self, gradients: dict[str, Tensor], unscale: float) -> None:
        """Replaces each gradient with what a dense step sends."""
        for name, gradient in gradients.items():
            if unscale != 1:
                gradient.mul_(unscale)
            if self.mode.momentum:
                gradient.copy_(self.vector("velocities", name, gradient).mul_(self.mode.momentum).add_(gradient))

    def _pick(self, name: str, gradient: Tensor, unscale: float) -> tuple[Tensor, Tensor]:
        mode, count = self.mode, len(gradient)
        velocity = self.vector("velocities", name, gradient) if mode.momentum else None
        top = min(max(math.ceil(mode.value * count), _FEWEST), count)
        least, most = (0, top) if mode.name == "topk" else (mode.value, count)
        return select(gradient, self.vector("residuals", name, gradient), velocity, unscale, mode.momentum, least, most)

    def add_optimizer(self, optimizer: torch.optim.Optimizer, groups: Groups) -> None:
        if self.mode.momentum and any(group.get("momentum") or group.get("betas", (0,))[0] for group in groups):
            raise RuntimeError(
                f"The mode {self.mode} applies momentum itself, and {type(optimizer).__name__} would apply it again."
                " Give the optimizer momentum=0, or take `momentum` out of the mode."
            )
        super().add_optimizer(optimizer, groups)
