"""Values for which a convolution must use the direct form, at shapes that would take Winograd's method."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, randn

MASKS = {
    "later_pixels": lambda w: (w[:, :, 2].zero_(), w[:, :, 1, 1:].zero_()),
    "centre_of_some_channels": lambda w: w[:4, 20:, 1, 1].zero_(),
    "one_tap": lambda w: w[3, 5, 0, 2].zero_(),
    "tiny_corners": lambda w: w[:, :, ::2, ::2].mul_(1e-12),
}


def convolve(x, weight, grad):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = F.conv2d(x, weight, padding=1)
    return [y, *torch.autograd.grad(y, (x, weight), grad)]


def convolve_on_device(*operands):
    return [result.cpu() for result in convolve(*(operand.to("singa") for operand in operands))]


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_masked_taps_pass_nothing_on(mask):
    """One pixel in each channel has a value, so each result is one product, which the direct form rounds once."""
    weight = torch.rand(32, 32, 3, 3) + 0.5
    mask(weight)
    x = torch.zeros(32, 32, 8, 8)
    x[range(32), range(32), 4, 3] = 12345.678
    assert_same(convolve_on_device(x, weight, x)[:2], convolve(x, weight, x)[:2], rtol=1e-6, atol=0)


def test_large_pixels_under_one_row_of_taps_stay_out_of_the_other_rows_gradients():
    x, weight, grad = torch.randn(1, 32, 24, 24), torch.randn(32, 32, 3, 3), torch.randn(1, 32, 24, 24)
    weight[:, :, 2], x[:, :, 13:], grad[:, :, 13:] = 0, -99999, 0
    expected = convolve(x.double(), weight.double(), grad.double())[2]
    assert_same(convolve_on_device(x, weight, grad)[2][:, :, :2], expected[:, :, :2].float(), atol=1e-4)


def test_deterministic_mode_and_disable_choose_the_direct_form():
    operands = [randn(*sizes, device="cpu") for sizes in [(2, 32, 16, 16), (32, 32, 3, 3), (2, 32, 16, 16)]]
    usual = convolve_on_device(*operands)
    with torch.singa.config(disable="winograd"):
        direct = convolve_on_device(*operands)
    torch.use_deterministic_algorithms(True)
    try:
        deterministic = convolve_on_device(*operands)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(direct, usual, atol=2e-4)
    assert_same(deterministic, direct, rtol=0, atol=0)
    assert not any(map(torch.equal, direct, usual))


@pytest.mark.parametrize("padding", [0, 1, 2])
@pytest.mark.parametrize("size", [1e9, float("inf"), float("nan")])
def test_a_large_pixel_reaches_only_the_windows_that_hold_it(size, padding):
    x, weight = torch.randn(13, 20, 13, 14), torch.randn(70, 20, 3, 3) / 13
    x[range(13), 3, range(13), range(1, 14)] = size
    expected = F.conv2d(x.double(), weight.double(), padding=padding).float()
    result = F.conv2d(x.to("singa"), weight.to("singa"), padding=padding).cpu()
    is_reached = ~F.conv2d(x.abs(), weight.abs(), padding=padding).lt(1e3)
    assert_same(result[~is_reached], expected[~is_reached])
    assert_same(result[is_reached], expected[is_reached], atol=size * 1e-6 if size == 1e9 else 0)


def test_results_over_a_blank_region_are_zeros():
    x = torch.randn(2, 32, 16, 16)
    x[:, :, 6:] = 0
    assert not F.conv2d(x.to("singa"), randn(32, 32, 3, 3), padding=1)[:, :, 7:].any()


@torch.no_grad()
def test_masked_filters_stay_exact_when_they_would_be_packed():
    weight, x = torch.rand(64, 32, 3, 3) + 0.5, torch.randn(4, 32, 12, 12)
    MASKS["later_pixels"](weight)
    moved, changed = weight.to("singa"), x.clone()
    changed[:, :, 6:] += 1
    results = [F.conv2d(each.to("singa"), moved, padding=1)[:, :, :6].cpu() for each in [x, changed] * 3]
    assert all(torch.equal(result, results[0]) for result in results)
