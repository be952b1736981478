"""Trains a restricted Boltzmann machine on handwritten digits by contrastive divergence, with no autograd."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor

import torch_singa  # noqa: F401

HIDDEN, BATCH, RATE, HELD_OUT = 128, 32, 0.2, 300


def train(epochs: int = 30) -> tuple[float, float]:
    """The share of held-out pixels that a pass through the hidden units gets wrong, before and after."""
    torch.manual_seed(0)
    images = torch.tensor(load_digits().data >= 8, dtype=torch.float32, device="singa")
    testing, training = images[:HELD_OUT], images[HELD_OUT:]
    weight = torch.randn(images.shape[1], HIDDEN, device="singa") * 0.01
    visible_bias, hidden_bias = weight.new_zeros(images.shape[1]), weight.new_zeros(HIDDEN)

    def hidden(pixels: Tensor) -> Tensor:
        return torch.sigmoid(pixels @ weight + hidden_bias)

    def visible(units: Tensor) -> Tensor:
        return torch.sigmoid(units.bernoulli() @ weight.T + visible_bias)

    def error() -> float:
        return (visible(hidden(testing)).round() != testing).float().mean().item()

    before = error()
    for _ in range(epochs):
        for seen in training[torch.randperm(len(training), device="singa")].split(BATCH):
            on_seen = hidden(seen)
            dreamt = visible(on_seen).bernoulli()
            on_dreamt = hidden(dreamt)
            weight += RATE * (seen.T @ on_seen - dreamt.T @ on_dreamt) / len(seen)
            visible_bias += RATE * (seen - dreamt).mean(0)
            hidden_bias += RATE * (on_seen - on_dreamt).mean(0)
    return before, error()


if __name__ == "__main__":
    print("wrong pixels: {:.1%} before, {:.1%} after".format(*train()))
