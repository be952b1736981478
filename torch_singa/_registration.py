"""Makes singa the process's PrivateUse1 device."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch


def register() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken not in ("privateuseone", "singa"):
        raise ImportError(
            f"PyTorch has room for one outside device, and `{taken}` has taken it; singa cannot be added."
        )

    # Not before the check: loading the extension already registers its kernels.
    from torch_singa import (
        _adapters,
        _device,
        _engine,
        _higher_order,
        _interchange,
        _launcher,
        _optimizers,
        _processes,
        _settings,
        _timing,
    )

    _settings.apply(_settings.from_environment())
    _engine.register()
    torch.utils.rename_privateuse1_backend("singa")
    torch._register_device_module("singa", _device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _optimizers.install_hooks()
    _processes.install_hooks()
    _interchange.install()
    _timing.adapt_profiler()
    _adapters.install()
    _higher_order.register_autocast()
    _stand_in_for_inductor()
    if os.path.exists("/dev/nvidiactl"):
        explain_cuda_backward()
    if torch.distributed.is_available():
        import torch_singa_distributed  # noqa: F401

        torch.distributed.Backend.default_device_backend_map["singa"] = "singa"
    if _launcher.is_under_run():
        from torch_singa import _run

        _run.install()


def explain_cuda_backward() -> None:
    """Autograd keeps streams for one accelerator only, and meets another's tensors with a bare assertion."""
    run = vars(torch.autograd)["_engine_run_backward"]

    @functools.wraps(run)
    def run_backward(*arguments: Any, **options: Any) -> Any:
        try:
            return run(*arguments, **options)
        except RuntimeError as error:
            if "_stream INTERNAL ASSERT" not in str(error):
                raise
            raise RuntimeError(
                "Backward cannot go through `cuda` tensors in a process that has imported torch_singa, because PyTorch"
                " allows one accelerator. Move them to singa, or leave the import out."
            ) from error

    vars(torch.autograd)["_engine_run_backward"] = run_backward


def _stand_in_for_inductor() -> None:
    """Inductor has no code for the device, so a plain `torch.compile` gives us the graphs that use it."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(wrapper: Any, module: torch.fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        from torch_singa import _compiler

        if _compiler.traced.uses_device(module.graph):
            return _compiler.backend(module, inputs)
        return inductor(wrapper, module, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph  # type: ignore[method-assign,assignment]
