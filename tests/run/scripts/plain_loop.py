"""A training loop as PyTorch's examples write it."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

use_cuda = torch.cuda.is_available()
device = torch.device("cuda:0" if use_cuda else "cpu")
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True
if use_cuda:
    print(torch.cuda.get_device_name(0), torch.cuda.get_device_properties(0).total_memory, torch.cuda.device_count())

data = TensorDataset(torch.randn(64, 1, 8, 8), torch.randint(10, (64,)))
loader = DataLoader(data, batch_size=16, shuffle=True, num_workers=1, pin_memory=use_cuda)
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
if use_cuda:
    model = model.cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

losses = []
for _ in range(2):
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

torch.save(model.state_dict(), sys.argv[1])
state = torch.load(sys.argv[1], map_location="cuda" if use_cuda else "cpu")
with torch.no_grad():
    scores = model.eval()(torch.ones(2, 1, 8, 8, device=device)).cpu().numpy()
if use_cuda:
    torch.cuda.synchronize()
    print(torch.cuda.max_memory_allocated(device=device))
    torch.cuda.empty_cache()
torch.save((state["0.weight"].device.type, [losses, state, scores.tolist()]), sys.argv[1])
