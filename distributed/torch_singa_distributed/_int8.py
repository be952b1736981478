"""`int8`: gradients travel as 8-bit integers, with a scale for each block and error feedback."""

import itertools

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torch_singa_distributed import _quantize
from torch_singa_distributed._feedback import ErrorFeedback
from torch_singa_distributed._link import Channel, Link
from torch_singa_distributed._state import as_real


class Int8(ErrorFeedback):
    IS_BOUND_BY_LINK = True

    def __init__(self, link: Link, model: DistributedDataParallel) -> None:
        super().__init__(link, model)
        names = [name for name in self.parameters if name not in self.with_sparse_gradients]
        counts = (_quantize.block_count(as_real(self.parameters[name]).numel()) for name in names)
        *firsts, self._all_blocks = itertools.accumulate(counts, initial=0)
        self._first_blocks = dict(zip(names, firsts, strict=True))

    def average(self, channel: Channel, step: int, flat: Tensor, parts: dict[str, Tensor], scale: float) -> Tensor:
        pieces = [
            _quantize.Piece(part, self.vector("residuals", name, part), self._first_blocks[name])
            for name, part in parts.items()
        ]
        return _quantize.average(channel, pieces, self._all_blocks, 8, scale)
