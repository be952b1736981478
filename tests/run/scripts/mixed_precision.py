"""Autocast and a GradScaler, as PyTorch's recipe for AMP writes them."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
inputs, targets = torch.randn(6, 8, 16).to(device), torch.randn(6, 8, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler(device, init_scale=2.0**24, backoff_factor=2.0**-12)  # the first step overflows

dtypes, scales = [], []
for x, y in zip(inputs, targets, strict=True):
    with torch.autocast(device_type=device, dtype=torch.float16):
        output = model(x)
        loss = F.mse_loss(output, y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    dtypes.append((str(output.dtype), str(loss.dtype)))
    scales.append(scaler.get_scale())
torch.save((output.device.type, [dtypes, scales, dict(model.state_dict())]), sys.argv[1])
