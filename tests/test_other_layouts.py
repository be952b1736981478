"""Sparse and nested tensors."""

import pytest
import torch
from support import assert_like_cpu, randn, train
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks)")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_sparse_products(layout):
    def program(device):
        matrix, dense = randn(5, 6, device=device).relu().to_sparse(layout=layout), randn(6, 3, device=device)
        assert matrix.device.type == matrix.values().device.type == device
        matrix.mul_(2)
        product = matrix @ dense.requires_grad_()
        product.sum().backward()
        return product, dense.grad, matrix.cpu().to(device).to_dense()

    assert_like_cpu(program)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_sparse_embedding_gradients(kind):
    model, batches = nn.Embedding(20, 4, sparse=True), [(torch.randint(20, (9,)),) for _ in range(3)]
    assert_like_cpu(lambda device: train(model, batches, lambda model, x: model(x).sin().sum(), device, kind))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_a_sparse_step_does_not_copy_the_table(kind):
    table = nn.Embedding(100_000, 16, sparse=True).to("singa")
    optimizer = kind(table.parameters())
    for _ in range(2):
        torch.singa.reset_peak_memory_stats()
        before = torch.singa.memory_allocated()
        optimizer.zero_grad()
        table(torch.tensor([5, 99_999, 5], device="singa")).sum().backward()
        optimizer.step()
        torch.singa.synchronize()
    assert torch.singa.max_memory_allocated() - before < table.weight.nbytes // 100


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_gradients_of_a_reducing_sparse_product(reduce):
    def program(device):
        dense = torch.randn(5, 3).to(device).requires_grad_()
        product = torch.sparse.mm(torch.randn(4, 5).relu().to_sparse_csr().to(device), dense, reduce)
        return torch.autograd.grad(product.sum(), dense)

    assert_like_cpu(program)


def test_nested_tensors():
    def program(device):
        nested = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)]).to(device)
        return (nested * 2).relu().to_padded_tensor(-1.0), nested.unbind()

    assert_like_cpu(program)
