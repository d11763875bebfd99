"""Pooling: a reduction over a view of windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockfuse.graph import pointwise
from rockfuse.graph.limits import check_shape, check_table
from rockfuse.graph.operation import Ints, fixed, operation, per_axis
from rockfuse.graph.ops.arithmetic import div, where
from rockfuse.graph.ops.indexing import index_select
from rockfuse.graph.ops.reductions import mean
from rockfuse.graph.ops.shapes import cat, narrow
from rockfuse.graph.primitives import (
    Operand,
    convert,
    elementwise,
    expand,
    first_maximum,
    float_type,
    iota,
    positions,
    reduce,
    size_of,
    splat,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import bounds, ceil_div
from rockfuse_dialects.transforms import Embed, Merge, Pad, Unmerge
from rockfuse_runtime import Error, dtypes

# Up to so many bins are slices, which fuse. More are gathered, so that the graph stays small.
_FEW_BINS = 16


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
        return_indices: bool = False,
    ) -> Any:
        taps, geometry = geometry_of(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
        maxima = pool(input, "max", taps, geometry)
        if not return_indices:
            return maxima
        return maxima, winners(input, taps, geometry, range(rank)[::-1], across_images=False)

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
        totals = pool(input if input.dtype == dtypes.INT64 else widen(input), "sum", taps, geometry)
        divisor: Any = divisor_override or math.prod(taps)
        if not divisor_override and geometry.pads_after != tuple(after for _, after in margins):
            counts = window_sizes(_image(input, rank), taps, geometry, margins)
            uniform = counts.min() == counts.max()
            divisor = int(counts.max()) if uniform else input.graph.constant(counts, "float32")
        if input.dtype == dtypes.INT64:
            whole = convert(divisor, input.dtype) if isinstance(divisor, Tensor) else divisor
            return div(totals, whole, rounding_mode="trunc")
        dtype = float_type(input)
        # Rounding to 16 bits hides the reciprocal's error, and the gradient divides at every tap.
        return convert(totals * (1 / divisor) if dtype.itemsize == 2 else totals / divisor, dtype)

    return _named(avg_pool, f"avg_pool{rank}d")


def _adaptive_avg_pool(rank: int) -> Any:
    def adaptive_avg_pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        image = _image(input, rank)
        if isinstance(output_size, Sequence) and len(output_size) == rank:
            pairs = zip(image, output_size, strict=True)
            output_size = [size if wanted is None else wanted for size, wanted in pairs]
        counts = per_axis("output_size", output_size, rank, 1)
        return adaptive_average(input, counts)

    return _named(adaptive_avg_pool, f"adaptive_avg_pool{rank}d")


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


def adaptive_average(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Averages the last axes of `x` in `counts` bins, which overlap where they do not divide."""
    rank = len(counts)
    image = _image(x, rank)
    check_shape((*x.shape[:-rank], *counts))
    if rank <= 3 and all(size % count == 0 for size, count in zip(image, counts, strict=True)):
        taps = [size // count for size, count in zip(image, counts, strict=True)]
        return (avg_pool1d, avg_pool2d, avg_pool3d)[rank - 1](x, taps)
    y = widen(x)
    for axis, size, count in zip(range(x.ndim - rank, x.ndim), image, counts, strict=True):
        y = _bin_means(y, axis, size, count)
    return convert(y, float_type(x))


def _bin_means(x: Tensor, axis: int, size: int, count: int) -> Tensor:
    if size % count == 0:
        return mean(view(x, Unmerge(axis, (count, size // count))), axis + 1)
    if count <= _FEW_BINS:
        spans = [(i * size // count, ceil_div((i + 1) * size, count)) for i in range(count)]
        bins = [narrow(x, axis, start, stop - start) for start, stop in spans]
        return cat([mean(part, axis, keepdim=True) for part in bins], axis)
    if size * count >= 2**63:
        raise Error(f"{count} bins over {size} elements are past the range of 64-bit positions")
    numbers = iota(x, count, dtypes.INT64)[:, None]
    starts = elementwise("quotient", numbers * size, count)
    stops = elementwise("quotient", numbers * size + (size + count - 1), count)
    places = starts + iota(x, ceil_div(size, count) + 1, dtypes.INT64)
    taken = view(index_select(x, axis, places.flatten()), Unmerge(axis, places.shape))
    trailing = [Merge(2, 0)] * (x.ndim - axis - 1)
    sums = where(view(places < stops, *trailing), taken, 0).sum(axis + 1)
    return sums / view(stops - starts, *trailing)[:, 0]


def _image(x: Tensor, rank: int) -> tuple[int, ...]:
    if x.ndim not in (rank + 1, rank + 2):
        raise Error(
            f"the input must have {rank + 1} or {rank + 2} axes, but its shape is {x.shape}"
        )
    if 0 in x.shape[-rank:]:
        raise Error(f"the pooled axes of {x.shape} must not be empty")
    return tuple(fixed(size, "a pooled axis") for size in x.shape[-rank:])


def geometry_of(
    x: Tensor, rank: int, size: Ints, stride: Ints | None, padding: Ints, gap: Ints, ceil_mode: bool
) -> tuple[tuple[int, ...], Geometry]:
    taps, pads = per_axis("kernel_size", size, rank, 1), per_axis("padding", padding, rank, 0)
    strides = taps if stride is None or stride in ([], ()) else per_axis("stride", stride, rank, 1)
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
    return reduce(windows, combine, range(first + 1, windows.ndim, 2), pooling=geometry)


def winning_taps(windows: Tensor, geometry: Geometry) -> Tensor:
    """The first maximum of each window, whose taps are the last axes. It is never padding.

    Padding ties only with a window that holds nothing but the least value. What lies behind the
    image loses that tie anyway, by coming later.
    """
    if not any(geometry.pads_before):
        return first_maximum(windows, geometry.rank)
    # As one padded view of a constant, the mask is bounds checks alone, and is never stored.
    first = windows.ndim - 2 * geometry.rank
    mask = splat(windows, True, windows.shape[:first], dtypes.BOOL)
    for axis, before in enumerate(geometry.pads_before):
        count, taps = bounds(windows.shape[first + axis :: geometry.rank])
        stride, gap = geometry.strides[axis], geometry.dilations[axis]
        reach, last = (count - 1) * stride + (taps - 1) * gap + 1, mask.ndim
        mask = expand(view(mask, Merge(last, 0)), (*mask.shape, reach))
        mask = view(mask, Pad(last, before, 0), Embed(last, (count, taps), (stride, gap)))
    return first_maximum(windows, geometry.rank, _taps_last(mask, first))


def _taps_last(windows: Tensor, first: int) -> Tensor:
    """From the axis `first` on, positions and taps alternate in `windows`."""
    places, taps = range(first, windows.ndim, 2), range(first + 1, windows.ndim, 2)
    return windows.permute([*range(first), *places, *taps])


def winners(
    x: Tensor,
    taps: tuple[int, ...],
    geometry: Geometry,
    order: Sequence[int],
    *,
    across_images: bool,
) -> Tensor:
    """Where each window's first maximum lies. `order` lists the spatial axes, the fastest first."""
    first = x.ndim - geometry.rank
    windows = view(
        x, *geometry.windows(first, x.shape[first:], taps, pointwise.neutral("max", x.dtype))
    )
    tap = winning_taps(_taps_last(windows, first), geometry)
    place = tap * 0
    stride: Operand = 1
    for axis in order:
        own = div(tap, math.prod(taps[axis + 1 :]), rounding_mode="trunc")
        own -= div(own, taps[axis], rounding_mode="trunc") * taps[axis]
        start = (
            positions(tap, first + axis, tap.dtype) * geometry.strides[axis]
            - geometry.pads_before[axis]
        )
        place += (start + own * geometry.dilations[axis]) * stride
        stride *= size_of(x, x.shape[first + axis])
    for axis in reversed(range(first)) if across_images else ():
        place += positions(tap, axis, tap.dtype) * stride
        stride *= size_of(x, x.shape[axis])
    return place


def window_sizes(
    image: tuple[int, ...],
    taps: tuple[int, ...],
    geometry: Geometry,
    margins: Sequence[tuple[int, int]],
) -> Any:
    """How many taps of each window lie in the image, or in the `margins` around each axis."""
    lengths, windows = [], geometry.positions(image, taps)
    check_table(math.prod(windows), "the sizes of the windows")
    for axis, count in enumerate(windows):
        (before, behind), gap = margins[axis], geometry.dilations[axis]
        starts = np.arange(count) * geometry.strides[axis] - geometry.pads_before[axis]
        first, stop = (-((starts - edge) // gap) for edge in (-before, image[axis] + behind))
        lengths.append(stop.clip(0, taps[axis]) - first.clip(0, taps[axis]))
    return functools.reduce(np.multiply.outer, lengths)
