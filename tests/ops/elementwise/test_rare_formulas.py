"""The formulas of csrc/graph/math/rare_formulas.h over the whole range of their types, and at their special values."""

import math
from functools import partial

import pytest
import torch
from support import assert_same, assert_tests_pass

FLOATS = [torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
SPECIAL = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 89.0, 710.0, 1e-40, 1e30, math.inf, math.nan]
DIVISIONS = {
    "fmod": torch.fmod,
    "remainder": torch.remainder,
    "floor_divide": torch.floor_divide,
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
}


def special(dtype):
    return torch.tensor([*SPECIAL, *(-value for value in SPECIAL)], dtype=dtype)


def any_bits(dtype, count=5000):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def assert_within_rounding(actual, exact):
    limits = torch.finfo(actual.dtype)
    assert_same(actual, exact.to(actual.dtype), rtol=4 * limits.eps, atol=limits.tiny)
    assert_same(actual.cpu().signbit()[exact == 0], exact.signbit()[exact == 0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "name", ["exp2", "log2", "log10", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
)
def test_functions_of_one_argument(name, dtype, strict):
    usual = torch.randn(5000, dtype=dtype)
    host = torch.cat([usual, usual * 30, usual / 1000 + 1, special(dtype), any_bits(dtype)])
    # A strided input takes the CPU's scalar loop. Its vector sinh and cosh overflow early.
    exact = getattr(torch, name)(host.double().repeat_interleave(2)[::2])
    assert_within_rounding(getattr(torch, name)(host.to("singa")), exact)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["pow", "atan2", "hypot", "copysign"])
def test_functions_of_two_arguments(name, dtype, strict):
    usual = torch.randn(5000, 2, dtype=dtype) * 5
    pairs = torch.cat([usual, usual.round(), torch.cartesian_prod(*[special(dtype)] * 2), any_bits(dtype).view(-1, 2)])
    function = getattr(torch, name)
    assert_within_rounding(function(*pairs.to("singa").unbind(1)), function(*pairs.double().unbind(1)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_whole_powers_are_exact(dtype, strict):
    for base, logarithm, count in [(2, torch.log2, 120), (10, torch.log10, 11)]:
        exponents = torch.arange(count, dtype=dtype)
        powers = torch.tensor([float(base**n) for n in range(count)], dtype=dtype)
        assert_same([base ** exponents.to("singa"), logarithm(powers.to("singa"))], [powers, exponents], 0, 0)
    assert_same(
        torch.arange(-20, 20, dtype=dtype, device="singa").exp2(), 2 ** torch.arange(-20, 20, dtype=dtype), 0, 0
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_division_of_floats_is_exact(divide, dtype, strict):
    tenths = torch.randint(1, 99, (5000, 2)).to(dtype) * 0.1 * torch.randn(5000, 2).sign()
    for pairs in (tenths, torch.cartesian_prod(*[special(dtype)] * 2), any_bits(dtype).view(-1, 2)):
        assert_same(divide(*pairs.to("singa").unbind(1)), divide(*pairs.unbind(1)), 0, 0)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_division_of_integers(divide, dtype, strict):
    for a, b in (any_bits(dtype).view(2, -1), torch.randint(-99, 99, (2, 5000)).to(dtype)):
        b = b.masked_fill((b == 0) | (a == torch.iinfo(dtype).min), 7)
        assert_same([divide(a.to("singa"), b.to("singa")), divide(a.to("singa"), 7)], [divide(a, b), divide(a, 7)])


@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_an_integer_divisor_of_zero_raises(divide):
    numbers = torch.arange(4, device="singa")
    for divisor in (0, numbers):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            divide(numbers, divisor).cpu()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_and_powers_of_integers(dtype, strict):
    def program(a, count):
        return [a << count, a >> count, a << 3, a.clone().__irshift__(2), a.pow(count), a.pow(5), 3**count]

    hosts = any_bits(dtype), torch.randint(-3, 70, (5000,)).to(dtype)
    assert_same(program(*(host.to("singa") for host in hosts)), program(*hosts))


@pytest.mark.parametrize("name", ["baseline", "avx2"])
def test_narrower_instruction_sets_agree(name):
    assert_tests_pass(["tests/ops/elementwise/test_rare_formulas.py"], "not narrower", SINGA_ISA=name)
