"""A model of a step on an H100, which needs no GPU. It is not a measurement.

Whole programs run at full size over a driver that only logs, with no kernel compiled or run. The counts are exact. The
host's time is this machine's, as processor time, and the GPU's is worked out from the rates in gpu_timeline.py.
"""

import argparse
import ctypes
import importlib.util
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WARM_STEPS = 3  # a kernel that is compiled after these is late
_DEVICE = "singa"
_GENERATE_FROM = 1 << 16  # as on a GPU
_PROMPT, _LONGEST_CACHE = 128, 600

Step = Callable[[], object]


def _materialized(make: Callable[[], nn.Module], dtype: torch.dtype = torch.float32) -> Any:
    """No weight is ever read, so none is drawn."""
    with torch.device("meta"):
        model: Any = make().to(dtype)
    model.to_empty(device=_DEVICE)
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.zero_()
    torch.get_device_module(_DEVICE).synchronize()
    return model


def _training(optimizer: torch.optim.Optimizer, loss_of: Callable[..., Tensor], *batches: tuple[Tensor, ...]) -> Step:
    """The batches are pinned, as a DataLoader with `pin_memory=True` gives them."""
    pinned = itertools.cycle([[tensor.pin_memory() for tensor in batch] for batch in batches])

    def step() -> float:
        batch = [tensor.to(_DEVICE, non_blocking=True) for tensor in next(pinned)]
        optimizer.zero_grad()
        with torch.autocast(_DEVICE, torch.bfloat16):
            loss = loss_of(*batch)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.item()

    return step


def resnet50() -> Step:
    import torchvision

    model = _materialized(torchvision.models.resnet50)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-5)
    batch = torch.zeros(128, 3, 224, 224), torch.zeros(128, dtype=torch.int64)
    return _training(optimizer, lambda images, labels: F.cross_entropy(model(images), labels), batch)


def _gpt2_on(lengths: list[int]) -> Step:
    import transformers

    # With use_cache=False, transformers would add a read of its own to each step, to look for packed sequences.
    config = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    model = _materialized(lambda: transformers.GPT2LMHeadModel(config))
    batches = [(torch.zeros(8, length, dtype=torch.int64),) for length in lengths]
    return _training(torch.optim.AdamW(model.parameters()), lambda ids: model(input_ids=ids, labels=ids).loss, *batches)


def gpt2() -> Step:
    return _gpt2_on([1024])


def _changing_lengths(least: int, most: int) -> list[int]:
    return torch.randint(least, most + 1, (64,), generator=torch.Generator().manual_seed(0)).tolist()


def gpt2_lengths() -> Step:
    return _gpt2_on(_changing_lengths(128, 1024))


def lstm_lengths() -> Step:
    model = _materialized(
        lambda: nn.ModuleList([nn.Embedding(10000, 512), nn.LSTM(512, 512, 2), nn.Linear(512, 10000)])
    )

    def loss_of(words: Tensor) -> Tensor:
        # In 16 bits an LSTM goes step by step, so its graph, and not only its sizes, would change with the length.
        with torch.autocast(_DEVICE, enabled=False):
            states = model[1](model[0](words[:-1]))[0]
        return F.cross_entropy(model[2](states).flatten(0, 1), words[1:].flatten())

    batches = [(torch.zeros(length, 64, dtype=torch.int64),) for length in _changing_lengths(20, 100)]
    return _training(torch.optim.Adam(model.parameters()), loss_of, *batches)


