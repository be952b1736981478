"""Convolution and its gradients on channels-last images, as implicit matrix products, one for each group.

Forward and for the input gradient, rows are pixels, columns are filters, and the depth runs over taps and then
channels, so that a step takes in several taps when channels are few. A strided input gradient has a product for each
phase, the pixels with the same remainders by the strides, over just the taps that reach them.
For the weight gradient, rows are filters, columns are taps and then channels, and the depth runs over pixels.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl

from torch_singa_triton.ir.attributes import Window
from torch_singa_triton.ir.task import Target, Task, View
from torch_singa_triton.launch.launches import Argument, Count, Launches, Pointer
from torch_singa_triton.matmul import matmul
from torch_singa_triton.matmul.factors import (
    Factor,
    fast_dimensions,
    repack,
    repays_repacking,
    roundings,
    wants_rounded_copy,
)
from torch_singa_triton.matmul.indices import known_multiple, locate_tile, steps_of_split, widened
from torch_singa_triton.matmul.results import Result, finish_in_slices, launch_split
from torch_singa_triton.matmul.tf32 import rounded
from torch_singa_triton.matmul.tiling import Product, ceil_div, dot_tiles, padded, power_of_two_from, tilings

_LEAST_USES = 16  # of an element, before copying it costs less than gathering it slowly for each tap and tile


class _Axis(NamedTuple):
    source: int  # the size of the image that is read through the window
    result: int  # and of the one with a pixel for each window
    kernel: int
    stride: int
    padding: int
    dilation: int
    tap_step: int  # between the taps of a phase
    phases: int


@triton.jit
def _phase_of(axis: tl.tuple, phase: tl.tensor, transposed: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A phase's first tap, its number of taps, its origin, its step per pixel and its step per tap.

    At its tap t, its pixel i reads the source at origin + i * per_pixel + t * per_tap.
    """
    _, _, kernel, stride, padding, dilation, tap_step, _ = axis
    if transposed:
        first = phase * 0
        while (first < kernel) & ((phase + padding - first * dilation) % stride != 0):
            first += 1
        taps = (kernel - first + tap_step - 1) // tap_step
        return first, taps, (phase + padding - first * dilation) // stride, 1, 0 - tap_step * dilation // stride
    else:
        return 0, kernel, 0 - padding, stride, dilation


