"""Ops without a kernel of ours."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, assert_same, randn
from torch import nn


def test_it_is_lazy_and_counted():
    host = torch.rand(5, 5)
    result = torch.special.i0(host.to("singa").erfinv()).erfinv()
    stats = torch.singa.stats()
    assert (stats["fallbacks"], stats["flushes"]) == ({"aten::erfinv": 2, "aten::i0": 1}, {})
    assert_same(result, torch.special.i0(host.erfinv()).erfinv())


def test_it_copies_nothing():
    x = randn(2**20)
    torch.singa.reset_peak_memory_stats()
    x.erfinv_()
    torch.singa.synchronize()
    assert torch.singa.max_memory_allocated() == torch.singa.memory_allocated()


def test_strict_mode_names_the_op(strict):
    with pytest.raises(RuntimeError, match=r"aten::erfinv.*strict mode"):
        randn(3).erfinv()


def test_shapes_that_depend_on_data():
    def program(device):
        x = randn(6, 7, device=device) * 2
        z = x.relu() * 1j
        return z.nonzero(), z[x > 0], x.long().unique(dim=0, return_counts=True), (x > 0).unique()

    assert_like_cpu(program)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("width", [3, 40_000])
def test_embedding_bag_whose_meta_kernel_has_other_shapes(mode, width):
    def program(device):
        table = randn(9, width, device=device).requires_grad_()
        bags = F.embedding_bag(torch.tensor([[1, 2, 2], [8, 0, 1]]).to(device), table, mode=mode)
        bags.sum().backward()
        return bags, table.grad

    assert_like_cpu(program)


def test_batch_norm_of_bfloat16_with_float_parameters():
    def program(device):
        norm, x = nn.BatchNorm1d(3).to(device), randn(16, 3, device=device).bfloat16().requires_grad_()
        y = norm(x)
        (y * y.detach().cos()).sum().backward()
        return y, x.grad, norm.weight.grad, norm.running_var

    assert_like_cpu(program, rtol=2**-6, atol=2**-6)


def test_the_flushing_threads_state_does_not_leak_in():
    host = torch.randn(2, 4, 4, dtype=torch.float32)
    results = [torch.addbmm(x[0], x, x) for x in (host.to("singa"), host)]
    promoted = [torch.arange(4, device=device).atan() for device in ("singa", "cpu")]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            torch.singa.synchronize()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(*results)
    assert_same(*promoted)


def test_a_host_scalar_is_read_at_the_call():
    scalar = torch.tensor(2.0)
    x = torch.ones(3, device="singa")
    results = [x * scalar, torch.copysign(x, scalar)]
    scalar.fill_(-5)
    assert [result.tolist() for result in results] == [[2] * 3, [1] * 3]


def test_efficient_zeros_can_be_read():
    assert (torch._efficientzerotensor(3, device="singa") + 1).tolist() == [1] * 3


def test_ops_that_read_the_raw_pointer():
    def program(device):
        x = randn(64, device=device) * 2
        state = torch.zeros(3, 30, dtype=torch.long, device=device)
        return (
            torch.choose_qparams_optimized(x, 64, 20, 0.16, 8),
            torch._saturate_weight_to_fp16(x.view(8, 8) * 1e6),
            torch._sobol_engine_initialize_state_(state, 3),
        )

    assert_like_cpu(program)


def test_pivots_are_never_tried_as_zeros():
    def program(device):
        a, b = randn(5, 5, device=device), randn(5, 2, device=device)
        lu, ldl = torch.linalg.lu_factor(a), torch.linalg.ldl_factor(a @ a.t() + torch.eye(5, device=device))
        return torch.linalg.lu_solve(*lu, b), torch.lu_unpack(*lu), torch.linalg.ldl_solve(*ldl, b)

    assert_like_cpu(program, atol=1e-4)


def test_another_librarys_cpu_kernel():
    import torchvision

    def program(device):
        corners = torch.rand(20, 2).to(device)
        return torchvision.ops.nms(torch.cat([corners, corners + 0.5], 1), randn(20, device=device), 0.3)

    assert_like_cpu(program)
