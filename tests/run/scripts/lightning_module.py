"""A LightningModule, trained on the GPU if there is one."""

import sys
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8))

    def training_step(self, batch):
        self.trained_on = batch.device.type
        self.log("loss", loss := F.mse_loss(self.layers(batch), batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


lightning.seed_everything(0)
model = Autoencoder()
trainer = lightning.Trainer(
    accelerator="gpu" if torch.cuda.is_available() else "cpu",
    devices=1,
    max_epochs=2,
    default_root_dir=Path(sys.argv[1]).with_suffix(""),
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(torch.randn(32, 8), batch_size=8))
restored = Autoencoder.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
assert lightning.Trainer(logger=False).strategy.root_device.type == model.trained_on  # "auto"
torch.save((model.trained_on, [trainer.logged_metrics["loss"].item(), dict(restored.state_dict())]), sys.argv[1])
