"""The format of the communication state, and how the states of one number of ranks serve another."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

VERSION = 1
COUNTERS = ("steps", "sent_bytes", "dense_bytes")

State = dict[str, Any]


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def check(state: object, mode: str) -> None:
    """Raises unless this is a state of the mode, from any rank."""
    if not isinstance(state, dict) or "version" not in state:
        raise ValueError("This is not a state from torch_singa_distributed.state_dict: it has no version.")
    if state["version"] != VERSION:
        raise ValueError(f"The state has version {state['version']!r}, and this release reads {VERSION}.")
    if state.get("mode") != mode:
        raise ValueError(f"The state was saved with mode {state.get('mode')!r}, and here that is {mode!r}.")
    for key in ("rank", "world_size", *COUNTERS):
        if not isinstance(state.get(key), int):
            raise ValueError(f"The state is damaged: its {key} is {state.get(key)!r}.")


def choose(given: State | list[State], mode: str, rank: int, size: int) -> list[State]:
    """The states that this rank starts from: its own if there is one, and else all of them, in the ranks' order."""
    states = list(given) if isinstance(given, (list, tuple)) else [given]
    if not states:
        raise ValueError("The list of states is empty.")
    for state in states:
        check(state, mode)
    if isinstance(given, dict):
        for key, own in (("rank", rank), ("world_size", size)):
            if given[key] != own:
                raise ValueError(
                    f"The state was saved with {key} {given[key]!r}, and here that is {own!r}."
                    " To resume from other ranks' states, give every rank a list of them."
                )
    for key in ("world_size", "steps"):
        if len(found := {state[key] for state in states}) > 1:
            raise ValueError(f"The states are not from one checkpoint: their {key} are {sorted(found)}.")
    by_rank = {state["rank"]: state for state in states}
    if len(by_rank) < len(states):
        raise ValueError("The list has the state of one rank twice.")
    if isinstance(given, dict) or len(states) == states[0]["world_size"] == size:
        return [by_rank[rank]]
    return [by_rank[saver] for saver in sorted(by_rank)]


def _blank(parameter: nn.Parameter) -> tuple[Tensor, Tensor]:
    """Zeros with the parameter's sizes and layout, and the same as a vector in the order of its memory."""
    tensor = torch.zeros_like(as_real(parameter.detach()), dtype=torch.float32, device="cpu")
    return tensor, tensor.as_strided((tensor.numel(),), (1,))


def save_vectors(vectors: Mapping[str, Tensor], parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    """Vectors in the order of each parameter's memory become tensors of its sizes, which any layout can load."""
    saved = {}
    for name in filter(vectors.__contains__, parameters):
        saved[name], vector = _blank(parameters[name])
        vector.copy_(vectors[name])
    return saved


def load_vectors(states: list[State], kind: str, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    """The mean over the states. The ranks' mean residual is what the model is still owed, so this loses none of it."""
    totals: dict[str, tuple[Tensor, Tensor]] = {}
    for state in states:
        if not isinstance(state.get(kind), dict):
            raise ValueError(f"The state is damaged: it has no {kind}.")
        for name, saved in state[kind].items():
            if name not in parameters:
                raise ValueError(f"The state has {kind} for {name!r}, which the model does not train.")
            if name not in totals:
                totals[name] = _blank(parameters[name])
            total = totals[name][0]
            if not isinstance(saved, Tensor) or saved.shape != total.shape:
                raise ValueError(f"The state's {kind} for {name!r} are not a tensor of sizes {list(total.shape)}.")
            total.add_(saved.detach().cpu())
    return {name: vector.div_(len(states)) for name, (_, vector) in totals.items()}
