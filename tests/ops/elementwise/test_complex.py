"""Complex arithmetic runs as real programs, so that around an FFT only the FFT falls back."""

import math

import pytest
import torch
from support import assert_like_cpu, randn

OPS = {
    "sums": lambda a, b: [a + b, torch.sub(a, b, alpha=2 - 1j), a + 1.5, b.real - a, -a],
    "products": lambda a, b: [a * b, a * 2j, a.conj() * b.imag, a**2],
    "quotients": lambda a, b: [a / b, a / 3, 1 / b],
    "in place": lambda a, b: a.clone().mul_(b).add_(a).div_(b.conj()).conj_physical_(),
    "polar": lambda a, b: [a.abs(), a.angle(), a.exp(), a.sgn(), torch.polar(a.real.abs(), b.imag)],
    "parts": lambda a, b: [
        torch.complex(a.imag, b.real),
        a.conj_physical(),
        b.real.to(b.dtype),
        a == b,
        a != 0,
        a.conj().imag * 2,
    ],
    "reductions": lambda a, b: [a.sum(), a.mean(-1), (a * b).sum((0, 1), keepdim=True)],
    "matrix products": lambda a, b: [a[0] @ b.mH, a @ (a * b).mT],
}


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_values_and_strides(op, dtype, strict):
    def program(device):
        results = op(randn(3, 7, 5, dtype=dtype, device=device).mT, randn(5, 7, dtype=dtype, device=device))
        return [(result, result.stride()) for result in results]

    assert_like_cpu(program)


def test_quotients_at_the_ends_of_the_range(strict):
    parts = torch.tensor([0, 1, -2, 2.0**100, 2.0**-100, math.inf, math.nan])
    pairs = torch.view_as_complex(torch.cartesian_prod(*[parts] * 4).view(-1, 2, 2))
    assert_like_cpu(lambda device: torch.view_as_real(torch.div(*pairs.to(device).unbind(1))))


def test_a_spectral_layer_falls_back_only_for_its_transforms():
    def program(device):
        x = randn(2, 3, 16, device=device).requires_grad_()
        weight = randn(3, 4, 5, dtype=torch.complex64, device=device).requires_grad_()
        modes = torch.einsum("bix,iox->box", torch.fft.rfft(x)[..., :5], weight)
        loss = torch.fft.irfft(modes, 16).square().mean() + modes.abs().mean()
        return loss, torch.autograd.grad(loss, [x, weight])

    assert_like_cpu(program)
    assert all(name.startswith("aten::_fft_") for name in torch.singa.stats()["fallbacks"])
