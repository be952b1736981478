"""Fourier transforms and their windows. A signal's last axis holds a real number, or the two parts of a complex one."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_singa.onnx._ops.dtypes import widened
from torch_singa.onnx._ops.table import Numbers, checked_axis, number, op, place_for


def _numbers(signal: Tensor) -> Tensor:
    if signal.shape[-1] not in (1, 2):
        raise ValueError(f"A signal's last axis has one or two elements, and this one has {signal.shape[-1]}.")
    parts = widened(signal).unbind(-1)
    return torch.complex(*parts) if len(parts) == 2 else parts[0]


def _parts(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.view_as_real(numbers.resolve_conj()) if numbers.is_complex() else numbers[..., None]).to(dtype)


@op("DFT")
def fourier(
    signal: Tensor, length: Numbers = None, axis: Numbers = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Tensor:
    if axis is None:
        axis = 1 if opset < 20 else -2
    axis = checked_axis(number(axis), signal.dim())
    if inverse:
        transform = torch.fft.irfft if onesided else torch.fft.ifft
    else:
        transform = torch.fft.rfft if onesided else torch.fft.fft
    return _parts(transform(_numbers(signal), number(length), axis), signal.dtype)


@op("STFT")
def short_time_fourier(
    signal: Tensor, step: Numbers, window: Tensor | None = None, length: Numbers = None, *, onesided: int = 1
) -> Tensor:
    # PyTorch's exporter leaves the last axis out for a real signal.
    numbers = widened(signal) if signal.dim() == 2 else _numbers(signal)
    if length is None:
        length = signal.shape[1] if window is None else len(window)
    # Exported vocoders take the phase as atan(imag / real). In float32, a constant frame's bins can cancel to 0 / 0.
    frames = numbers.to(torch.promote_types(numbers.dtype, torch.float64)).unfold(1, number(length), number(step))
    frames = frames if window is None else frames * window
    return _parts(torch.fft.rfft(frames) if onesided else torch.fft.fft(frames), signal.dtype)


def _cosine_sum(factors: Sequence[float], size: int, periodic: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A window, as the sum of cosines of rising frequency with these factors."""
    places = torch.arange(size, dtype=torch.float64, device=place_for(size, device))
    angles = places * (2 * math.pi) / (size if periodic else size - 1)
    terms = [factor * torch.cos(order * angles) for order, factor in enumerate(factors)]
    return sum(terms[1:], terms[0]).to(dtype)


def _fixed_window(
    factors: Sequence[float],
    size: Numbers,
    *,
    device: torch.device,
    output_datatype: torch.dtype = torch.float32,
    periodic: int = 1,
) -> Tensor:
    return _cosine_sum(factors, number(size), periodic, output_datatype, device)


op("HannWindow")(functools.partial(_fixed_window, (0.5, -0.5)))
op("BlackmanWindow")(functools.partial(_fixed_window, (0.42, -0.5, 0.08)))


@op("HammingWindow")
def hamming_window(
    size: Numbers,
    *,
    opset: int,
    device: torch.device,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: torch.dtype = torch.float32,
    periodic: int = 1,
) -> Tensor:
    factors = (alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46)
    return _cosine_sum(factors, number(size), periodic, output_datatype, device)