def decode() -> Step:
    """GPT-2 in bfloat16. The first step reads a prompt, and each later one a token."""
    import transformers

    model = _materialized(lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()), torch.bfloat16).eval()
    cache = transformers.DynamicCache()
    tokens = torch.zeros(1, _PROMPT, dtype=torch.int64, device=_DEVICE)

    @torch.no_grad()
    def step() -> object:
        nonlocal tokens
        tokens = model(input_ids=tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        return tokens.item()

    return step


# With the number of steps after the warm ones.
PROGRAMS: dict[str, tuple[Callable[[], Step], int]] = {
    "resnet50": (resnet50, 9),
    "gpt2": (gpt2, 9),
    "decode": (decode, _LONGEST_CACHE - _PROMPT),
    "gpt2_lengths": (gpt2_lengths, 21),
    "lstm_lengths": (lstm_lengths, 21),
}


def _start_logging_driver() -> ctypes.CDLL:
    if "torch_singa" in sys.modules:
        raise RuntimeError("The model chooses the engine, so it must run before torch_singa is imported.")
    package = importlib.util.find_spec("torch_singa")
    path = Path(package.origin if package and package.origin else "").with_name("libsinga_emulator.so")
    if not path.exists():
        raise SystemExit("The model needs a build with the GPU engine; see docs/gpu.md.")
    driver = ctypes.CDLL(str(path))
    ctypes.c_bool.in_dll(driver, "singa_logs_only").value = True
    driver.singa_take_calls.restype = ctypes.POINTER(ctypes.c_int64 * 4)
    os.environ.update(SINGA_ENGINE="interpreter", TRITON_INTERPRET="1", SINGA_VERIFY="0")
    os.environ["SINGA_GENERATE_FROM"] = str(_GENERATE_FROM)
    importlib.import_module("torch_singa")
    return driver


def _task_of(description: dict[str, Any]) -> Any:
    """Python knows the attributes only of the ops that it lowers, and the model needs no others."""
    from torch_singa._gpu import tasks
    from torch_singa_triton.ir import attributes

    is_known = hasattr(attributes, description["attribute_type"] or "")
    return tasks.read(description if is_known else description | {"attribute_type": None})


def _model_next(step: Step, driver: ctypes.CDLL, with_tasks: bool) -> dict[str, float]:
    from torch_singa._extension import native
    from torch_singa_benchmarks.gpu_timeline import Call, Kind, Rates, Work, model_step

    count = ctypes.c_int64()
    driver.singa_take_calls(ctypes.byref(count))
    native.take_task_log(True)
    first_launch, start = native.launches_started(), time.process_time_ns()
    step()
    seconds = (time.process_time_ns() - start) / 1e9
    logged = driver.singa_take_calls(ctypes.byref(count))[: count.value]
    calls = [Call(Kind(kind), (moment - start) / 1e9, stream, amount) for kind, moment, stream, amount in logged]
    work = [Work(_task_of(task), at - first_launch, scratch) for task, at, scratch in native.take_task_log(False)]
    if with_tasks:
        print(*(each.described(Rates()) for each in work), sep="\n")
    return model_step(calls, work, seconds, Rates())


def model(name: str, driver: ctypes.CDLL, steps: int | None, with_tasks: bool) -> dict[str, float]:
    """The figures of the step whose modelled time is the median, but the most waits of any."""
    from torch_singa import _engine

    device = torch.get_device_module(_DEVICE)
    device.empty_cache()
    device.reset_peak_memory_stats()
    _engine.tuner.cache_clear()  # so that no kernel is left from another program
    make, usual_steps = PROGRAMS[name]
    step, built = make(), _engine.tuner().library.binaries
    for _ in range(WARM_STEPS):
        step()
    early = len(built)
    found = [_model_next(step, driver, with_tasks and number == 0) for number in range(steps or usual_steps)]
    median = statistics.median_low(each["modelled_ms"] for each in found)
    return next(each for each in found if each["modelled_ms"] == median) | {
        "waits": max(each["waits"] for each in found),
        "kernels": early,
        "late_compiles": len(built) - early,
        "peak_gib": device.max_memory_allocated() / 2**30,
        "reserved_gib": device.max_memory_reserved() / 2**30,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_singa_benchmarks.gpu_model", description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"of {', '.join(PROGRAMS)}; by default, all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write the figures")
    parser.add_argument("--steps", type=int, help=f"how many to model, after the first {WARM_STEPS}")
    parser.add_argument("--tasks", action="store_true", help="also list the tasks of one step")
    options = parser.parse_args(arguments)
    if unknown := set(options.programs) - set(PROGRAMS):
        parser.error(f"there is no program {unknown.pop()}")
    if options.steps is not None and not 0 < options.steps <= 1024 - _PROMPT - WARM_STEPS:
        parser.error(f"--steps must be from 1 to {1024 - _PROMPT - WARM_STEPS}")
    driver = _start_logging_driver()
    torch.set_num_threads(1)  # idle threads would add to the processor time
    results = {name: model(name, driver, options.steps, options.tasks) for name in options.programs or PROGRAMS}
    print(f"{'a model of an H100':18}", *(f"{name:>13}" for name in results))
    for figure in next(iter(results.values())):
        print(f"{figure:18}", *(f"{round(each[figure], 2):13}" for each in results.values()))
    if options.json:
        from torch_singa_benchmarks.gpu_timeline import Rates

        options.json.write_text(json.dumps(results | {"rates": Rates()._asdict()}, indent=1) + "\n")


if __name__ == "__main__":
    main()
