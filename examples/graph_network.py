"""A PyTorch Geometric network finds the communities of Zachary's karate club, given one member of each."""

import torch
from torch import Tensor, nn
from torch_geometric.datasets import KarateClub
from torch_geometric.nn import GCNConv

import torch_singa  # noqa: F401


class Network(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = GCNConv(features, 16), GCNConv(16, classes)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return self.second(self.first(x, edges).relu(), edges)


def train(device: str = "singa", steps: int = 100) -> float:
    """The accuracy on the members whose community was not given."""
    torch.manual_seed(0)
    club = KarateClub()
    graph, model = club[0].to(device), Network(club.num_features, club.num_classes).to(device)
    given, optimizer = graph.train_mask, torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(graph.x, graph.edge_index)[given], graph.y[given]).backward()
        optimizer.step()
    return (model(graph.x, graph.edge_index).argmax(1) == graph.y)[~given].float().mean().item()


if __name__ == "__main__":
    print(f"accuracy: {train():.1%}")
