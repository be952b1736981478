"""Trains a bidirectional LSTM, on packed sequences of words, to tell which package a docstring is from."""

import random
import re

import docstrings
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

import torch_singa  # noqa: F401

BATCH, WIDTH, WORDS = 32, 64, 40


class Classifier(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(vocabulary, WIDTH), nn.Dropout(0.4))
        self.lstm = nn.LSTM(WIDTH, WIDTH, bidirectional=True)
        self.head = nn.Linear(2 * WIDTH, len(docstrings.PACKAGES))

    def forward(self, texts: list[Tensor]) -> Tensor:
        vectors = self.embed(rnn.pad_sequence(texts).to("singa"))
        packed = rnn.pack_padded_sequence(vectors, [len(text) for text in texts], enforce_sorted=False)
        states, _ = rnn.pad_packed_sequence(self.lstm(packed)[0], padding_value=-1)
        return self.head(states.amax(0))


def train(steps: int = 300) -> float:
    """The accuracy on held-out docstrings."""
    torch.manual_seed(0)
    numbers: dict[str, int] = {}

    def encode(text: str) -> Tensor:
        return torch.tensor(
            [numbers.setdefault(word, len(numbers)) for word in re.findall(r"\w+", text.lower())[:WORDS]]
        )

    training, testing = ([(encode(text), label) for text, label in rows] for rows in docstrings.load())
    model, chooser = Classifier(len(numbers)).to("singa"), random.Random(0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        texts, labels = zip(*chooser.sample(training, BATCH), strict=True)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(list(texts)), torch.tensor(labels, device="singa")).backward()
        optimizer.step()

    texts, labels = zip(*testing, strict=True)
    with torch.no_grad():
        return (model.eval()(list(texts)).argmax(1).cpu() == torch.tensor(labels)).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy: {train():.1%}")
