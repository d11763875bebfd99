"""Pooling: a reduction over a view of windows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockfuse.graph import pointwise
from rockfuse.graph.limits import check_shape, check_table
from rockfuse.graph.operation import (
    Ints,
    Sizes,
    fixed,
    operation,
    per_axis,
    require_at_most,
    sizes_per_axis,
)
from rockfuse.graph.ops.arithmetic import div
from rockfuse.graph.ops.reductions import mean
from rockfuse.graph.primitives import (
    bin_sums,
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
from rockfuse_dialects.sizes import (
    Shape,
    Size,
    bound,
    bounds,
    exact_quotient,
    is_at_most,
    is_open,
    minimum,
    product,
    volume,
)
from rockfuse_dialects.transforms import Embed, Merge, Pad, Unmerge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

_MAX_TABLED_BINS = 1 << 20


def _named(function: Any, name: str) -> Any:
    function.__name__ = function.__qualname__ = name
    return operation(function)


def _max_pool(rank: int) -> Any:
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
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
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Size | None = None,
    ) -> Tensor:
        taps, geometry = geometry_of(input, rank, kernel_size, stride, padding, 1, ceil_mode)
        margins = [(it, it) if count_include_pad else (0, 0) for it in geometry.pads_before]
        totals = pool(input if input.dtype == dtypes.INT64 else widen(input), "sum", taps, geometry)
        divisor: Any = (
            size_of(input, divisor_override)
            if divisor_override
            else divisors(input, taps, geometry, margins)
        )
        if input.dtype == dtypes.INT64:
            whole = convert(divisor, input.dtype) if isinstance(divisor, Tensor) else divisor
            return div(totals, whole, rounding_mode="trunc")
        return _average(totals, divisor, float_type(input))

    return _named(avg_pool, f"avg_pool{rank}d")


def _adaptive_avg_pool(rank: int) -> Any:
    def adaptive_avg_pool(input: Tensor, output_size: Size | Sequence[Size | None]) -> Tensor:
        image = _image(input, rank)
        if isinstance(output_size, Sequence) and len(output_size) == rank:
            pairs = zip(image, output_size, strict=True)
            output_size = [size if wanted is None else wanted for size, wanted in pairs]
        counts = sizes_per_axis(input, "output_size", output_size, rank, 1)
        return adaptive_average(input, counts)

    return _named(adaptive_avg_pool, f"adaptive_avg_pool{rank}d")


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


def adaptive_average(x: Tensor, counts: Sequence[Size]) -> Tensor:
    """Averages the last axes of `x` in `counts` bins, which overlap where they do not divide."""
    rank = len(counts)
    image = _image(x, rank)
    check_shape((*x.shape[:-rank], *counts))
    taps = [exact_quotient(size, count) for size, count in zip(image, counts, strict=True)]
    if rank <= 3 and None not in taps and not is_open(*image, *counts):
        return (avg_pool1d, avg_pool2d, avg_pool3d)[rank - 1](x, taps)
    even = [(count, width) for count, width in zip(counts, taps, strict=True) if width]
    if len(even) == rank:
        first = x.ndim - rank
        bins = view(widen(x), *(Unmerge(first + 2 * axis, it) for axis, it in enumerate(even)))
        return convert(mean(bins, list(range(first + 1, bins.ndim, 2))), float_type(x))
    for size, count in zip(image, counts, strict=True):
        complaint = f"{count} bins over {size} elements are past the range of 64-bit positions"
        require_at_most(x, size * count, 2**62, complaint)
    sums = bin_sums(widen(x), tuple(counts))
    return _average(sums, _bin_areas(sums, image), float_type(x))


def _bin_areas(sums: Tensor, image: Shape) -> Tensor:
    """A table. At open sizes, each result works its own out, which takes no kernel."""
    counts = sums.shape[-len(image) :]
    if not is_open(*image, *counts) and volume(counts) <= _MAX_TABLED_BINS:
        pairs = zip(bounds(image), bounds(counts), strict=True)
        lengths = ((np.arange(n) * size % n + size + n - 1) // n for size, n in pairs)
        return sums.graph.constant(functools.reduce(np.multiply.outer, lengths), "float32")
    area = splat(sums, 1, sums.shape, dtypes.FLOAT32)
    for axis, size in enumerate(image, sums.ndim - len(image)):
        count = sums.shape[axis]
        dtype = dtypes.INT32 if bound((size + 1) * (count + 1)) < 2**31 else dtypes.INT64
        start = expand(positions(sums, axis, dtype), sums.shape) * size
        stop = elementwise("quotient", start + (size + count - 1), count)
        area *= widen(stop - elementwise("quotient", start, count))
    return area


def _average(totals: Tensor, divisor: Any, dtype: DType) -> Tensor:
    """Rounding to 16 bits hides the reciprocal's error, and the gradient divides at every tap."""
    return convert(totals * (1 / divisor) if dtype.itemsize == 2 else totals / divisor, dtype)


def _image(x: Tensor, rank: int) -> Shape:
    if x.ndim not in (rank + 1, rank + 2):
        raise Error(
            f"the input must have {rank + 1} or {rank + 2} axes, but its shape is {x.shape}"
        )
    for size in x.shape[-rank:]:
        require_at_most(x, 1, size, f"the pooled axes of {x.shape} must not be empty")
    return x.shape[-rank:]


