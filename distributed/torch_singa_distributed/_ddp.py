"""Gives each DDP model on a singa group its mode's communication hook, with no change to the user's script.

Methods of `DistributedDataParallel` are wrapped. Module hooks would miss a direct call of `forward`,
an unpickled model and a rank that joins with no input, and those would then run exactly, or hang.
"""

import functools
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_singa_distributed import _loss_scale
from torch_singa_distributed._async import Async
from torch_singa_distributed._diloco import DiLoCo
from torch_singa_distributed._half import Half
from torch_singa_distributed._int8 import Int8
from torch_singa_distributed._link import LINKS
from torch_singa_distributed._local import LocalSteps
from torch_singa_distributed._method import REDUCER_ARGUMENTS, Method, ReducerArguments
from torch_singa_distributed._mode import Mode
from torch_singa_distributed._no_reducer import WithoutReducer
from torch_singa_distributed._partial import Partial
from torch_singa_distributed._recovery import RECOVERIES, Recovery, undo_failed_backwards
from torch_singa_distributed._sparse import Sparse
from torch_singa_distributed._steps import TABLES, Steps, in_backward

_KINDS: dict[str, type[Method]] = {
    "fp32": Method,
    "fp16": Half,
    "bf16": Half,
    "int8": Int8,
    "topk": Sparse,
    "threshold": Sparse,
    "partial": Partial,
    "diloco": DiLoCo,
    "async": Async,
}

_methods: weakref.WeakKeyDictionary[DistributedDataParallel, Method] = weakref.WeakKeyDictionary()
# None for a model whose reducer does all the work.
_steps: weakref.WeakKeyDictionary[DistributedDataParallel, Steps | None] = weakref.WeakKeyDictionary()
# How many parameter groups and DDP models there were when each optimizer was last checked.
_checked: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()


def install(mode: Mode) -> None:
    _wrap_ddp()
    if mode.name != "fp32":
        _loss_scale.install()
        _watch_optimizers()
    if mode.name == "async":
        _follow_optimizers()
    if mode.name == "diloco":
        _follow_loads()


def method_of(model: nn.Module) -> Method:
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"Expected a DistributedDataParallel model, and got {type(model).__name__}.")
    if model.process_group not in LINKS:
        raise ValueError("This model's process group is not a singa one. Use init_process_group('singa').")
    undo_failed_backwards()
    link = LINKS[model.process_group]
    if model not in _methods:
        _methods[model] = _KINDS[link.mode.name](link, model)
    if _methods[model].link is not link and _methods[model].is_hooked:
        raise RuntimeError(f"The mode {_methods[model].mode} cannot follow a DDP model to another process group.")
    return _methods[model]


def _singa_hook(method: Method, bucket: dist.GradBucket) -> Future[Tensor]:
    return method.reduce(bucket)


