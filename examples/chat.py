"""Chats with SmolLM2, whose weights torchao has quantized to 8 bits: python examples/chat.py"""

from typing import Any

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_singa  # noqa: F401


class Chat:
    def __init__(self, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", device: str = "singa") -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        quantize_(self.model, Int8WeightOnlyConfig())
        self.model.to(device)
        self.messages: list[dict[str, str]] = []

    def reply(self, text: str, most_tokens: int = 200) -> str:
        self.messages.append({"role": "user", "content": text})
        options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
        prompt = self.tokenizer.apply_chat_template(self.messages, **options).to(self.model.device)
        tokens = self.model.generate(**prompt, max_new_tokens=most_tokens, do_sample=False)
        answer = str(self.tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
        self.messages.append({"role": "assistant", "content": answer})
        return answer


if __name__ == "__main__":
    chat = Chat()
    try:
        while True:
            print(chat.reply(input("> ")))
    except (EOFError, KeyboardInterrupt):
        print()
