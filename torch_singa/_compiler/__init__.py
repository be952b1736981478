"""`torch.compile(backend="singa")`. AOTAutograd makes the graphs, and each becomes a `Program`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule

from torch_singa._compiler import folding, traced
from torch_singa._compiler.program import Program

_FIRST_SAVED = "singa_first_saved"


def backend(module: GraphModule, example_inputs: Sequence[Any], **inductor_settings: object) -> Callable[..., Any]:
    """`mode` and `options` are taken and unused, so that a script need change only the backend's name."""
    for value in example_inputs:
        if isinstance(value, torch.Tensor) and value.device.type not in ("singa", "cpu", "meta"):
            raise RuntimeError(
                f"torch.compile(backend='singa') takes singa and CPU tensors, and got one on {value.device}."
                " Move the model and its inputs to singa: model.to('singa')."
            )
    compiler = aot_autograd(
        fw_compiler=_for_training,
        bw_compiler=functools.partial(_for_training),  # an object of its own, because Dynamo marks it
        inference_compiler=_for_inference,
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    return compiler(module, example_inputs)


def _partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
    """Saves what eager would. What to recompute is for the scheduler to say, which sees the whole step."""
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    forward.meta[_FIRST_SAVED] = num_fwd_outputs
    return forward, backward


def _for_training(module: GraphModule, _inputs: Sequence[Any]) -> Program:
    return Program.of(module, module.meta.get(_FIRST_SAVED))


def _for_inference(module: GraphModule, _inputs: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
    context = torch._guards.TracingContext.try_get()
    # Only on the device is every write to a weight seen.
    if not (context and context.fw_metadata and traced.uses_device(module.graph)):
        return Program.of(module)
    return folding.fold(module, context.fw_metadata.static_input_indices)
