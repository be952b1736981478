"""Library models that no kernel or pass was tuned on, and text generation with a pretrained one."""

from collections.abc import Callable
from functools import partial

import timm
import torch
import transformers

from torch_singa_benchmarks.workloads import Setup, Step, classifier, language_model


def _timm(name: str, setup: Setup) -> Step:
    return classifier(setup, timm.create_model(name, num_classes=10), (8, 3, 224, 224))


def opt(setup: Setup) -> Step:
    config = transformers.OPTConfig(vocab_size=8000, num_hidden_layers=3, dropout=0.0, use_cache=False)
    return language_model(setup, transformers.OPTForCausalLM(config), (4, 128))


def qwen2(setup: Setup) -> Step:
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.Qwen2Config.from_dict(
        {"vocab_size": 8000, "num_hidden_layers": 4, "use_cache": False} | sizes
    )
    return language_model(setup, transformers.Qwen2ForCausalLM(config), (4, 128))


def gpt2_generate(setup: Setup) -> Step:
    """32 greedy tokens from `openai-community/gpt2`, which is downloaded. `generate` is never compiled."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    setup.place(model)
    prompt = tokenizer("The best way to keep a long program fast is to", return_tensors="pt").to(setup.device)
    options = {"max_new_tokens": 32, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    return lambda: str(tokenizer.decode(torch.as_tensor(model.generate(**prompt, **options))[0].tolist()))


OTHER_MODELS: dict[str, Callable[[Setup], Step]] = {
    **{name: partial(_timm, name) for name in ("densenet121", "regnety_008", "deit_small_patch16_224")},
    **{builder.__name__: builder for builder in (opt, qwen2, gpt2_generate)},
}