@triton.jit
def _is_within(position: tl.tensor, size: tl.tensor, wide: tl.constexpr) -> tl.tensor:
    if wide:
        return (position >= 0) & (position < size)
    else:
        return position.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def _divide(index: tl.tensor, size: tl.tensor, wide: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The quotient and the remainder. Below 2**31, multiplying by the reciprocal falls short by one at most."""
    if wide:
        return index // size, index % size
    else:
        reciprocal = tl.full((), 0xFFFFFFFF, tl.uint32) // tl.cast(size, tl.uint32)
        quotient = tl.umulhi(index.to(tl.uint32), reciprocal).to(tl.int32)
        remainder = index - quotient * size
        exact = remainder < size
        return tl.where(exact, quotient, quotient + 1), tl.where(exact, remainder, remainder - size)


@triton.jit
def _correlate(
    image: tl.tuple,
    weight: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    sizes: tl.tuple,
    splits: tl.tensor,
    bias: tl.tensor,
    operands: tl.tuple,
    finish: tl.constexpr,
    tile: tl.constexpr,
    slices: tl.constexpr,
    image_vector: tl.constexpr,
    weight_vectors: tl.constexpr,
    one_tap_a_step: tl.constexpr,
    transposed: tl.constexpr,
    precision: tl.constexpr,
    rounds: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    batch, groups, filter_count, channel_count = sizes
    image_pointer, pixel_stride, group_stride = image
    weight_pointer, weight_sizes, weight_strides = weight
    channel_count = known_multiple(channel_count, image_vector)
    height, width = (down[1] + down[7] - 1) // down[7], (across[1] + across[7] - 1) // across[7]
    pixel_count = batch * height * width

    # The groups and phases of the same pixels run together, since they read the same memory.
    filter_tiles = (filter_count + tile[1] - 1) // tile[1]
    column_tiles = filter_tiles * groups * down[7] * across[7]
    row_tiles = (pixel_count + tile[0] - 1) // tile[0]
    split, row_tile, column_tile = locate_tile(widened(tl.program_id(0), wide), row_tiles, column_tiles)
    first_filter = column_tile % filter_tiles * tile[1]
    filters = first_filter + tl.arange(0, tile[1])[None, :]
    group, phase = column_tile // filter_tiles % groups, column_tile // filter_tiles // groups
    phase_y, phase_x = phase // across[7], phase % across[7]
    first_y, taps_y, origin_y, per_pixel_y, per_tap_y = _phase_of(down, phase_y, transposed)
    first_x, taps_x, origin_x, per_pixel_x, per_tap_x = _phase_of(across, phase_x, transposed)

    pixels = row_tile * tile[0] + tl.arange(0, tile[0])[:, None]
    line, x = _divide(pixels, width, wide)
    item, y = _divide(line, height, wide)
    top, left = origin_y + y * per_pixel_y, origin_x + x * per_pixel_x
    pixel_stride = known_multiple(pixel_stride, image_vector)
    corners = ((item * down[0] + top) * across[0] + left) * pixel_stride
    image_pointer += group * known_multiple(group_stride, image_vector)

    unit: tl.constexpr = weight_vectors[0] * weight_vectors[1]
    stride_y, stride_x = known_multiple(weight_strides[1], unit), known_multiple(weight_strides[2], unit)
    weight_pointer += group * known_multiple(weight_strides[0], unit) + first_y * stride_y + first_x * stride_x
    filter_offsets = filters * known_multiple(weight_strides[3], weight_vectors[1])
    has_filter = filters < known_multiple(weight_sizes[0], weight_vectors[0])

    depth = taps_y * taps_x * channel_count
    first, last = steps_of_split(split, splits, depth, tile[2])
    within_step = widened(tl.arange(0, tile[2]), wide)
    # A phase may have no taps, and the loop's first loads are prepared even then.
    taps_x = tl.maximum(taps_x, 1)
    result = tl.full((tile[0], tile[1]), 0, tl.float32)
    for step in range(first, last):
        depths = step * tile[2] + within_step
        if one_tap_a_step:
            tap, block = _divide(first * 0 + step, channel_count // tile[2], wide)
            channels = block * tile[2] + within_step
            tap_y, tap_x = _divide(tap, taps_x, wide)
            tap_y, tap_x = tl.broadcast_to(tap_y, (tile[2],)), tl.broadcast_to(tap_x, (tile[2],))
            has_depth = tl.full((tile[2],), True, tl.int1)
        else:
            tap, channels = depths // channel_count, depths % channel_count
            tap_y, tap_x = tap // taps_x, tap % taps_x
            has_depth = depths < depth
        dy, dx = (tap_y * per_tap_y)[None, :], (tap_x * per_tap_x)[None, :]
        inside = _is_within(top + dy, down[0], wide) & _is_within(left + dx, across[0], wide)
        offsets = corners + ((dy * across[0] + dx) * pixel_stride + channels[None, :])
        a = tl.load(image_pointer + offsets, inside & (pixels < pixel_count) & has_depth[None, :], 0.0)
        taps = tap_y * down[6] * stride_y + tap_x * across[6] * stride_x
        taps += channels * known_multiple(weight_strides[4], weight_vectors[0])
        b = tl.load(weight_pointer + (taps[:, None] + filter_offsets), has_depth[:, None] & has_filter, 0.0)
        result = tl.dot(rounded(a, rounds[0]), rounded(b, rounds[1]), result, input_precision=precision)

    if down[7] * across[7] == 1:
        rows, has_row = split * pixel_count + pixels, pixels < pixel_count
    else:
        y, x = y * down[7] + phase_y, x * across[7] + phase_x
        rows = ((split * batch + item) * down[1] + y) * across[1] + x
        has_row = (pixels < pixel_count) & (y < down[1]) & (x < across[1])
    group_columns = group * filter_count, filter_count
    band = row_tile * down[7] * across[7] + phase
    finish_in_slices(result, rows, has_row, band, first_filter, group_columns, bias, operands, finish, slices)


@triton.jit
def _weight_gradient(
    gradient: tl.tuple,
    image: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    sizes: tl.tuple,
    splits: tl.tensor,
    bias: None,
    operands: tl.tuple,
    finish: tl.constexpr,
    tile: tl.constexpr,
    gradient_vector: tl.constexpr,
    image_vector: tl.constexpr,
    is_padded: tl.constexpr,
    precision: tl.constexpr,
    rounds: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    pixel_count, groups, filter_count, channel_count, padded_filters, padded_channels = sizes
    padded_channels = known_multiple(padded_channels, image_vector)
    column_count = down[2] * across[2] * padded_channels
    row_tiles, column_tiles = (filter_count + tile[0] - 1) // tile[0], (column_count + tile[1] - 1) // tile[1]
    matrix, row_tile, column_tile = locate_tile(widened(tl.program_id(0), wide), row_tiles, column_tiles)
    group = matrix % groups
    filters = row_tile * tile[0] + tl.arange(0, tile[0])[:, None]
    columns = column_tile * tile[1] + tl.arange(0, tile[1])[None, :]
    tap, channels = columns // padded_channels, columns % padded_channels
    dy, dx = tap // across[2] * down[5] - down[4], tap % across[2] * across[5] - across[4]

    gradient_pointer = gradient[0] + group * known_multiple(gradient[2], gradient_vector)
    gradient_stride = known_multiple(gradient[1], gradient_vector)
    has_filter = filters < known_multiple(padded_filters, gradient_vector)
    image_pointer = image[0] + group * known_multiple(image[2], image_vector)
    pixel_stride = known_multiple(image[1], image_vector)
    taps = (dy * across[0] + dx) * pixel_stride + channels

    first, last = steps_of_split(matrix // groups, splits, pixel_count, tile[2])
    within_step = widened(tl.arange(0, tile[2]), wide)
    result = tl.full((tile[0], tile[1]), 0, tl.float32)
    for step in range(first, last):
        pixels = step * tile[2] + within_step
        offsets = pixels[None, :] * gradient_stride + filters
        a = tl.load(gradient_pointer + offsets, has_filter & (pixels[None, :] < pixel_count), 0.0)
        line, x = _divide(pixels[:, None], across[1], wide)
        item, y = _divide(line, down[1], wide)
        top, left = y * down[3], x * across[3]
        inside = _is_within(top + dy, down[0], wide) & _is_within(left + dx, across[0], wide)
        offsets = ((item * down[0] + top) * across[0] + left) * pixel_stride + taps
        b = tl.load(image_pointer + offsets, inside & (pixels[:, None] < pixel_count) & (columns < column_count), 0.0)
        result = tl.dot(rounded(a, rounds[0]), rounded(b, rounds[1]), result, input_precision=precision)

    mask = (filters < filter_count) & (columns < column_count)
    if is_padded:
        mask &= channels < channel_count
        columns = tap * channel_count + channels
    finish(result, matrix * filter_count + filters, columns, mask, None, operands)


def lower(task: Task, target: Target) -> Iterator[Launches]:
    return (_lower_weight_gradient if task.op == "conv_weight_grad" else _lower_correlation)(Launches(task), target)


def _axes(task: Task, source: View, result: View) -> tuple[_Axis, ...]:
    axes, window = [], task.attributes_as(Window)
    for d in range(2):
        kernel, stride, padding, dilation = window.kernel[d], window.stride[d], window.padding[d], window.dilation[d]
        axis = _Axis(source.sizes[2 + d], result.sizes[2 + d], kernel, stride, padding, dilation, 1, 1)
        if task.op == "conv_input_grad":
            axis = axis._replace(tap_step=stride // math.gcd(stride, dilation), phases=min(stride, axis.result))
        axes.append(axis)
    return tuple(axes)


def _is_pointwise(axes: tuple[_Axis, ...], groups: int) -> bool:
    return groups == 1 and all((a.kernel, a.stride, a.padding, a.source) == (1, 1, 0, a.result) for a in axes)


def _image(pointer: Pointer, view: View, groups: int) -> Factor:
    """The image as [groups, pixels, channels]."""
    channels = view.sizes[1] // groups
    return Factor.of(pointer, (groups, view.numel // view.sizes[1], channels), (channels, view.sizes[1], 1))


def _transposed(factor: Factor) -> Factor:
    sizes, strides = ((*each[:-2], each[-1], each[-2]) for each in (factor.sizes, factor.strides))
    return factor._replace(sizes=sizes, strides=strides)


def _image_argument(image: Factor) -> Argument:
    return image.pointer, image.strides[1], image.strides[0]


def _with_whole_vectors(launches: Launches, product: Product, image: Factor) -> Factor:
    """Pads the channels to whole vectors, such as three to four, if the copy pays."""
    channels = image.sizes[-1]
    length = padded(channels, min(image.full_vector, power_of_two_from(channels)))
    if length == channels or not repays_repacking(product, image, _LEAST_USES):
        return image
    return repack(launches, image, -1, length)


def _lower_correlation(launches: Launches, target: Target) -> Iterator[Launches]:
    task = launches.task
    source, kernels, output, groups = task.inputs[0], task.inputs[1], task.outputs[0], task.attributes_as(Window).groups
    transposed = task.op == "conv_input_grad"
    down, across = axes = _axes(task, source, output)
    image = _image(launches.input(0), source, groups)
    (outputs, inputs, *window), (output_stride, input_stride, *tap_strides) = kernels.sizes, kernels.strides
    weight = Factor.of(
        launches.input(1),
        (groups, *window, outputs // groups, inputs),
        (outputs // groups * output_stride, *tap_strides, output_stride, input_stride),
    )
    weight = _transposed(weight) if transposed else weight
    result = Result(output.numel // output.sizes[1], output.sizes[1])
    if _is_pointwise(axes, groups):
        right = Factor(weight.pointer, weight.sizes[2:], weight.strides[2:])
        yield from matmul.multiply(launches, target, image, right, result)
        return

    batch, filters = output.sizes[0], weight.sizes[-2]
    pixels = batch * math.prod(ceil_div(axis.result, axis.phases) for axis in axes)
    taps = math.prod(ceil_div(axis.kernel, axis.tap_step) for axis in axes)
    product = Product.of(task, groups * down.phases * across.phases, pixels, filters, taps * image.sizes[-1])
    image = _with_whole_vectors(launches, product, image)
    channels = image.sizes[-1]
    product = product._replace(depth=taps * channels)
    weight = _fast_weight(launches, product, target, weight, channels)
    tiles = dot_tiles(product, target, (1, image.vector(-1)), weight.vectors())

    for tile, splits in tilings(product, target, tiles):
        yield launch_split(
            launches,
            target,
            result,
            splits,
            _correlate,
            product.tile_count(tile),
            ceil_div(product.rows, tile.rows) * down.phases * across.phases,
            _image_argument(image),
            (weight.pointer, weight.sizes[-2:], weight.strides),
            *map(tuple, axes),
            (Count(batch), groups, filters, channels),
            tile=tile.shape,
            slices=product.slices(tile),
            image_vector=image.vector(-1),
            weight_vectors=weight.vectors(),
            one_tap_a_step=channels % tile.depth == 0,
            transposed=transposed,
            rounds=roundings(product, image, weight),
            precision=product.precision,
            warps=tile.warps,
            stages=tile.stages,
        )


def _fast_weight(launches: Launches, product: Product, target: Target, weight: Factor, channels: int) -> Factor:
    """Repacks the weight if it must or if that pays. `channels` includes the image's padding, which needs zeros."""
    dimensions = fast_dimensions(product, target, is_right=True)
    is_rounded_ahead = wants_rounded_copy(product, target, weight) and repays_repacking(product, weight, _LEAST_USES)
    if channels != weight.sizes[-1] or is_rounded_ahead:
        weight = repack(launches, weight, -1, channels)
        if -1 in dimensions:
            return weight
    if any(weight.vector(d) == weight.full_vector for d in dimensions):
        return weight
    # Padding the channels alone would move the taps within the depth.
    by_channels = dimensions[0] == -1 and (channels % weight.full_vector == 0 or -2 not in dimensions)
    if not repays_repacking(product, weight, _LEAST_USES) or (by_channels and weight.strides[-1] == 1):
        return weight
    if by_channels:
        return repack(launches, weight, -1, channels)
    return repack(launches, weight, -2, padded(weight.sizes[-2], weight.full_vector))


def _lower_weight_gradient(launches: Launches, target: Target) -> Iterator[Launches]:
    task = launches.task
    groups, output = task.attributes_as(Window).groups, task.outputs[0]
    down, across = axes = _axes(task, task.inputs[1], task.inputs[0])
    gradient, image = (_image(launches.input(i), task.inputs[i], groups) for i in range(2))
    result = Result(output.sizes[0], output.numel // output.sizes[0], takes_epilogue=False)
    if _is_pointwise(axes, groups):
        yield from matmul.multiply(launches, target, _transposed(gradient), _transposed(image), result)
        return

    (_, pixels, filters), channels = gradient.sizes, image.sizes[-1]
    product = Product.of(task, groups, filters, result.columns, pixels)
    gradient, image = (_with_whole_vectors(launches, product, factor) for factor in (gradient, image))
    product = product._replace(columns=down.kernel * across.kernel * image.sizes[-1])
    tiles = dot_tiles(product, target, (gradient.vector(-1), 1), (image.vector(-1), 1))

    for tile, splits in tilings(product, target, tiles):
        yield launch_split(
            launches,
            target,
            result,
            splits,
            _weight_gradient,
            product.tile_count(tile),
            ceil_div(product.rows, tile.rows),
            _image_argument(gradient),
            _image_argument(image),
            *map(tuple, axes),
            (Count(pixels), groups, filters, channels, gradient.sizes[-1], image.sizes[-1]),
            tile=tile.shape,
            gradient_vector=gradient.vector(-1),
            image_vector=image.vector(-1),
            is_padded=image.sizes[-1] != channels,
            rounds=roundings(product, gradient, image),
            precision=product.precision,
            warps=tile.warps,
            stages=tile.stages,
        )
