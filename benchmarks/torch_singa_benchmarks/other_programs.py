"""Training steps from ten fields that nothing was tuned on. Eager and singa take turns in one process."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import torch_singa  # noqa: F401
from torch_singa_benchmarks.workloads import Setup, Step, classifier


def _mlp(*widths: int) -> nn.Sequential:
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def _train(setup: Setup, model: nn.Module, loss: Callable[..., Tensor], *data: Tensor) -> Step:
    setup.place(model)
    return setup.train(model, lambda: loss(*(part.to(setup.device) for part in data)), torch.optim.Adam)


def radiance_field(setup: Setup) -> Step:
    model = _mlp(48, 128, 128, 128, 4)

    def loss(points: Tensor, colours: Tensor) -> Tensor:
        angles = (points[..., None] * 2.0 ** torch.arange(8, device=points.device)).flatten(-2)
        out = model(torch.cat([angles.sin(), angles.cos()], -1))
        depth = F.softplus(out[..., 0]) / 16
        weights = (1 - (-depth).exp()) * (depth - depth.cumsum(1)).exp()
        return F.mse_loss((weights[..., None] * out[..., 1:].sigmoid()).sum(1), colours)

    return _train(setup, model, loss, torch.rand(512, 64, 3), torch.rand(512, 3))


def autoencoder(setup: Setup) -> Step:
    down = [m for a, b in [(3, 32), (32, 64), (64, 128)] for m in (nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU())]
    up = [m for a, b in [(128, 64), (64, 32), (32, 3)] for m in (nn.ConvTranspose2d(a, b, 4, 2, 1), nn.Tanh())]
    model = nn.Sequential(*down, *up)
    return _train(setup, model, lambda x: F.l1_loss(model(x), x), torch.rand(32, 3, 64, 64))


def super_resolution(setup: Setup) -> Step:
    body = [m for _ in range(5) for m in (nn.Conv2d(48, 48, 3, padding=1), nn.GroupNorm(8, 48), nn.PReLU())]
    model = nn.Sequential(nn.Conv2d(3, 48, 3, padding=1), *body, nn.PixelShuffle(4))
    data = torch.rand(8, 3, 48, 48), torch.rand(8, 3, 192, 192)
    return _train(setup, model, lambda x, y: F.smooth_l1_loss(model(x), y), *data)


def translation(setup: Setup) -> Step:
    sizes = {"d_model": 256, "d_ff": 1024, "num_layers": 2, "vocab_size": 8000, "dropout_rate": 0.0}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config.from_dict(sizes | {"decoder_start_token_id": 0})
    )
    return _train(setup, model, lambda x, y: model(x, labels=y).loss, *torch.randint(8000, (2, 16, 48)))


def forecasting(setup: Setup) -> Step:
    layers = [m for d in range(6) for m in (nn.Conv1d(64, 64, 3, dilation=2**d), nn.BatchNorm1d(64), nn.ReLU())]
    model = nn.Sequential(nn.Conv1d(8, 64, 1), *layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10))
    return classifier(setup, model, (32, 8, 512))


def point_clouds(setup: Setup) -> Step:
    model = nn.ModuleList([_mlp(6, 64, 64), _mlp(64, 256, 10)])

    def loss(points: Tensor, labels: Tensor) -> Tensor:
        distances = (points[:, :, None] - points[:, None]).square().sum(-1)
        nearest = distances.topk(16, largest=False).indices
        around = points[torch.arange(len(points), device=points.device)[:, None, None], nearest]
        edges = torch.cat([around - points[:, :, None], around], -1)
        return F.cross_entropy(model[1](model[0](edges).amax(2)).mean(1), labels)

    return _train(setup, model, loss, torch.rand(8, 512, 3), torch.randint(10, (8,)))


def contrastive(setup: Setup) -> Step:
    model = nn.ModuleList([_mlp(384, 512, 128), _mlp(256, 512, 128)])

    def loss(left: Tensor, right: Tensor) -> Tensor:
        scores = F.normalize(model[0](left)) @ F.normalize(model[1](right)).T * 20
        labels = torch.arange(len(scores), device=scores.device)
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)

    return _train(setup, model, loss, torch.randn(2048, 384), torch.randn(2048, 256))


def normalizing_flow(setup: Setup) -> Step:
    model = nn.ModuleList(_mlp(16, 128, 128, 32) for _ in range(8))

    def loss(x: Tensor) -> Tensor:
        total = x.new_zeros(len(x))
        for layer in model:
            kept, moved = x.chunk(2, 1)
            scale, shift = layer(kept).chunk(2, 1)
            x, total = torch.cat([moved * scale.tanh().exp() + shift, kept], 1), total + scale.tanh().sum(1)
        return (x.square().sum(1) / 2 - total).mean()

    return _train(setup, model, loss, torch.randn(1024, 32))


def knowledge_graph(setup: Setup) -> Step:
    model = nn.ModuleList([nn.Embedding(40_000, 128), nn.Embedding(200, 128)])

    def loss(heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        distances = ((model[0](heads) + model[1](relations))[:, None] - model[0](tails)).norm(dim=-1)
        return F.relu(1 + distances[:, :1] - distances[:, 1:]).mean()

    data = torch.randint(40_000, (1024,)), torch.randint(200, (1024,)), torch.randint(40_000, (1024, 33))
    return _train(setup, model, loss, *data)


def neural_ode(setup: Setup) -> Step:
    model = _mlp(16, 64, 16)

    def loss(x: Tensor, target: Tensor) -> Tensor:
        for _ in range(20):
            x = x + model(x + model(x) / 40) / 20
        return F.mse_loss(x, target)

    return _train(setup, model, loss, *torch.randn(2, 256, 16))


_FIRST = (radiance_field, autoencoder, super_resolution, translation, forecasting)
_SECOND = (point_clouds, contrastive, normalizing_flow, knowledge_graph, neural_ode)
PROGRAMS = {program.__name__: program for program in (*_FIRST, *_SECOND)}


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), help=f"of: {', '.join(PROGRAMS)}")
    parser.add_argument("--seconds", type=float, default=3.0, help="the least time for which each program is timed")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"there is no program named {min(unknown)!r}")
    device, ratios = torch.get_device_module("singa"), []
    print("| program | against eager | fallbacks |\n| --- | --: | --- |")
    for name in options.names:
        steps = []
        for runner in ("eager", "singa"):
            torch.manual_seed(0)
            steps.append(PROGRAMS[name](Setup(runner, False)))
        device.reset_stats()
        expected, actual = ([step(), step()] for step in steps)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
        turns: list[float] = []
        start = time.perf_counter()
        while len(turns) < 5 or time.perf_counter() - start < options.seconds:
            turns.append(_seconds(steps[0]) / _seconds(steps[1]))
        ratios.append(statistics.median(turns))
        print(f"| {name} | {ratios[-1]:.2f}x | {', '.join(device.stats()['fallbacks'])} |", flush=True)
    print(f"The geometric mean is {statistics.geometric_mean(ratios):.2f}x.")


if __name__ == "__main__":
    main()
