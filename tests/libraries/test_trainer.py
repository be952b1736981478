"""The trainers of transformers, Accelerate and Lightning keep a model on singa, and its random state."""

import importlib
import os
import types
import warnings

import accelerate
import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from ranks import run_ranks
from support import assert_same, output_of, to_host
from torch import nn

from torch_singa import _adapters
from torch_singa.lightning import SingaStrategy

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [{"x": row} for row in torch.arange(64.0).view(16, 4) / 64]


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its device for the whole process."""
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE", raising=False)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 16)

    def forward(self, x):
        return {"loss": F.dropout(self.layer(x)).square().mean()}


def train(folder, checkpoint=None, device="singa", **options):
    torch.manual_seed(0)
    model = Noisy().to(device)
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=1, learning_rate=0.1, disable_tqdm=True, report_to=[], **options
    )
    transformers.Trainer(model, arguments, train_dataset=ROWS).train(checkpoint and str(folder / checkpoint))
    return model.layer.weight


@pytest.mark.parametrize("checkpoint", ["checkpoint-1", "checkpoint-2"], ids=["within_an_epoch", "between_epochs"])
def test_a_resumed_trainer_continues_bit_for_bit(checkpoint, tmp_path):
    expected = train(tmp_path)
    assert_same(train(tmp_path, checkpoint), expected, rtol=0, atol=0)


def test_a_checkpoint_without_our_random_state_resumes_with_a_warning(tmp_path):
    expected = train(tmp_path)
    (tmp_path / "checkpoint-2" / "singa_rng_state_0.pth").unlink()
    with pytest.warns(UserWarning, match="dropout will differ"):
        assert not torch.equal(train(tmp_path, "checkpoint-2"), expected)


@pytest.mark.parametrize("device", ["singa", "cpu"])
def test_the_trainer_uses_singa_with_no_variable(device, tmp_path):
    assert train(tmp_path, device=device).device.type == "singa"


def test_the_trainer_warns_when_it_is_told_to_move_a_model_off_singa(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="moves this model from singa to cpu"):
        assert train(tmp_path, use_cpu=True).is_cpu
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    with pytest.warns(UserWarning, match="moves this model from singa to cpu"):
        assert train(tmp_path).is_cpu
    assert not list(tmp_path.glob("*/singa*"))


def test_the_trainer_may_be_imported_first(tmp_path):
    script = """
        from transformers import Trainer, TrainingArguments
        import torch, torch_singa
        trainer = Trainer(torch.nn.Linear(1, 1), TrainingArguments("out", report_to=[]))
        trainer._save_rng_state("out")
        print(trainer.model.weight.device)
    """
    assert output_of(script, cwd=tmp_path) == "singa:0"
    assert (tmp_path / "out" / "singa_rng_state_0.pth").exists()


def test_a_release_that_cannot_be_adapted_only_warns():
    with pytest.warns(UserWarning, match="cannot add its device to this release"):
        _adapters._adapt("transformers.trainer", types.ModuleType("trainer"))


def test_accelerate_restores_the_random_state(tmp_path):
    accelerator = accelerate.Accelerator()
    accelerator.save_state(tmp_path)
    expected = torch.rand(5, device="singa")
    accelerator.load_state(tmp_path)
    assert_same(torch.rand(5, device=accelerator.device), expected, rtol=0, atol=0)


class NoisyModule(Noisy, lightning.LightningModule):
    def training_step(self, batch):
        return self(**batch)

    def validation_step(self, batch):
        self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(**options):
    torch.manual_seed(0)
    model, loader = NoisyModule().to("singa"), torch.utils.data.DataLoader(ROWS, batch_size=8)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, **quiet, **options).fit(model, loader, loader)
    return to_host(model.layer.weight)


def test_lightnings_sanity_check_leaves_the_random_state_alone():
    runs = [fit(strategy=SingaStrategy(), num_sanity_val_steps=steps) for steps in (0, 2)]
    assert_same(*runs, rtol=0, atol=0)


def test_lightning_warns_when_it_moves_a_model_off_singa():
    with pytest.warns(UserWarning, match=r"from singa to cpu.*accelerator=.singa"):
        fit(accelerator="cpu")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The Trainer moves")
        fit(strategy=SingaStrategy())


def test_the_trainer_takes_bf16(tmp_path):
    dtypes = set()
    with nn.modules.module.register_module_forward_hook(
        lambda layer, _, result: dtypes.add(result.dtype) if isinstance(layer, nn.Linear) else None
    ):
        weight = train(tmp_path, bf16=True)
    assert (dtypes, weight.dtype, weight.device.type) == ({torch.bfloat16}, torch.float32, "singa")


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric_takes_the_accelerator(package):
    fabric = importlib.import_module(package).Fabric(accelerator="singa", precision="bf16-mixed")
    layer = fabric.setup(nn.Linear(2, 2))
    with fabric.autocast():
        result = layer.module(fabric.to_device(torch.ones(2)))
    assert (result.device.type, result.dtype) == ("singa", torch.bfloat16)


def test_lightnings_other_package_takes_the_accelerator():
    trainer = importlib.import_module("pytorch_lightning").Trainer(accelerator="singa", precision="16-mixed")
    assert trainer.strategy.root_device == torch.device("singa", 0)
    assert trainer.precision_plugin.device == trainer.scaler._device == "singa"


@pytest.mark.parametrize(("devices", "count"), [("auto", 1), (-1, 1), ("1", 1), ([0], 1), ("0,", 1), (2, 2)])
def test_lightning_takes_devices_in_each_form(devices, count):
    trainer = lightning.Trainer(accelerator="singa", devices=devices, logger=False)
    assert (trainer.num_devices, trainer.strategy.root_device.type) == (count, "singa")


@pytest.mark.parametrize("devices", ["all", -2, [-1], 1.5])
def test_lightning_names_wrong_devices(devices):
    with pytest.raises(ValueError, match="must be a count"):
        lightning.Trainer(accelerator="singa", devices=devices)


def gradient_of_a_rank(rank):
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    fabric = lightning.Fabric(accelerator="singa", devices=2, plugins=TorchElasticEnvironment())
    fabric.launch()
    layer = fabric.setup(nn.Linear(1, 1))
    fabric.backward(layer(torch.full((1,), float(rank))).sum())
    return layer.weight.device.type, layer.weight.grad.item()


def test_lightning_averages_gradients_over_ranks():
    assert run_ranks(gradient_of_a_rank, 2) == [("singa", 0.5)] * 2
