"""Error feedback: a rank keeps what it has not sent of a gradient as a residual, and adds that to the next one.

Residuals belong to parameters, not to buckets, which DDP rebuilds. They are kept free of any loss scale.
"""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from torch_singa_distributed import _loss_scale, _state
from torch_singa_distributed._half import largest
from torch_singa_distributed._link import Channel, Link
from torch_singa_distributed._method import Groups, Method, unfrozen


class ErrorFeedback(Method):
    KINDS: tuple[str, ...] = ("residuals",)

    def __init__(self, link: Link, model: DistributedDataParallel) -> None:
        super().__init__(link, model)
        # Vectors in the order of each parameter's memory, as in a bucket. A missing one is zero.
        self._vectors: dict[str, dict[str, Tensor]] = {kind: {} for kind in self.KINDS}
        self._overflowed: set[str] = set()
        self._optimized: set[str] = set()  # by the optimizers that have taken a step
        self._used: set[str] | None = None
        if model.find_unused_parameters or model.static_graph:
            self._used = used = {name for name, parameter in self.parameters.items() if parameter.grad is not None}
            with unfrozen(self.parameters.values()):
                for name, parameter in self.parameters.items():
                    parameter.register_post_accumulate_grad_hook(lambda _, name=name: used.add(name))

    def begin_step(self) -> None:
        super().begin_step()
        self._forget_overflow()

    def undo_step(self, traffic: dict[str, int]) -> None:
        super().undo_step(traffic)
        if self._used is not None:
            self._used.clear()

    def _forget_overflow(self) -> None:
        """A step with a non-finite gradient is skipped, and what it added to the residuals must not come back."""
        overflowed, self._overflowed = self._overflowed, set()
        # A gradient outside the optimizers skips no step. Nothing zeroes it, so it stays non-finite.
        is_skipped = not overflowed.isdisjoint(self._optimized or self.parameters)
        for name in self.parameters if is_skipped else overflowed:
            for vectors in self._vectors.values():
                vectors.pop(name, None)

    def vector(self, kind: str, name: str, like: Tensor) -> Tensor:
        vectors = self._vectors[kind]
        vectors[name] = vectors[name].to(like.device) if name in vectors else torch.zeros_like(like)
        return vectors[name]

    def reduce_dense(self, bucket: dist.GradBucket) -> Future[Tensor]:
        flat, lengths = bucket.buffer(), self.lengths_in(bucket)
        used = None
        if self._used is not None:
            used = [name in self._used for name in lengths]
            self._used.difference_update(lengths)
        scale = _loss_scale.current(flat.device)
        exchange = functools.partial(self._average_used, lengths, used, self.steps)
        return self.start(exchange, flat, *([] if scale is None else [scale]))

    def _average_used(
        self,
        lengths: dict[str, int],
        used: list[bool] | None,
        step: int,
        channel: Channel,
        bucket: Tensor,
        loss_scale: Tensor | None = None,
    ) -> Tensor:
        flat, scale = bucket.float(), 1.0 if loss_scale is None else loss_scale.item()
        parts = dict(zip(lengths, flat.split(list(lengths.values())), strict=True))
        idle: dict[str, Tensor] = {}
        if used is not None:
            # DDP drops the result for a parameter that no rank used, so its residual must wait.
            anywhere = torch.stack(channel.all_gather(flat.new_tensor(used, dtype=torch.uint8))).amax(0).tolist()
            idle = {name: part.clone() for (name, part), flag in zip(parts.items(), anywhere, strict=True) if not flag}
        active = {name: part for name, part in parts.items() if name not in idle and part.numel()}
        if not active:
            return bucket

        summed = self.average(channel, step, flat, active, scale)
        if summed.numel() and not largest(summed).isfinite():
            self._overflowed.update([name for name, part in active.items() if not largest(part).isfinite()])
        for name, before in idle.items():
            parts[name].copy_(before)
        return bucket if flat is bucket else bucket.copy_(flat)

    def average(self, channel: Channel, step: int, flat: Tensor, parts: dict[str, Tensor], scale: float) -> Tensor:
        """Replaces `parts`, which are views of `flat`, with their mean over the ranks. `scale` is the loss scale.

        Returns a tensor that is finite if the mean is. Values must travel without the scale, because a rank that has
        joined has no backward pass, and so does not know it.
        """
        raise NotImplementedError

    def add_optimizer(self, optimizer: torch.optim.Optimizer, groups: Groups) -> None:
        stepped = {id(parameter) for group in groups for parameter in group["params"]}
        self._optimized.update(name for name, parameter in self.parameters.items() if id(parameter) in stepped)

    def state_dict(self) -> _state.State:
        self._forget_overflow()
        saved = {kind: _state.save_vectors(vectors, self.parameters) for kind, vectors in self._vectors.items()}
        return super().state_dict() | saved

    def load_tensors(self, states: list[_state.State]) -> None:
        self._vectors = {kind: _state.load_vectors(states, kind, self.parameters) for kind in self.KINDS}
        self._overflowed = set()
