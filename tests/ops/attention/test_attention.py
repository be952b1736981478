"""Attention's cases that do not fit the list in op_cases.py."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, assert_same, randn


def test_attention_over_windows_that_overlap():
    """Against the formula, because the CPU's fused kernel gives garbage for these strides."""
    q = randn(1, 2, 12).bfloat16().unfold(2, 8, 1)
    host = q.cpu().double()
    expected = (host @ host.mT / 8**0.5).softmax(-1) @ host
    assert_same(F.scaled_dot_product_attention(q, q, q), expected.bfloat16(), rtol=2**-7, atol=1e-5)


def test_attention_arrives_whole():
    q = randn(2, 3, 9, 8).requires_grad_()
    assert "FlashAttention" in F.scaled_dot_product_attention(q, q, q, is_causal=True).grad_fn.name()


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_dropout(causal, strict):
    """Values that are the identity show the dropped weights, and so the mask to check the gradients with."""
    size = 150
    hosts = [torch.randn(2, 3, size, size, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    q, k, v = (host.detach().float().to("singa").requires_grad_() for host in hosts)

    def attend(values):
        torch.manual_seed(3)
        return F.scaled_dot_product_attention(q, k, values, dropout_p=0.25, is_causal=causal)

    seen = torch.ones(size, size).tril(0 if causal else size) > 0
    kept = attend(torch.eye(size).to("singa").expand_as(v)).cpu() > 0
    assert kept[..., seen].float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert not torch.equal(kept[0, 0], kept[0, 1])
    weights = (hosts[0] @ hosts[1].mT / size**0.5).masked_fill(~seen, -torch.inf).softmax(-1)
    expected, actual = (weights * kept / 0.75) @ hosts[2], attend(v)
    gradients = torch.autograd.grad(expected.sin().sum(), hosts)
    assert_same(
        [actual, *torch.autograd.grad(actual.sin().sum(), [q, k, v])], [t.float() for t in (expected, *gradients)]
    )


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_attention_has_the_cpus_strides(order):
    def program(device):
        q = randn(2, 5, 6, 8, device=device).permute(order).requires_grad_()
        k = randn(q.shape, device=device).requires_grad_()
        out = F.scaled_dot_product_attention(q, k, k.detach())
        return [tensor.stride() for tensor in (out, *torch.autograd.grad(out.sum(), [q, k]))]

    assert_like_cpu(program)


@pytest.mark.parametrize("filled", [0, 1, 17, 256, 300])
def test_decoding_from_a_static_cache_that_is_partly_filled(filled):
    def program(device):
        query, key, value = (randn(2, 3, length, 32, device=device) for length in (1, 300, 300))
        mask = (torch.arange(300) < torch.tensor([filled, 5]).view(2, 1, 1, 1)) & (torch.arange(300) != 3)
        return F.scaled_dot_product_attention(query, key, value, mask.to(device))

    assert_like_cpu(program)
