import os

import pytest
import torch

import torch_singa  # noqa: F401

# Triton reads this when a kernel is defined. Its interpreter runs kernels on host memory.
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def fresh_device():
    """Each test starts seeded and with no counts, and answers for the errors of its own pending work."""
    torch.manual_seed(0)
    torch.singa.reset_stats()
    yield
    torch.singa.synchronize()


@pytest.fixture
def strict():
    with torch.singa.config(strict=True):
        yield
