"""The first samples of each op in PyTorch's own database, against the CPU."""

import itertools

import pytest
import torch
from support import assert_same
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = 8
# Their results are random or uninitialised.
UNREPEATABLE = [
    "empty",
    "rand",
    "dropout",
    "normal",
    "uniform",
    "bernoulli",
    "multinomial",
    "cauchy",
    "exponential",
    "geometric",
    "rrelu",
    "fractional",
    "lowrank",
    "attention",
]
# These need a GPU, or an argument that stays on the host.
UNSUITABLE = ["jiterator", "tensor_split"]
OPS = [op for op in op_db if not any(word in op.name for word in UNREPEATABLE + UNSUITABLE)]


def on_singa(value):
    if not isinstance(value, torch.Tensor):
        return "singa" if isinstance(value, (str, torch.device)) and str(value) == "cpu" else value
    if value.layout != torch.strided:
        return value.to("singa")
    whole = value.new_empty(0).set_(value.untyped_storage()).to("singa")
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_op(op):
    for dtype in (torch.float32, torch.int64):
        if dtype not in op.supported_dtypes("cpu"):
            continue
        for sample in itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES):
            first, rest, options = tree_map(on_singa, (sample.input, sample.args, sample.kwargs))
            assert_same(op(first, *rest, **options), op(sample.input, *sample.args, **sample.kwargs), atol=1e-4)
