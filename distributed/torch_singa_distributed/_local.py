"""The base of the modes in which each rank steps on its own gradient, and the ranks exchange parameters."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from torch_singa_distributed._method import Groups, Method
from torch_singa_distributed._state import as_real

_CHECKSUM_RUN = 1 << 20  # elements that are widened at once


def pieces_of(vectors: Iterable[Tensor], region: slice) -> list[Tensor]:
    """The views that make up a region of the vectors, when those are laid end to end."""
    pieces, begin, end = [], region.start, region.stop
    for vector in vectors:
        if max(begin, 0) < min(end, len(vector)):
            pieces.append(vector[max(begin, 0) : end])
        begin, end = begin - len(vector), end - len(vector)
    return pieces


def on_host(pieces: list[Tensor], dtype: torch.dtype) -> Tensor:
    """A copy of the vectors, end to end."""
    flat = torch.empty(sum(map(len, pieces)), dtype=dtype, device="cpu")
    for piece, target in zip(pieces, flat.split(list(map(len, pieces))), strict=True):
        target.copy_(piece)
    return flat


def checksum(flat: Tensor) -> int:
    """Of a CPU vector's bits. It is a sum of integers, so that every machine gets the same."""
    return sum(int(run.sum()) for run in flat.view(torch.int16).split(_CHECKSUM_RUN))


def _widened(pieces: list[Tensor]) -> Tensor:
    """One vector, in which 16-bit parameters can be summed without overflow."""
    flat = torch.cat(pieces)
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


class LocalSteps(Method):
    def in_memory_order(self, name: str) -> Tensor:
        tensor = as_real(self.parameters[name].detach())
        if not tensor.is_contiguous():
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        if not tensor.is_contiguous():
            raise RuntimeError(f"The mode {self.mode} cannot work with {name}, whose elements have gaps between them.")
        return tensor.view(-1)

    def start_average(self, names: Iterable[str], chunk: int, chunks: int) -> Callable[[], None]:
        """The parameters are laid end to end and cut into equal chunks. Returns what writes this one's average."""
        vectors = [self.in_memory_order(name) for name in names]
        total = sum(map(len, vectors))
        pieces = pieces_of(vectors, slice(total * chunk // chunks, total * (chunk + 1) // chunks))
        if not pieces:
            return lambda: None
        average = self.start(lambda channel, flat: channel.all_reduce(flat).div_(channel.size), _widened(pieces))

        def finish() -> None:
            for piece, value in zip(pieces, average.wait().split(list(map(len, pieces))), strict=True):
                piece.copy_(value)

        return finish

    def average_exactly(self, chunks: int) -> None:
        for chunk in range(chunks):
            self.start_average(self.parameters, chunk, chunks)()

    def add_optimizer(self, optimizer: torch.optim.Optimizer, groups: Groups) -> None:
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
            raise RuntimeError(
                f"The mode {self.mode} cannot work with ZeroRedundancyOptimizer:"
                " each parameter would learn from one rank's data alone."
            )
