"""NumPy and DLPack arrays on a tensor's memory, and tensors that are sent to another process."""

import gc
import random

import numpy as np
import pytest
import torch
from support import assert_same, randn
from torch import nn

EXPORTS = {
    "numpy": lambda tensor: tensor.numpy(),
    "asarray": np.asarray,
    "from_dlpack": np.from_dlpack,
    "torch": lambda tensor: torch.from_dlpack(tensor).numpy(),
    "capsule": lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)).numpy(),
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_each_side_sees_the_others_writes_in_the_programs_order(export):
    x = torch.arange(6.0, device="singa").view(2, 3) * 2
    before = x + 1
    array = export(x.t()[1:])
    assert array.tolist() == [[2, 8], [4, 10]]
    array[0, 0] = -1
    between = x + 1
    array[0, 0] = -2
    x[1].add_(100)
    assert array.tolist() == [[-2, 108], [4, 110]]
    assert (before[0, 1].item(), between[0, 1].item(), x[0, 1].item()) == (3, 0, -2)


@pytest.mark.parametrize("seed", range(20))
def test_random_writes_from_both_sides(seed):
    def program(device):
        luck, arrays = random.Random(seed), []
        tensors = [torch.arange(4.0).to(device, copy=True) + start for start in range(3)]
        for step in range(60):
            a, b = luck.choice(tensors), luck.choice(tensors)
            action = luck.randrange(6)
            if action == 0:
                arrays.append(a.numpy())
            elif action == 1 and arrays:
                luck.choice(arrays)[step % 4] = step
            elif action == 2 and arrays:
                tensors.append(torch.tensor(arrays.pop(luck.randrange(len(arrays))), device=device))
            elif action == 3:
                a.add_(b, alpha=0.5)
            elif action == 4:
                tensors[luck.randrange(len(tensors))] = b.clone()
            else:
                tensors.append(a - b)
        return tensors, [array.tolist() for array in arrays]

    assert_same(program("singa"), program("cpu"), rtol=0, atol=0)


def test_an_array_outlives_its_tensor_and_laziness_returns_without_it():
    x = randn(10_000) * 2
    expected = x.tolist()
    array = x.numpy()
    y = x.exp_()
    assert torch.singa.stats()["flushes"]["shared_memory"] == 1
    expected = np.exp(expected)
    del x, y
    [(randn(10_000) + 1).cpu() for _ in range(3)]
    np.testing.assert_allclose(array, expected, rtol=1e-5)
    z = randn(3)
    z.numpy()
    z.add_(1)
    assert torch.singa.stats()["flushes"]["shared_memory"] == 1
    held = torch.singa.memory_allocated()
    del array
    gc.collect()
    assert held - torch.singa.memory_allocated() >= 40_000


def test_work_that_waits_for_backward_does_not_see_a_later_write():
    def program(device):
        x, weight = randn(512, 512, device=device), randn(512, 512, device=device).requires_grad_()
        loss = ((x * 2).tanh() * weight).sum()
        loss.item()
        x.numpy().fill(0)
        loss.backward()
        return weight.grad

    torch.manual_seed(0)
    found = program("singa")
    torch.manual_seed(0)
    assert_same(found, program("cpu"))


def test_a_compiled_model_sees_a_write_to_its_weights():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)).to("singa").eval().requires_grad_(False)
    compiled, x = torch.compile(model, backend="singa"), randn(1, 1, 2, 2)
    weight = model[0].weight.numpy()
    for value in (1, 2):
        weight.fill(value)
        assert_same(compiled(x), model(x))
    weight.fill(3)
    del weight
    assert_same(compiled(x), model(x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.float64, torch.complex64])
@pytest.mark.parametrize("sizes", [(), (0, 3), (2, 3)])
def test_dtypes_and_sizes(dtype, sizes):
    host = torch.ones(sizes, dtype=dtype)
    for export in EXPORTS.values():
        np.testing.assert_array_equal(export(host.to("singa")), host.numpy(), strict=True)


def test_the_cpus_refusals_hold():
    with pytest.raises(RuntimeError, match="requires grad"):
        randn(2).requires_grad_().numpy()
    with pytest.raises(BufferError, match="require gradient"):
        np.from_dlpack(randn(2).requires_grad_())
    with pytest.raises(RuntimeError, match="conjugate bit"):
        randn(2, dtype=torch.complex64).conj().numpy()
    with pytest.raises(TypeError, match="BFloat16"):
        randn(2, dtype=torch.bfloat16).numpy()
    with pytest.raises(IndexError):
        randn(2)[torch.tensor([5], device="singa")].numpy()
    assert randn(2).requires_grad_().numpy(force=True).shape == (2,)


def change_and_return(inbox, outbox):
    whole, part, weight = inbox.get()
    part.add_(10)
    outbox.put((whole, isinstance(weight, nn.Parameter) and weight.requires_grad))
    inbox.get()  # a sender must outlive the receipt


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_gets_a_copy(method):
    context = torch.multiprocessing.get_context(method)
    inbox, outbox = context.Queue(), context.Queue()
    (child := context.Process(target=change_and_return, args=(inbox, outbox), daemon=True)).start()
    whole = torch.arange(4, device="singa") * 2
    inbox.put((whole, whole[2:], nn.Parameter(randn(0))))
    returned, is_parameter = outbox.get(timeout=200)
    inbox.put(None)
    child.join()
    assert (returned.device.type, returned.tolist(), is_parameter) == ("singa", [0, 2, 14, 16], True)
    assert whole.tolist() == [0, 2, 4, 6]
