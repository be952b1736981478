"""Greedy generation with a pretrained Llama-type model, beside the CPU and, where it is installed, llama.cpp.

llama.cpp gets random weights of the same shapes. Its Python package and `gguf` must both be there.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from torch_singa_benchmarks.inference import SETTLING_SECONDS, installed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS = 8, 256, 32
# Each width's type in llama.cpp. The last two are torchao's, with float32 activations.
WIDTHS = {"float32": "F32", "bfloat16": "F16", "int8": "Q8_0", "int4": "Q4_0"}

Generate = Callable[[int, int], list[int]]  # takes the prompt's length, and how many tokens to write


def _in_torch(width: str, device: str, compiled: bool = False) -> Generate:
    is_quantized = width.startswith("int")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32" if is_quantized else width)
    if is_quantized:
        from torchao import quantization

        four_bits = torch.int4  # type: ignore[attr-defined]
        in_groups = quantization.IntxWeightOnlyConfig(four_bits, quantization.PerGroup(32))
        quantization.quantize_(model, in_groups if width == "int4" else quantization.Int8WeightOnlyConfig())
    model.to(device)
    cache = transformers.StaticCache(model.config, max_cache_len=LONG_PROMPT + NEW_TOKENS) if compiled else None
    if compiled:
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend="singa", dynamic=False)

    def generate(prompt: int, new: int) -> list[int]:
        ids = torch.arange(1000, 1000 + prompt, device=device)[None]
        if cache is not None:
            cache.reset()
        options = {"do_sample": False, "min_new_tokens": new, "max_new_tokens": new, "past_key_values": cache}
        return list(model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist())

    return generate


def _write_gguf(path: Path) -> None:
    import gguf

    config = transformers.AutoConfig.from_pretrained(MODEL)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), (torch.randn(weight.shape) / 50).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _in_llama_cpp(width: str, folder: Path) -> Generate:
    import llama_cpp

    _write_gguf(folder / "F32")
    if (kind := WIDTHS[width]) != "F32":
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        llama_cpp.llama_model_quantize(bytes(folder / "F32"), bytes(folder / kind), options)
    threads = torch.get_num_threads()
    model = llama_cpp.Llama(str(folder / kind), n_threads=threads, n_threads_batch=threads, verbose=False)

    def generate(prompt: int, new: int) -> list[int]:
        model.reset()
        for tokens in [range(prompt), *([token] for token in range(new - 1))]:
            model.eval(list(tokens))
        return []

    return generate


def _tokens_a_second(generate: Generate) -> tuple[float, float]:
    """In reading a long prompt, and in writing after a short one."""
    time.sleep(SETTLING_SECONDS)
    seconds = []
    for prompt, new in [(LONG_PROMPT, 1), (SHORT_PROMPT, 1), (SHORT_PROMPT, 1 + NEW_TOKENS)]:
        start = time.perf_counter()
        generate(prompt, new)
        seconds.append(time.perf_counter() - start)
    return LONG_PROMPT / seconds[0], NEW_TOKENS / (seconds[2] - seconds[1])


def measure(width: str, rounds: int) -> dict[str, Any]:
    """Each runner's median tokens a second. The runners take turns in this process."""
    runners = {"cpu float32": _in_torch("float32", "cpu"), "singa": _in_torch(width, "singa")}
    runners["singa compiled"] = _in_torch(width, "singa", compiled=True)
    with tempfile.TemporaryDirectory() as folder:
        if installed("llama_cpp", "gguf"):
            runners["llama.cpp"] = _in_llama_cpp(width, Path(folder))
        texts = {runner: generate(SHORT_PROMPT, 8) for runner, generate in runners.items()}
        for runner in ("singa", "singa compiled") if width == "float32" else ():
            assert texts[runner] == texts["cpu float32"], f"{runner} does not write the CPU's text"
        for generate in runners.values():
            _tokens_a_second(generate)
        turns = [{runner: _tokens_a_second(generate) for runner, generate in runners.items()} for _ in range(rounds)]
    medians = {
        part: {runner: statistics.median(turn[runner][i] for turn in turns) for runner in runners}
        for i, part in enumerate(["prompt", "writing"])
    }
    return {"name": width, **medians}


def widths() -> list[str]:
    return [width for width in WIDTHS if installed("torchao") or not width.startswith("int")]
