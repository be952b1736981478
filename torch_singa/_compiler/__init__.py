"""`torch.compile(backend="singa")`. AOTAutograd makes the graphs, and each becomes a `Program`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import Graph, GraphModule

from torch_singa._compiler import constant_folding, direct, in_place, traced
from torch_singa._compiler.program import Backward, Program

_FIRST_SAVED = "singa_first_saved"


def backend(module: GraphModule, example_inputs: Sequence[Any], **inductor_settings: object) -> Callable[..., Any]:
    """`mode` and `options` are accepted and ignored, so that a script need change only the backend's name."""
    for value in example_inputs:
        if isinstance(value, torch.Tensor) and value.device.type not in ("singa", "cpu", "meta"):
            raise RuntimeError(
                f"torch.compile(backend='singa') takes singa and CPU tensors, and got one on {value.device}."
                " Move the model and its inputs to singa: model.to('singa')."
            )
    graphs_and_metadata: list[Any] = []  # for training: the forward graph, the backward one, and their metadata

    def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        """Saves what eager would. What to recompute is for the scheduler to say, which sees the whole step."""
        _save_no_aliases(joint.graph)
        graphs_and_metadata[:] = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
        graphs_and_metadata[0].meta[_FIRST_SAVED] = num_fwd_outputs
        return tuple(graphs_and_metadata)

    def for_forward(forward: GraphModule, _inputs: Sequence[Any]) -> Program:
        context = torch._guards.TracingContext.try_get()
        graphs_and_metadata.append(metadata := context.fw_metadata if context else None)
        if metadata:
            metadata.bw_donated_idxs = []  # backward overwrites nothing that is still held, so it may run twice
        return Program.of(forward, forward.meta.get(_FIRST_SAVED))

    compiled = aot_autograd(
        fw_compiler=for_forward,
        bw_compiler=lambda backward, _inputs: Backward.of(backward),
        inference_compiler=_for_inference,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    if graphs_and_metadata and graphs_and_metadata[-1] and direct.applies(example_inputs, *graphs_and_metadata):
        return direct.join(*graphs_and_metadata)
    return compiled


def _save_no_aliases(graph: Graph) -> None:
    """Saves the source of a detached or transposed tensor instead, which spares making the alias at every call."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.t.default):
        for user in list(node.users) if node.all_input_nodes[0].op == "placeholder" else ():
            if user.meta.get("partitioner_tag") == "is_backward" and user.op != "output":
                with graph.inserting_before(user):
                    again = graph.node_copy(node)
                again.meta["partitioner_tag"] = "is_backward"
                user.replace_input_with(node, again)


def _for_inference(module: GraphModule, _inputs: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
    context = torch._guards.TracingContext.try_get()
    # Only on the device is every write to a weight seen.
    if not (context and context.fw_metadata and traced.uses_device(module.graph)):
        return Program.of(module)
    in_place.write_in_place(module.graph)
    return constant_folding.fold_constants(module, context.fw_metadata.static_input_indices)
