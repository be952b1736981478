"""The first samples of each entry in PyTorch's own databases. `databases.py` runs them all."""

import pytest
import torch
from databases import ENTRIES, is_known, outcomes

SAMPLES = 8


@pytest.mark.parametrize("name", ENTRIES)
def test_entry(name):
    found = outcomes(name, [torch.float32, torch.int64], SAMPLES)
    assert not {case: error for case, error in found.items() if error and not is_known(case)}
