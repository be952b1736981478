"""Continues a prompt with GPT-2: python examples/generate_text.py "Once upon a time" """

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_singa  # noqa: F401


def continuation(prompt: str, name: str = "openai-community/gpt2", device: str = "singa", sample: bool = True) -> str:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).to(device)
    tokens = tokenizer(prompt, return_tensors="pt").to(device)
    written = model.generate(**tokens, max_new_tokens=25, do_sample=sample, pad_token_id=tokenizer.eos_token_id)
    return str(tokenizer.decode(written[0]))


if __name__ == "__main__":
    torch.manual_seed(0)
    print(continuation(" ".join(sys.argv[1:]) or "The best way to learn a language is"))
