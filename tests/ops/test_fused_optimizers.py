"""The optimizers' fused steps against the CPU's, in strict mode."""

import pytest
import torch
from support import assert_like_cpu, randn

OPTIMIZERS = {
    "adam": (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    "adam without momentum": (torch.optim.Adam, {"betas": (0.0, 0.9)}),
    "adamw": (torch.optim.AdamW, {"weight_decay": 0.1}),
    "sgd": (torch.optim.SGD, {"weight_decay": 0.1}),
    "sgd with dampening": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2, "maximize": True}),
    "nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adagrad": (torch.optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
}


@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "with a gradient scaler"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_steps(kind, options, dtype, scaled, strict):
    def program(device):
        weights = [randn(sizes, dtype=dtype, device=device) for sizes in [(5, 7), (), (0, 3)]]
        optimizer = kind(weights, lr=torch.tensor(0.125) if scaled else 0.125, fused=True, **options)
        for step in range(4):
            for weight in weights:
                weight.grad = randn(weight.shape, dtype=dtype, device=device)
            if scaled:
                optimizer.grad_scale, optimizer.found_inf = torch.tensor([4.0, step == 2]).to(device)
            optimizer.step()
        return weights, [weight.grad for weight in weights], optimizer.state_dict()["state"]

    assert_like_cpu(program, **({"rtol": 1e-12, "atol": 1e-12} if dtype == torch.float64 else {}))
