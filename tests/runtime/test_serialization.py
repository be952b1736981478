import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from support import assert_same, output_of, randn
from torch import nn


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_the_pending_value_and_its_own_memory(duplicate):
    original = randn(4, 5).exp().t()[1:]
    twin = duplicate(original)
    expected = original.cpu()
    original.zero_()
    assert (twin.device, twin.stride()) == (original.device, original.stride())
    assert_same(twin, expected)


def test_training_resumes_from_a_checkpoint():
    def make():
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to("singa")
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(5, 4, device="singa")).sum().backward()
        optimizer.step()
        return model.state_dict()

    first, second = make(), make()
    step(*first)
    saved = reloaded([part.state_dict() for part in first] + [torch.singa.get_rng_state()], map_location="singa")
    expected = step(*first)
    for part, state in zip(second, saved, strict=False):
        part.load_state_dict(state)
    torch.singa.set_rng_state(saved[-1])
    assert_same(step(*second), expected, rtol=0, atol=0)


def test_a_checkpoint_opens_without_the_package(tmp_path):
    torch.save(torch.arange(3, device="singa") * 2, tmp_path / "saved.pt")
    code = "import torch; print(torch.load('saved.pt', map_location='cpu').tolist())"
    assert output_of(code, cwd=tmp_path) == "[0, 2, 4]"


def test_a_mapped_checkpoint_loads_onto_the_device(tmp_path):
    torch.save(host := torch.randn(9), tmp_path / "saved.pt")
    assert_same(torch.load(tmp_path / "saved.pt", map_location="singa", mmap=True) + 1, host + 1)


def test_safetensors(tmp_path):
    tensors = {"a": randn(3, 4) * 2, "b": randn(5).bfloat16()}
    safetensors.torch.save_file(tensors, tmp_path / "saved")
    for device in ("cpu", "singa", "singa:0"):
        loaded = safetensors.torch.load_file(tmp_path / "saved", device=device)
        assert loaded["a"].device.type == torch.device(device).type
        assert_same(loaded, tensors, rtol=0, atol=0)
    with safetensors.safe_open(tmp_path / "saved", "pt", "singa") as file:
        assert isinstance(file, safetensors.safe_open)
        part = file.get_slice("a")[1:, :2]
    assert part.device.type == "singa"
    assert_same(part, tensors["a"][1:, :2])
    with pytest.raises(RuntimeError, match="invalid device ordinal 7"):
        safetensors.torch.load_file(tmp_path / "saved", device="singa:7")
