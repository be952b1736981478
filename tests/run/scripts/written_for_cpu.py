"""A script that never names a device."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

generator = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 8, generator=generator), torch.randint(3, (24,), generator=generator))
layer = nn.Linear(8, 3, bias=False)
nn.init.normal_(layer.weight, generator=generator)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
for x, y in DataLoader(data, batch_size=8, shuffle=True, generator=generator):
    optimizer.zero_grad()
    F.cross_entropy(layer(x), y).backward()
    optimizer.step()
with torch.autocast("cpu"):
    dtype = layer(x).dtype
torch.save((layer.weight.device.type, [str(dtype), layer.weight.detach()]), sys.argv[1])
