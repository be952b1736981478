"""Counts the plans that changing sizes need, in decoding and in training, and times what a new length costs."""

import random
import statistics
import time
from typing import Any

import torch
import transformers

from torch_singa import _device

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_TOKENS, LATER_TOKENS = 4, 200
LENGTHS = range(16, 116)


def decode() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    prompt = tokenizer("The history of the bicycle begins", return_tensors="pt").to("singa")
    marks: list[tuple[int, float]] = []

    def mark(*_: object) -> None:
        marks.append((_device.stats()["plan_misses"], time.perf_counter()))

    count = FIRST_TOKENS + LATER_TOKENS
    with model.to("singa").register_forward_pre_hook(mark):
        model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    mark()
    (misses, start), (all_misses, end) = marks[FIRST_TOKENS], marks[-1]
    print(
        f"decoding: {all_misses - misses} plan misses in the {LATER_TOKENS} tokens after the first {FIRST_TOKENS},"
        f" at {LATER_TOKENS / (end - start):.1f} tokens a second"
    )


def train(width: int, batch: int) -> None:
    """Counts the misses of one pass over the lengths. In a second pass each batch runs twice, as new and as seen."""
    config = transformers.GPT2Config(vocab_size=1000, n_embd=width, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to("singa")
    optimizer = torch.optim.AdamW(model.parameters())

    def seconds(length: int) -> float:
        ids = torch.randint(config.vocab_size, (batch, length))
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(ids.to("singa"), labels=ids.to("singa"), use_cache=False).loss
        loss.backward()
        optimizer.step()
        loss.item()
        return time.perf_counter() - start

    _device.empty_cache()
    _device.reset_stats()
    lengths = random.Random(0).sample(LENGTHS, len(LENGTHS))
    for length in lengths:
        seconds(length)
    misses = _device.stats()["plan_misses"]
    _device.empty_cache()
    pairs = [(seconds(length), seconds(length)) for length in lengths]
    new, seen = map(sum, zip(*pairs, strict=True))
    print(
        f"training, width {width}, batch {batch}: {misses} plan misses in {len(LENGTHS)} lengths;"
        f" new lengths take {new / seen:.3f} of the time of seen ones"
        f" (median {statistics.median(a / b for a, b in pairs):.3f}), at {1e3 * seen / len(pairs):.1f} ms a step"
    )


if __name__ == "__main__":
    for width, batch in ((64, 4), (128, 8), (256, 8)):
        train(width, batch)
    decode()