def _attach(model: DistributedDataParallel) -> Method:
    method = method_of(model)
    if method.is_hooked is not None:
        return method
    obstacles = {
        "DDP's mixed_precision": model.mixed_precision is not None,
        "DDP's delay_all_reduce_named_params": bool(model._delay_all_reduce_params),
        "Dynamo's python_reducer": model._use_python_reducer,
        "another communication hook": bool(model._comm_hooks) or bool(_hook_name(model)),
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    exact = method.mode.name == "fp32"
    if obstacle and not exact:
        raise RuntimeError(f"The mode {method.mode} cannot work with {obstacle}. Remove that, or choose fp32.")
    # The exact mode leaves DDP alone, unless it has sparse gradients, which NCCL cannot sum.
    method.is_hooked = not obstacle and (bool(method.with_sparse_gradients) or not exact)
    if method.is_hooked and not isinstance(method, WithoutReducer):
        # Not through the model, which would then pickle the hook.
        dist._register_comm_hook(model.reducer, method, _singa_hook)
    return method


def _steps_of(model: DistributedDataParallel) -> Steps | None:
    if model not in _steps:
        method = method_of(model)
        tables = [TABLES[module] for module in model.module.modules() if module in TABLES] if TABLES else []
        if isinstance(method, WithoutReducer):
            _steps[model] = Steps(tables, method.after_backward)
        else:
            _steps[model] = Steps(tables) if tables else None
        if steps := _steps[model]:
            steps.follow(model)
    return _steps[model]


def _has_idle_reducer(model: DistributedDataParallel) -> bool:
    link = LINKS.get(model.process_group)
    return link is not None and issubclass(_KINDS[link.mode.name], WithoutReducer)


def _hook_name(model: DistributedDataParallel) -> str:
    return str(model._get_ddp_logging_data().get("comm_hook", "")) if model.logger else ""


@functools.cache
def _wrap_ddp() -> None:
    make_reducer = DistributedDataParallel._ddp_init_helper
    pre_forward = DistributedDataParallel._pre_forward
    post_forward = DistributedDataParallel._post_forward
    join_hook = DistributedDataParallel.join_hook

    @functools.wraps(make_reducer)
    def make_reducer_and_save_arguments(model: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
        parameters, expects_sparse, debug_names, *_ = arguments
        REDUCER_ARGUMENTS[model] = ReducerArguments(parameters, expects_sparse, debug_names)
        make_reducer(model, *arguments, **options)
        model._has_rebuilt_buckets = False  # a copy of a model would keep the original's answer

    @torch._disable_dynamo
    def recover(model: DistributedDataParallel) -> None:
        if model.process_group not in LINKS or model.device_type != "singa":
            return
        undo_failed_backwards()
        if not torch.is_grad_enabled() or model._use_python_reducer or _has_idle_reducer(model):
            return
        if model not in RECOVERIES:
            RECOVERIES[model] = Recovery(method_of(model))
        RECOVERIES[model].before_forward(model)

    @torch._disable_dynamo
    def begin_forward(model: DistributedDataParallel) -> None:
        if model.process_group not in LINKS or not torch.is_grad_enabled() or in_backward():
            return
        if steps := _steps_of(model):
            steps.before_forward()
            if isinstance(method := method_of(model), WithoutReducer):
                method.before_forward()

    @torch._disable_dynamo
    def follow_backward(model: DistributedDataParallel, output: object) -> None:
        if model in RECOVERIES and model.require_backward_grad_sync:
            RECOVERIES[model].after_forward(output)
        if model.process_group in LINKS and torch.is_grad_enabled() and (steps := _steps_of(model)):
            steps.after_forward(output, model.require_backward_grad_sync)

    @torch._disable_dynamo
    def pause_reducer(model: DistributedDataParallel) -> bool:
        """Returns the setting to put back."""
        syncs = model.require_backward_grad_sync
        if _has_idle_reducer(model):
            model.require_backward_grad_sync = False
            model._static_graph_delay_allreduce_enqueued = True  # or the first backward pass would reduce anyway
        return syncs

    @torch._disable_dynamo
    def prepare(model: DistributedDataParallel) -> None:
        if model.process_group not in LINKS or not torch.is_grad_enabled():
            return
        method = _attach(model)
        method.notice_unfrozen()
        if not method.is_hooked and model.require_backward_grad_sync:
            method.count_unhooked_step()

    @functools.wraps(pre_forward)
    def prepared_forward(model: DistributedDataParallel, *inputs: Any, **keywords: Any) -> Any:
        recover(model)
        begin_forward(model)
        syncs = pause_reducer(model)
        try:
            moved = pre_forward(model, *inputs, **keywords)
        finally:
            model.require_backward_grad_sync = syncs
        prepare(model)
        return moved

    @functools.wraps(post_forward)
    def followed_forward(model: DistributedDataParallel, output: Any) -> Any:
        syncs = pause_reducer(model)
        try:
            output = post_forward(model, output)
        finally:
            model.require_backward_grad_sync = syncs
        follow_backward(model, output)
        return output

    @functools.wraps(join_hook)
    def checked_join(model: DistributedDataParallel, **options: Any) -> Any:
        if model.process_group in LINKS:
            method = _attach(model)
            if isinstance(method, LocalSteps):
                raise RuntimeError(f"The mode {method.mode} cannot work with join(): a joined rank takes no steps.")
            if _steps_of(model):
                raise RuntimeError("A sharded table cannot work with join(): its owners wait for every rank's steps.")
            if method.is_hooked and not options.get("divide_by_initial_world_size", True):
                raise RuntimeError(f"The mode {method.mode} cannot work with divide_by_initial_world_size=False.")
        return join_hook(model, **options)

    DistributedDataParallel._ddp_init_helper = make_reducer_and_save_arguments  # type: ignore[method-assign,assignment]
    DistributedDataParallel._pre_forward = prepared_forward  # type: ignore[method-assign,assignment]
    DistributedDataParallel._post_forward = followed_forward  # type: ignore[method-assign]
    DistributedDataParallel.join_hook = checked_join  # type: ignore[method-assign,assignment]


@functools.cache
def _watch_optimizers() -> None:
    @torch._disable_dynamo
    def check(optimizer: Optimizer, *_: object) -> None:
        counts = (len(optimizer.param_groups), len(_methods))
        if _checked.get(optimizer) == counts:
            return
        for method in list(_methods.values()):
            own = set(map(id, method.parameters.values()))
            if groups := [group for group in optimizer.param_groups if own.intersection(map(id, group["params"]))]:
                method.add_optimizer(optimizer, groups)
        lossy = [link.mode for link in list(LINKS.values()) if link.mode.name != "fp32"]
        if lossy and not _methods and optimizer not in _checked:
            warnings.warn(
                f"The mode {lossy[0]} applies only to DistributedDataParallel, and none has run.", stacklevel=1
            )
        _checked[optimizer] = counts

    register_optimizer_step_pre_hook(check)


@functools.cache
def _follow_optimizers() -> None:
    update = torch.amp.GradScaler.update

    @torch._disable_dynamo
    def after_step(optimizer: Optimizer | None, *_: object) -> None:
        for method in list(_methods.values()):
            if isinstance(method, Async):
                method.after_optimizer(optimizer)

    @functools.wraps(update)
    def followed_update(scaler: torch.amp.GradScaler, *arguments: Any, **options: Any) -> None:
        update(scaler, *arguments, **options)
        after_step(None)  # a rank whose scaler skipped the step still owes the others a push

    register_optimizer_step_post_hook(after_step)
    torch.amp.GradScaler.update = followed_update  # type: ignore[method-assign,assignment]


@functools.cache
def _follow_loads() -> None:
    """A hook on the module would be pickled with it, and would miss a load into one of its layers."""
    load = nn.Module.load_state_dict

    @functools.wraps(load)
    def followed_load(module: nn.Module, *arguments: Any, **options: Any) -> Any:
        keys = load(module, *arguments, **options)
        for method in list(_methods.values()):
            if isinstance(method, DiLoCo):
                method.note_loaded(module)
        return keys

    nn.Module.load_state_dict = followed_load  # type: ignore[method-assign,assignment]
