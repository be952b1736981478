"""Fine-tunes a pretrained BERT to tell which package a docstring is from."""

import random

import docstrings
import torch
from tqdm import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torch_singa  # noqa: F401

BATCH, TOKENS = 16, 48


def fine_tune(name: str = "google-bert/bert-base-uncased", steps: int = 100, rate: float = 5e-5) -> float:
    """The accuracy on held-out docstrings."""
    torch.manual_seed(0)
    training, testing = docstrings.load()
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(docstrings.PACKAGES)).to("singa")

    def batch_of(rows: list[docstrings.Row]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*rows, strict=True)
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
        return {**tokens.to("singa"), "labels": torch.tensor(labels, device="singa")}

    optimizer, chooser = torch.optim.AdamW(model.train().parameters(), lr=rate), random.Random(0)
    for _ in (progress := trange(steps)):
        optimizer.zero_grad()
        loss = model(**batch_of(chooser.sample(training, BATCH))).loss
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=loss.item())

    with torch.no_grad():
        batch = batch_of(testing)
        return (model.eval()(**batch).logits.argmax(1) == batch["labels"]).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy: {fine_tune():.1%}")
