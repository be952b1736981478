"""`diloco`: ranks take local steps, and an outer optimizer follows the mean of their progress.

This is Streaming DiLoCo (Douillard et al., 2025). The parameters are laid end to end and cut into fragments, which
take turns. A fragment's difference from the shared *outer parameters* is averaged in a few bits while training goes on,
and moves those by a step of Nesterov's momentum. When the next fragment's turn comes, the replica's fragment becomes
the new outer parameters, plus whatever this rank has learnt since it sent the difference.
"""

import functools
import itertools

import torch
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from torch_singa_distributed import _quantize, _state
from torch_singa_distributed._link import Channel, Link, completed, cut
from torch_singa_distributed._local import checksum, on_host, pieces_of
from torch_singa_distributed._no_reducer import WithoutReducer

_KINDS = ("outer_parameters", "velocities", "residuals")


class DiLoCo(WithoutReducer):
    def __init__(self, link: Link, model: DistributedDataParallel) -> None:
        super().__init__(link, model)
        self._lengths = [len(self.in_memory_order(name)) for name in self.parameters]
        self._whole = slice(0, sum(self._lengths))
        self._fragments = cut(self._whole, int(min(self.mode.fragments, self.mode.value)))
        # Float32 vectors on the host. They are made at the first forward pass, after any checkpoint has been loaded.
        self._vectors: dict[str, Tensor] = {}
        self._pending: tuple[slice, Future[Tensor]] | None = None  # what to add to a region of the replica
        self._has_run = False
        self._was_loaded = False
        self._reloaded: set[int] = set()  # fragments whose weights were replaced since their last turn

    def note_loaded(self, module: nn.Module) -> None:
        """Called after any module's `load_state_dict`."""
        if self._has_run and not set(map(id, module.parameters())).isdisjoint(map(id, self.parameters.values())):
            self._was_loaded = True

    def _replica(self, region: slice) -> list[Tensor]:
        return pieces_of(map(self.in_memory_order, self.parameters), region)

    def _zeros(self) -> Tensor:
        return torch.zeros(self._whole.stop, dtype=torch.float32, device="cpu")

    def before_forward(self) -> None:
        if not self._vectors:
            start = on_host(self._replica(self._whole), torch.float32)
            self._vectors = dict(zip(_KINDS, (start, self._zeros(), self._zeros()), strict=True))
        self._has_run = True

    def after_backward(self) -> None:
        super().after_backward()
        turn, last = (steps * len(self._fragments) // int(self.mode.value) for steps in (self.steps, self.steps - 1))
        if turn == last:
            return
        self._apply_pending()
        index = last % len(self._fragments)
        region = self._fragments[index]
        if region.start < region.stop:
            edges = itertools.pairwise(itertools.accumulate(self._lengths, initial=-region.start))
            frozen = [
                slice(max(begin, 0), max(end, 0))
                for (begin, end), parameter in zip(edges, self.parameters.values(), strict=True)
                if not parameter.requires_grad
            ]
            exchange = functools.partial(self._outer_step, self.steps, region, frozen, index in self._reloaded)
            self._pending = region, self.start(exchange, on_host(self._replica(region), torch.float32))
        self._reloaded.discard(index)

    def _outer_step(
        self, step: int, region: slice, frozen: list[slice], is_reloaded: bool, channel: Channel, local: Tensor
    ) -> Tensor:
        """Runs beside the training. Returns what takes the fragment from `local` to the new outer parameters."""
        outer, velocity, residual = (self._vectors[kind][region] for kind in _KINDS)
        mine = torch.tensor([step, checksum(outer), is_reloaded], device="cpu")
        steps, checksums, reloads = torch.stack(channel.all_gather(mine)).t().tolist()
        if len(set(steps)) > 1:
            raise RuntimeError(f"The mode {self.mode} needs all ranks at one step, and they are at steps {steps}.")
        if len(set(checksums)) > 1 or any(reloads):
            # Loaded weights are no progress, and momentum must not repeat the jump. The fragment starts afresh.
            channel.all_reduce(outer.copy_(local)).div_(channel.size)
            velocity.zero_(), residual.zero_()
            return outer - local
        progress = local - outer
        piece = _quantize.Piece(progress, residual, 0)
        _quantize.average(channel, [piece], _quantize.block_count(len(progress)), int(self.mode.bits))
        # No fused multiply-add, which would round differently on another kind of machine.
        velocity.mul_(self.mode.outer_momentum).add_(progress)
        update = (velocity * self.mode.outer_momentum).add_(progress).mul_(self.mode.outer_lr)
        for part in frozen:  # the replicas meet, and then stand still
            update[part] = progress[part]
            velocity[part] = 0
        return outer.add_(update) - local

    def _apply_pending(self) -> None:
        pending, self._pending = self._pending, None
        correction = None if pending is None else pending[1].wait()
        if self._was_loaded:
            self._was_loaded, self._reloaded = False, set(range(len(self._fragments)))
        elif pending is not None and correction is not None:
            pieces = self._replica(pending[0])
            for piece, change in zip(pieces, correction.split(list(map(len, pieces))), strict=True):
                piece.add_(change.to(piece.device))

    def average_parameters(self) -> None:
        # The outer parameters stay: the mean progress is the same as before, so the next outer steps are too.
        self._apply_pending()
        self.average_exactly(len(self._fragments))
        self.broadcast_buffers()

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.parameters, flat.split(self._lengths), strict=True))

    def state_dict(self) -> _state.State:
        corrections = {}
        if self._pending is not None:
            region, correction = self._pending
            flat = self._zeros()
            flat[region] = correction.wait()
            corrections = {name: vector for name, vector in self._by_name(flat).items() if vector.any()}
        vectors = {kind: self._by_name(self._vectors[kind]) if self._vectors else {} for kind in _KINDS}
        if self._was_loaded or self._reloaded:  # they no longer belong to the model's weights
            vectors, corrections = {kind: {} for kind in _KINDS}, {}
        vectors["corrections"] = corrections
        return super().state_dict() | {kind: _state.save_vectors(vectors[kind], self.parameters) for kind in vectors}

    def load_tensors(self, states: list[_state.State]) -> None:
        loaded = {kind: _state.load_vectors(states, kind, self.parameters) for kind in (*_KINDS, "corrections")}
        # All ranks saved the same, and a mean would round them.
        loaded |= {kind: _state.load_vectors(states[:1], kind, self.parameters) for kind in _KINDS[:2]}
        saved = loaded["outer_parameters"]
        if saved and (missing := [name for name in self.parameters if name not in saved]):
            raise ValueError(f"The state has no outer_parameters for {missing[0]!r}, which the model trains.")
        flats = {kind: self._zeros() for kind in loaded}
        for kind, flat in flats.items():
            for name, vector in self._by_name(flat).items():
                if name in loaded[kind]:
                    vector.copy_(loaded[kind][name])
        if self._pending is not None:
            self._pending[1].wait()
        corrections = flats.pop("corrections")
        self._pending = (self._whole, completed(corrections)) if loaded["corrections"] else None
        self._vectors = flats if saved else {}
        self._has_run, self._was_loaded, self._reloaded = False, False, set()
