"""Sparse products and sparse gradients in strict mode, so that none of them goes by way of the host."""

import pytest
import torch
from support import assert_like_cpu, assert_same, randn, train
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = {
    "coo": lambda x: x,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": lambda x: x.to_sparse_csr().t().t().to_sparse_csc(),
}


def matrix(device, layout="coo", dtype=torch.float32):
    """It has repeated entries, and empty rows and columns at both ends."""
    places = torch.stack([torch.randint(1, 8, (40,)), torch.randint(2, 10, (40,))])
    return LAYOUTS[layout](torch.sparse_coo_tensor(places, torch.randn(40, dtype=dtype), (9, 12))).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_and_their_gradients(layout, dtype, strict):
    def program(device):
        a = matrix(device, layout, dtype)
        x, y = (randn(sizes, dtype=dtype, device=device).requires_grad_() for sizes in [(12, 19), (19, 9)])
        results = [a @ x, y @ a, torch.addmm(y.t(), a, x, beta=0.5, alpha=2), torch.sparse.mm(a, x)]
        return results, torch.autograd.grad(sum(result.sin().sum() for result in results), [x, y]), a.to_dense()

    assert_like_cpu(program)


def test_sampled_products_and_their_gradients(strict):
    def program(device):
        x, y = (randn(sizes, device=device).requires_grad_() for sizes in [(9, 19), (19, 12)])
        scores = torch.sparse.sampled_addmm(matrix(device, "csr"), x, y, beta=0.5, alpha=2)
        return scores.crow_indices(), scores.col_indices(), scores.values(), torch.autograd.grad(scores, [x, y], scores)

    assert_like_cpu(program)


def test_a_mask_takes_only_its_own_entries(strict):
    def program(device):
        a, mask = matrix(device, "csr"), matrix(device, "csr")
        return a.sparse_mask(mask).to_dense(), a.to_dense().sparse_mask(mask).values()

    assert_like_cpu(program)


def test_coalescing_and_conversion(strict):
    def program(device):
        a, b = matrix(device), matrix(device)
        total, rows = a.coalesce() + b.coalesce() * 2, a.to_sparse_csr()
        return (
            total.indices(),
            total.values(),
            rows.crow_indices(),
            rows.col_indices(),
            rows.values(),
            (a + b).to_dense(),
        )

    assert_like_cpu(program)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.1),
    "sparse_adam": lambda p: torch.optim.SparseAdam(p, lr=0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_training_with_sparse_gradients(kind, optimizer, strict):
    table = kind(30, 5, sparse=True, padding_idx=3)
    batches = [(torch.randint(30, (4, 6)),) for _ in range(4)]

    def loss_of(model, ids):
        return model(ids).square().sum() + model(ids[:2]).sum()  # two gradients are summed

    assert_same(*(train(table, batches, loss_of, device, optimizer) for device in ("singa", "cpu")))
