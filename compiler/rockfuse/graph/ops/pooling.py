"""Pooling: a reduction over a view of windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockfuse.graph import pointwise
from rockfuse.graph.operation import Ints, operation, per_axis
from rockfuse.graph.ops.arithmetic import div
from rockfuse.graph.ops.reductions import mean
from rockfuse.graph.ops.shapes import cat, narrow
from rockfuse.graph.primitives import (
    convert,
    first_maximum,
    float_type,
    positions,
    reduce,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import Symbol, bound, bounds, ceil_div
from rockfuse_runtime import Error


def _named(function: Any, name: str) -> Any:
    function.__name__ = function.__qualname__ = name
    return operation(function)


def _max_pool(rank: int) -> Any:
    def max_pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        taps, geometry = geometry_of(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return pool(input, "max", taps, geometry)

    return _named(max_pool, f"max_pool{rank}d")


def _avg_pool(rank: int) -> Any:
    def avg_pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        taps, geometry = geometry_of(input, rank, kernel_size, stride, padding, 1, ceil_mode)
        margins = [(it, it) if count_include_pad else (0, 0) for it in geometry.pads_before]
        counts = window_sizes(_image(input, rank), taps, geometry, margins)
        divisor: Any = divisor_override or int(counts.max())
        if not divisor_override and counts.min() != counts.max():
            divisor = input.graph.constant(counts, "float32")
        sums, dtype = pool(widen(input), "sum", taps, geometry), float_type(input)
        # Rounding to 16 bits hides the reciprocal's error, and the gradient divides at every tap.
        return convert(sums * (1 / divisor) if dtype.itemsize == 2 else sums / divisor, dtype)

    return _named(avg_pool, f"avg_pool{rank}d")


def _adaptive_avg_pool(rank: int) -> Any:
    def adaptive_avg_pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        image = _image(input, rank)
        if isinstance(output_size, Sequence) and len(output_size) == rank:
            pairs = zip(image, output_size, strict=True)
            output_size = [size if wanted is None else wanted for size, wanted in pairs]
        counts = per_axis("output_size", output_size, rank, 1)
        if all(size % count == 0 for size, count in zip(image, counts, strict=True)):
            taps = [size // count for size, count in zip(image, counts, strict=True)]
            return (avg_pool1d, avg_pool2d, avg_pool3d)[rank - 1](input, taps)
        x = widen(input)
        for axis, size, count in zip(range(-rank, 0), image, counts, strict=True):
            spans = [(i * size // count, ceil_div((i + 1) * size, count)) for i in range(count)]
            bins = [narrow(x, axis, start, stop - start) for start, stop in spans]
            x = cat([mean(part, axis, keepdim=True) for part in bins], axis)
        return convert(x, float_type(input))

    return _named(adaptive_avg_pool, f"adaptive_avg_pool{rank}d")


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


def _image(x: Tensor, rank: int) -> tuple[int, ...]:
    if x.ndim not in (rank + 1, rank + 2):
        raise Error(
            f"the input must have {rank + 1} or {rank + 2} axes, but its shape is {x.shape}"
        )
    if any(isinstance(size, Symbol) or not size for size in x.shape[-rank:]):
        raise Error(f"the pooled axes of {x.shape} must have a fixed size above zero")
    return bounds(x.shape[-rank:])


def geometry_of(
    x: Tensor, rank: int, size: Ints, stride: Ints | None, padding: Ints, gap: Ints, ceil_mode: bool
) -> tuple[tuple[int, ...], Geometry]:
    taps, pads = per_axis("kernel_size", size, rank, 1), per_axis("padding", padding, rank, 0)
    strides = taps if stride in (None, [], ()) else per_axis("stride", stride, rank, 1)
    dilations, after = per_axis("dilation", gap, rank, 1), list(pads)
    for axis, length in enumerate(_image(x, rank)):
        pad, step, span = pads[axis], strides[axis], dilations[axis] * (taps[axis] - 1) + 1
        if 2 * pad > span:
            raise Error(f"padding {padding} must be at most half of the window {size}")
        extra = -(length + 2 * pad - span) % step
        # Rounding up adds a window only if it starts before the padding behind.
        if ceil_mode and pad + extra < span:
            after[axis] += extra
    return taps, Geometry(strides, dilations, pads, tuple(after))


def pool(x: Tensor, combine: str, taps: tuple[int, ...], geometry: Geometry) -> Tensor:
    first = x.ndim - geometry.rank
    fill = pointwise.neutral(combine, x.dtype)
    windows = view(x, *geometry.windows(first, x.shape[first:], taps, fill))
    return reduce(windows, combine, range(first + 1, windows.ndim, 2), shares_ties=False)


def winners(
    x: Tensor,
    taps: tuple[int, ...],
    geometry: Geometry,
    order: Sequence[int],
    *,
    across_images: bool,
) -> Tensor:
    """Where each window's first maximum lies. `order` lists the spatial axes, the fastest first."""
    first, rank = x.ndim - geometry.rank, geometry.rank
    windows = view(
        x, *geometry.windows(first, x.shape[first:], taps, pointwise.neutral("max", x.dtype))
    )
    axes = [*range(first), *range(first, windows.ndim, 2), *range(first + 1, windows.ndim, 2)]
    tap = first_maximum(windows.permute(axes), rank)
    place, stride = tap * 0, 1
    for axis in order:
        own = div(tap, math.prod(taps[axis + 1 :]), rounding_mode="trunc")
        own -= div(own, taps[axis], rounding_mode="trunc") * taps[axis]
        start = (
            positions(tap, first + axis, tap.dtype) * geometry.strides[axis]
            - geometry.pads_before[axis]
        )
        place += (start + own * geometry.dilations[axis]) * stride
        stride *= bound(x.shape[first + axis])
    for axis in reversed(range(first)) if across_images else ():
        place += positions(tap, axis, tap.dtype) * stride
        stride *= bound(x.shape[axis])
    return place


def window_sizes(
    image: tuple[int, ...],
    taps: tuple[int, ...],
    geometry: Geometry,
    margins: Sequence[tuple[int, int]],
) -> Any:
    """How many taps of each window lie in the image, or in the `margins` around each axis."""
    lengths = []
    for axis, count in enumerate(geometry.positions(image, taps)):
        before, behind = margins[axis]
        starts = np.arange(count) * geometry.strides[axis] - geometry.pads_before[axis]
        places = starts[:, None] + np.arange(taps[axis]) * geometry.dilations[axis]
        lengths.append(((places >= -before) & (places < image[axis] + behind)).sum(1))
    return functools.reduce(np.multiply.outer, lengths)
