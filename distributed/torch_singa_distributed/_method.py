"""The base class of the modes, with one instance for each DDP model. By itself it is the exact mode, fp32."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from torch_singa_distributed import _state
from torch_singa_distributed._link import Channel, Exchange, Link, completed
from torch_singa_distributed._state import as_real

Groups = list[dict[str, Any]]  # of an optimizer's parameters


class ReducerArguments(NamedTuple):
    """What DDP made its reducer from: the parameters that required a gradient then, whatever they do now."""

    parameters: list[nn.Parameter]
    expects_sparse: list[bool]
    debug_names: dict[int, str]


REDUCER_ARGUMENTS: weakref.WeakKeyDictionary[DistributedDataParallel, ReducerArguments] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def unfrozen(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """A frozen parameter takes no autograd hook, but keeps those that it has."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def _average_rows(channel: Channel, gradient: Tensor) -> Tensor:
    gradient = gradient.coalesce()
    rows, values = gradient.indices()[0].contiguous(), gradient.values() / channel.size
    lengths = torch.cat(channel.all_gather(rows.new_tensor([len(rows)]))).tolist()
    rows = torch.cat(channel.all_gather(rows, lengths))
    values = torch.cat(channel.all_gather(values.contiguous(), lengths))
    return torch.sparse_coo_tensor(rows[None], values, gradient.shape, check_invariants=False).coalesce()


class Counters:
    def __init__(self) -> None:
        self.steps = self.sent_bytes = self.dense_bytes = 0
        self._lock = threading.Lock()

    def count_sent(self, size: int) -> None:
        with self._lock:
            self.sent_bytes += size

    def traffic(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _state.COUNTERS}


class Method(Counters):
    IS_BOUND_BY_LINK = False  # whether encoding a bucket takes far less time than sending it

    # It must not hold the DDP model, whose reducer holds it: the cycle would never be collected.
    def __init__(self, link: Link, model: DistributedDataParallel) -> None:
        super().__init__()
        self.link, self.mode = link, link.mode
        if model not in REDUCER_ARGUMENTS:  # it was wrapped before there was a singa group, and moved to one
            reduced, expects_sparse = model._build_params_for_reducer()
            REDUCER_ARGUMENTS[model] = ReducerArguments(reduced, expects_sparse, {})
        reduced, expects_sparse, _ = REDUCER_ARGUMENTS[model]
        names = {id(parameter): name for name, parameter in model.module.named_parameters()}
        self.parameters: dict[str, nn.Parameter] = {names[id(parameter)]: parameter for parameter in reduced}
        self.with_sparse_gradients = {
            name for name, sparse in zip(self.parameters, expects_sparse, strict=True) if sparse
        }
        self.is_hooked: bool | None = None  # decided at the first forward pass
        self._names = names
        ignored = set(model.parameters_to_ignore)  # DDP puts a dot before the names of the root module's own
        self._left_out = {
            name: parameter
            for name, parameter in model.module.named_parameters()
            if name not in self.parameters and ignored.isdisjoint((name, f".{name}"))
        }
        self._whole_bytes = 2 * (link.size - 1) * sum(parameter.nbytes for parameter in reduced) // link.size
        self._last_bucket: int | None = None

    def notice_unfrozen(self) -> None:
        """Finds the parameters that were frozen when the model was wrapped, and now train."""
        if names := [name for name, parameter in self._left_out.items() if parameter.requires_grad]:
            self.add_unfrozen({name: self._left_out.pop(name) for name in names})

    def add_unfrozen(self, parameters: dict[str, nn.Parameter]) -> None:
        warnings.warn(
            f"DDP does not average the gradient of {next(iter(parameters))}, which was frozen when the model was"
            " wrapped, so the replicas will drift apart. Wrap the model again, or freeze layers after wrapping it.",
            stacklevel=1,
        )

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """DDP's communication hook."""
        with torch.no_grad():
            if self._last_bucket is None or bucket.index() <= self._last_bucket:
                self.begin_step()
            self._last_bucket = bucket.index()
            gradient = bucket.buffer()
            if not gradient.is_sparse:
                return self.reduce_dense(bucket)
            if gradient.is_cpu or gradient.is_cuda:
                return self.start(_average_rows, gradient)
            # How many rows there are depends on data, so a lazy device cannot put this off.
            torch.get_device_module(gradient.device).synchronize()
            return completed(self.start(_average_rows, gradient.cpu()).wait().to(gradient.device))

    def begin_step(self) -> None:
        self.steps += 1
        self.dense_bytes += self._whole_bytes

    def undo_step(self, traffic: dict[str, int]) -> None:
        """Forgets a step that sent nothing. `traffic` is from before it."""
        for name, count in traffic.items():
            setattr(self, name, count)
        self._last_bucket = None

    def count_unhooked_step(self) -> None:
        """DDP's own all-reduce does the work."""
        self.begin_step()
        self.sent_bytes += self._whole_bytes

    def reduce_dense(self, bucket: dist.GradBucket) -> Future[Tensor]:
        return self.start(lambda channel, flat: channel.all_reduce(flat.mul_(1 / channel.size)), bucket.buffer())

    def lengths_in(self, bucket: dist.GradBucket) -> dict[str, int]:
        """By the parameters' names, in the bucket's order."""
        return {self._names[id(parameter)]: as_real(parameter).numel() for parameter in bucket.parameters()}

    def start(self, exchange: Exchange, *tensors: Tensor) -> Future[Tensor]:
        # The link is idle until a step's first bucket is sent.
        is_urgent = self.IS_BOUND_BY_LINK and self._last_bucket == 0
        return self.link.start(exchange, self.count_sent, *tensors, is_urgent=is_urgent)

    def add_optimizer(self, optimizer: torch.optim.Optimizer, groups: Groups) -> None:
        """Raises if the mode cannot work with the optimizer, of which `groups` have this model's parameters."""

    def average_parameters(self) -> None:
        pass

    def state_dict(self) -> _state.State:
        identity = {"mode": self.mode.name, "rank": self.link.rank, "world_size": self.link.size}
        return {"version": _state.VERSION, **identity, **self.traffic()}

    def load_state_dict(self, given: _state.State | list[_state.State]) -> None:
        states = _state.choose(given, self.mode.name, self.link.rank, self.link.size)
        self.load_tensors(states)
        for name in _state.COUNTERS:
            setattr(self, name, states[0][name])

    def load_tensors(self, states: list[_state.State]) -> None:
        """Loads all of them or raises."""