def geometry_of(
    x: Tensor,
    rank: int,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    gap: Ints,
    ceil_mode: bool,
) -> tuple[Shape, Geometry]:
    taps = sizes_per_axis(x, "kernel_size", size, rank, 1)
    pads = sizes_per_axis(x, "padding", padding, rank, 0)
    # Unlike a convolution's, these may be open: they reach the lowering only within a view.
    strides: Any = taps
    if stride is not None and stride not in ([], ()):
        strides = sizes_per_axis(x, "stride", stride, rank, 1)
    dilations, after = per_axis("dilation", gap, rank, 1), list(pads)
    for axis, length in enumerate(_image(x, rank)):
        pad, step, span = pads[axis], strides[axis], dilations[axis] * (taps[axis] - 1) + 1
        complaint = f"padding {padding} must be at most half of the window {size}"
        require_at_most(x, 2 * pad, span, complaint)
        # Rounding up adds a window only if it starts before the padding behind.
        extra, room = -(length + 2 * pad - span) % step, span - pad - 1
        if ceil_mode and is_open(extra, room):  # padding that no window reaches does no harm
            after[axis] += minimum(step - 1, room)
        elif ceil_mode and extra <= room:
            after[axis] += extra
    return taps, Geometry(strides, dilations, pads, tuple(after))


def _windows(x: Tensor, taps: Shape, geometry: Geometry, fill: float) -> Tensor:
    first = x.ndim - geometry.rank
    chain = geometry.windows(first, x.shape[first:], taps, fill)
    for condition in geometry.conditions(x.shape[first:], taps):
        x.graph.require(condition)
    return view(x, *chain)


def pool(x: Tensor, combine: str, taps: Shape, geometry: Geometry) -> Tensor:
    first = x.ndim - geometry.rank
    windows = _windows(x, taps, geometry, pointwise.neutral(combine, x.dtype))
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
        count, taps = windows.shape[first + axis :: geometry.rank]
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
    taps: Shape,
    geometry: Geometry,
    order: Sequence[int],
    *,
    across_images: bool,
) -> Tensor:
    """Where each window's first maximum lies. `order` lists the spatial axes, the fastest first."""
    first = x.ndim - geometry.rank
    windows = _windows(x, taps, geometry, pointwise.neutral("max", x.dtype))
    tap = winning_taps(_taps_last(windows, first), geometry)
    place = tap * 0
    stride: Size = 1
    for axis in order:
        own = div(tap, product(taps[axis + 1 :]), rounding_mode="trunc")
        own -= div(own, taps[axis], rounding_mode="trunc") * taps[axis]
        start = (
            positions(tap, first + axis, tap.dtype) * geometry.strides[axis]
            - geometry.pads_before[axis]
        )
        place += (start + own * geometry.dilations[axis]) * stride
        stride *= x.shape[first + axis]
    for axis in reversed(range(first)) if across_images else ():
        place += positions(tap, axis, tap.dtype) * stride
        stride *= x.shape[axis]
    return place


def divisors(
    x: Tensor, taps: Shape, geometry: Geometry, margins: Sequence[tuple[Size, Size]]
) -> Tensor | int:
    """How many taps of each window lie in the image, or in the `margins` around each axis."""
    image = x.shape[x.ndim - geometry.rank :]
    pads = zip(geometry.pads_before, geometry.pads_after, strict=True)
    covered = [all(map(is_at_most, *sides)) for sides in zip(pads, margins, strict=True)]
    if all(covered):
        return size_of(x, product(taps))
    sizes = (*image, *taps, *geometry.strides, *geometry.pads_before, *geometry.pads_after)
    if not is_open(*sizes, *itertools.chain(*margins)):
        table = window_sizes(image, taps, geometry, margins)
        uniform = table.min() == table.max()
        return int(table.max()) if uniform else x.graph.constant(table, "float32")
    total = splat(x, 1, (), dtypes.INT64)
    for axis, count in enumerate(geometry.positions(image, taps)):
        if covered[axis]:
            total = total[..., None] * taps[axis]
            continue
        (before, behind), gap = margins[axis], geometry.dilations[axis]
        starts = iota(x, count) * geometry.strides[axis] - geometry.pads_before[axis]
        first, stop = (
            elementwise("quotient", edge + (gap - 1) - starts, gap).clamp(0, taps[axis])
            for edge in (-before, image[axis] + behind)
        )
        total = total[..., None] * (stop - first)
    return total


def window_sizes(
    image: Shape, taps: Shape, geometry: Geometry, margins: Sequence[tuple[Size, Size]]
) -> Any:
    """`divisors` as a table, where all sizes are fixed."""
    number = functools.partial(fixed, what="an axis of a table")
    lengths, windows = [], list(map(number, geometry.positions(image, taps)))
    check_table(math.prod(windows), "the sizes of the windows")
    for axis, count in enumerate(windows):
        (before, behind), gap = margins[axis], geometry.dilations[axis]
        starts = np.arange(count) * geometry.strides[axis] - number(geometry.pads_before[axis])
        edges = map(number, (-before, image[axis] + behind))
        first, stop = ((-((starts - edge) // gap)).clip(0, number(taps[axis])) for edge in edges)
        lengths.append(stop - first)
    return functools.reduce(np.multiply.outer, lengths)
