import pytest
import torch
import torch.nn.functional as F
from support import assert_same, randn, train
from torch import nn


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_policies(dtype):
    x = randn(4, 4)
    with torch.autocast("singa", dtype):
        low = x @ x
        assert low.dtype == F.conv1d(x[None], x[:, :, None]).dtype == low.relu().dtype == dtype
        assert low.softmax(0).dtype == F.mse_loss(low, low).dtype == torch.addcmul(low, low, x).dtype == torch.float32
        assert (x.double() @ x.double()).dtype == torch.float64
        assert (x.cpu() @ x.cpu()).dtype == torch.float32


def test_training_follows_the_cpus_autocast():
    def loss(model, x, y):
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.cross_entropy(model(x), y)

    model = nn.Sequential(nn.Linear(9, 33), nn.ReLU(), nn.Linear(33, 4))
    batches = [(torch.randn(20, 9), torch.randint(4, (20,)))] * 5
    step = torch.finfo(torch.bfloat16).eps
    assert_same(train(model, batches, loss, "singa"), train(model, batches, loss, "cpu"), rtol=step, atol=step)
