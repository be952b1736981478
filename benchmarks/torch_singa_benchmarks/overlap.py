"""Shows how much of the kernels' time hides behind Python's.

On the CPU, each program runs in turns with and without `overlap`. Without it, the time until the read is Python's, and
the read's is the kernels'. On the GPU engine, it shows how early in a GPT-2 step the first kernel is launched.
"""

import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import nn

from torch_singa import _device, _engine, _settings
from torch_singa._extension import native

TURNS, STEPS_PER_TURN = 15, 6
Step = Callable[[], torch.Tensor]


def llama(width: int) -> Step:
    """Inference on 16 tokens."""
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=12, num_attention_heads=4
    )
    model, ids = transformers.LlamaModel(config).eval().to("singa"), torch.randint(512, (1, 16)).to("singa")
    return torch.no_grad()(lambda: model(ids, use_cache=False).last_hidden_state.sum())


def encoder(width: int) -> Step:
    """A training step on 64 tokens, without the optimizer."""
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 12).to("singa"), torch.randn(4, 16, width).to("singa")

    def step() -> torch.Tensor:
        model.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    return step


PROGRAMS = [(llama, 64), (llama, 128), (llama, 192), (llama, 256), (encoder, 32), (encoder, 64), (encoder, 128)]


def timed(step: Step) -> tuple[float, float]:
    """The medians of the milliseconds until the read, and of those in it."""
    times = []
    for _ in range(STEPS_PER_TURN):
        start = time.perf_counter()
        result = step()
        recorded = time.perf_counter()
        result.item()
        times.append((1e3 * (recorded - start), 1e3 * (time.perf_counter() - recorded)))
    return statistics.median(first for first, _ in times), statistics.median(second for _, second in times)


def show_cpu() -> None:
    print(f"{'program':16}{'Python ms':>10}{'kernels ms':>12}{'overlapped ms':>15}  share of their sum")
    for make, width in PROGRAMS:
        step, turns = make(width), []
        for _ in range(TURNS):
            with _settings.config(disable="overlap"):
                python, kernels = timed(step)
            turns.append((python, kernels, sum(timed(step))))
        python, kernels, wall = map(statistics.median, zip(*turns, strict=True))
        low, share, high = statistics.quantiles(whole / (first + second) for first, second, whole in turns)
        print(
            f"{f'{make.__name__} {width}':16}{python:10.2f}{kernels:12.2f}{wall:15.2f}"
            f"  {share:.2f} (quartiles {low:.2f} and {high:.2f})"
        )


def show_gpu() -> None:
    """The model has GPT-2's twelve layers, and is narrow enough for the interpreter. Ops are the clock."""
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).to("singa"), torch.randint(64, (1, 8)).to("singa")
    optimizer = torch.optim.AdamW(model.parameters())
    _device.synchronize()
    _device.reset_stats()
    launches = native.launches_started()
    ops_until_launch: list[int] = []

    def note_launch(*_: object) -> None:
        if not ops_until_launch and native.launches_started() > launches:
            ops_until_launch.append(_device.stats()["ops_recorded"])

    with nn.modules.module.register_module_forward_hook(note_launch):
        model(ids, labels=ids).loss.backward()
    optimizer.step()
    total = _device.stats()["ops_recorded"]
    first = min(ops_until_launch, default=total)
    print(f"The first launch came within {first} of the step's {total} ops, which is {first / total:.1%}.")


if __name__ == "__main__":
    show_cpu() if _engine.name == "cpu" else show_gpu()
