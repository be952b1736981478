"""Trains one step of each architecture family in timm, torchvision and transformers, and ranks the fallbacks.

    python -m torch_singa_benchmarks.survey [part of a name ...] [--check] [--json FILE]

A family is left out if its cut-down model cannot be built, or cannot be trained on the CPU either.
"""

import argparse
import collections
import copy
import json
import multiprocessing
import os
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_singa import _device
from torch_singa_benchmarks.survey_models import FAMILIES, Example

# The share of the gradients' norm by which they may differ from the CPU's.
TOLERANCE = 1e-2


def _backward(example: Example, device: str) -> list[Tensor]:
    """Returns the parameters that got a gradient."""
    arguments, options = tree_map_only(Tensor, lambda x: x.to(device), (example.arguments, example.options))
    results = example.model.to(device)(*arguments, **options)
    loss = getattr(results, "loss", None)
    if loss is None:
        loss = sum(x.square().mean() for x in tree_leaves(results) if isinstance(x, Tensor) and x.requires_grad)
    torch.as_tensor(loss).backward()
    return [parameter for parameter in example.model.parameters() if parameter.grad is not None]


def _train(example: Example, device: str) -> None:
    example.model.train()
    parameters = _backward(example, device)
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    torch.optim.SGD(parameters, lr=1e-3).step()
    _device.synchronize()


def _difference(example: Example) -> float:
    """Between the two devices' gradients, in evaluation mode, so that nothing is drawn at random."""
    example.model.eval()
    exact, ours = (
        torch.cat([torch.as_tensor(p.grad).cpu().flatten() for p in _backward(copy.deepcopy(example), device)])
        for device in ("cpu", "singa")
    )
    return float((ours - exact).norm() / exact.norm())


def _describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:160]


def outcome(name: str, check: bool) -> dict[str, Any]:
    """Has one of the keys `left_out`, `error` and `fallbacks`."""
    torch.manual_seed(0)
    try:
        example = FAMILIES[name]()
    except Exception as error:
        return {"left_out": _describe(error)}
    try:
        if check and "detection" not in name and (difference := _difference(example)) > TOLERANCE:
            return {"error": f"its gradients differ from the CPU's by {difference:.1e} of their norm"}
        _device.reset_stats()
        _train(example, "singa")
    except Exception as error:
        try:
            _train(FAMILIES[name](), "cpu")
        except Exception as on_cpu:
            return {"left_out": _describe(on_cpu)}
        return {"error": _describe(error)}
    return {"fallbacks": _device.stats()["fallbacks"]}


def _send_outcome(name: str, check: bool, pipe: Connection) -> None:
    pipe.send(outcome(name, check))


def _outcome_apart(name: str, check: bool, seconds: float) -> dict[str, Any]:
    """In a process of its own, so that a crash or a long step costs only that family."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_send_outcome, args=(name, check, theirs))
    child.start()
    theirs.close()
    try:
        return dict(ours.recv()) if ours.poll(seconds) else {"error": f"it took more than {seconds:g} s"}
    except EOFError:
        return {"error": "its process crashed"}
    finally:
        child.kill()
        child.join()


def summary(outcomes: dict[str, dict[str, Any]]) -> str:
    tried = {name: found for name, found in outcomes.items() if "left_out" not in found}
    families = collections.Counter(op for found in tried.values() for op in found.get("fallbacks", ()))
    calls = sum((collections.Counter(found.get("fallbacks", {})) for found in tried.values()), collections.Counter())
    clean = sum(found.get("fallbacks") == {} for found in tried.values())
    return "\n".join(
        [
            "| fallback | families | calls |\n|---|--:|--:|",
            *(f"| `{op}` | {count} | {calls[op]} |" for op, count in families.most_common()),
            f"\n{clean} of {len(tried)} families ({clean / max(1, len(tried)):.1%}) train with no fallback,"
            f" and {sum('error' in found for found in tried.values())} fail."
            f" {len(outcomes) - len(tried)} more are left out.",
        ]
    )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("filters", nargs="*", help="part of a family's name, such as timm/ or llama; all by default")
    parser.add_argument("--check", action="store_true", help="also compare the gradients with the CPU's")
    parser.add_argument("--seconds", type=float, default=120, help="the most that one family may take")
    parser.add_argument("--json", type=Path, help="write each family's outcome to this file")
    options = parser.parse_args(argv)
    names = [name for name in FAMILIES if not options.filters or any(text in name for text in options.filters)]
    if not names:
        parser.error(f"no family has any of these in its name: {', '.join(options.filters)}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    outcomes = {}
    for name in names:
        found = outcomes[name] = _outcome_apart(name, options.check, options.seconds)
        if found.get("fallbacks") != {}:
            print(name, *(f"{key}: {value}" for key, value in found.items()), flush=True)
        if options.json:
            options.json.write_text(json.dumps(outcomes, indent=1) + "\n")
    print(summary(outcomes))
    return any("error" in found for found in outcomes.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
