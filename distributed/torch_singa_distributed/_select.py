"""The native kernels that pick what a sparse mode sends."""

import torch
from torch import Tensor

from torch_singa_distributed._native import library


def select(
    gradient: Tensor,
    residual: Tensor,
    velocity: Tensor | None,
    unscale: float,
    momentum: float,
    least: float,
    most: int,
) -> tuple[Tensor, Tensor]:
    """Adds `gradient * unscale` to the residual, through the velocity if there is one. Then takes out of it the
    `most` largest elements that are not zero and reach `least` in magnitude, and returns their positions, in order,
    and their values. Of equal ones it takes the first. The tensors are contiguous float32 vectors.
    """
    if gradient.is_cuda:
        from torch_singa_triton import selection

        return selection.select(gradient, residual, velocity, unscale, momentum, least, most)
    positions, values = gradient.new_empty(most, dtype=torch.int64), gradient.new_empty(most)
    addresses = (gradient.data_ptr(), residual.data_ptr(), None if velocity is None else velocity.data_ptr())
    count = library().singa_select(
        *addresses, len(gradient), unscale, momentum, least, most, positions.data_ptr(), values.data_ptr()
    )
    if count < 0:
        raise torch.OutOfMemoryError("singa ran out of memory while selecting gradients to send")
    return positions[:count], values[:count]
