"""A small transformer that predicts the next byte of a text, with its data and its optimizer."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

WIDTH, LAYERS, HEADS, CONTEXT = 48, 2, 2, 32
WARM_STEPS = 100
SYMBOLS = 128  # ASCII; any other byte counts as the last of them
PASSAGE, HELD_OUT = 2048, 10  # every tenth passage of this many bytes is for validation


def load_text(path: Path | None) -> tuple[Tensor, Tensor]:
    """Bytes to train on, and bytes to validate on.

    The default is the language reference that Python ships for `help()`, by the Python Software Foundation. Its topics
    repeat paragraphs, which are kept once, so that the validation text is unseen.
    """
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    text = path.read_bytes() if path else "\n\n".join(paragraphs).encode()
    if len(text) < PASSAGE * HELD_OUT:
        raise SystemExit(f"{path} has {len(text)} bytes, and the benchmark needs {PASSAGE * HELD_OUT}.")
    passages = torch.tensor(list(text)).clamp(max=SYMBOLS - 1).unfold(0, PASSAGE, PASSAGE)
    held_out = torch.arange(len(passages)) % HELD_OUT == HELD_OUT - 1
    return passages[~held_out].flatten(), passages[held_out].flatten()


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(SYMBOLS, WIDTH)
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        for table in (self.tokens.weight, self.positions):
            nn.init.normal_(table, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss, in nats, on rows of CONTEXT + 1 bytes."""
        windows = windows.to(self.positions.device)
        hidden = self.tokens(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, windows.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


def optimizer_for(
    model: nn.Module, peak_rate: float, steps: int
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    """AdamW, whose rate rises for WARM_STEPS and falls linearly to zero."""
    optimizer = torch.optim.AdamW(model.parameters(), peak_rate, betas=(0.9, 0.99))
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_STEPS, 1 - step / steps)
    )


def draw_batch(text: Tensor, generator: torch.Generator, rows: int) -> Tensor:
    return text.unfold(0, CONTEXT + 1, 1)[torch.randint(len(text) - CONTEXT, (rows,), generator=generator)]


@torch.no_grad()
def validation_loss(model: nn.Module, text: Tensor) -> float:
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    return sum(model(rows).item() * len(rows) for rows in windows.split(256)) / len(windows)
