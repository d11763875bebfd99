"""Products of int8 tensors with zero points, as one product and corrections for its epilogue.

The sum of (a - za)(b - zb) is that of a b, less za times the sum of b, less zb times that of
a - za. In int32 that is exact, even where a term wraps.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from rockfuse.graph.constants import folded
from rockfuse.graph.ops import pooling
from rockfuse.graph.ops.convolution import direction
from rockfuse.graph.ops.indexing import take_rows
from rockfuse.graph.primitives import convert, expand, iota, reduce, splat, view
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import Shape, bound, bounds, ceil_div, is_open, volume
from rockfuse_dialects.transforms import Merge, Unmerge
from rockfuse_runtime import dtypes

# Past so many terms in the table of borders, its entries are convolved in each call.
_MAX_BORDER_TERMS = 1 << 24


def matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """Of matrices or stacks of them. The zero points broadcast, and do not change along K."""
    y = a @ b
    if a_zero is not None:
        y = y - folded(a_zero * _sum(b, [b.ndim - 2]).unsqueeze(-2))
    if b_zero is not None:
        sums = _sum(a, [a.ndim - 1]).unsqueeze(-1)
        y = y - b_zero * folded(sums if a_zero is None else sums - a_zero * a.shape[-1])
    return y


def convolve(
    x: Tensor, x_zero: Tensor | None, w: Tensor, w_zero: Tensor | None, geometry: Geometry
) -> Tensor:
    """`x_zero` is a scalar, and `w_zero` a scalar or a vector. Padding stands for `x_zero`."""
    shape = geometry.output_shape(x.shape, w.shape)
    y = direction("conv", x, w, shape, geometry, -1)
    if x_zero is not None:
        y = y - _within_image(x, x_zero, w, shape, geometry)
    if w_zero is not None:
        filters = view(w_zero, *[Merge(1, 0)] * geometry.rank) if w_zero.ndim else w_zero
        y = y - filters * _window_sums(x, x_zero, w, geometry)
    return y


def of_constant_image(
    kind: str, x: Tensor, number: Tensor, w: Tensor, shape: Shape, geometry: Geometry
) -> Tensor:
    """The convolution of one image that is `number` everywhere."""
    ones = splat(x, 1, (1, *x.shape[1:]), dtypes.INT8)
    return direction(kind, ones, w, (1, *shape[1:]), geometry, -1) * number


def _within_image(x: Tensor, zero: Tensor, w: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
    """`zero` times the sum of the weights that fall on the image, and not on its padding.

    That depends only on how many taps hang over each edge. So it is a row of a small table.
    """
    taps, spatial = bounds(w.shape[2:]), [Merge(1, 0)] * geometry.rank
    sums = view(_sum(w, [1]), Merge(1, geometry.rank))
    overhangs = [
        [min(ceil_div(bound(pad), gap), count) + 1 for pad in pads]
        for count, gap, *pads in zip(
            taps, geometry.dilations, geometry.pads_before, geometry.pads_after, strict=True
        )
    ]
    classes = math.prod(map(math.prod, overhangs))
    if classes == 1:
        return view(folded(_sum(sums, [1]) * zero), *spatial)
    if classes * volume(sums.shape) > _MAX_BORDER_TERMS or is_open(w.shape[0]):
        return of_constant_image("conv", x, zero, w, shape, geometry)

    masks, rows = [], splat(x, 0, (), dtypes.INT32)
    for axis, (count, (firsts, lasts)) in enumerate(zip(taps, overhangs, strict=True)):
        first, last, tap = np.ogrid[:firsts, :lasts, :count]
        masks.append(((tap >= first) & (tap < count - last)).reshape(-1, count))
        gap = geometry.dilations[axis]
        start = iota(x, shape[2 + axis]) * geometry.strides[axis] - geometry.pads_before[axis]
        past = start + ((count - 1) * gap + 1 - x.shape[2 + axis])
        ahead, behind = (-(start // gap)).clamp(0, count), (-(-past // gap)).clamp(0, count)
        rows = rows[..., None] * (firsts * lasts) + (ahead * lasts + behind)
    chosen = x.graph.constant(functools.reduce(np.kron, masks), dtypes.INT32)
    table = folded(_sum(chosen[:, None] * sums, [2]) * zero)
    taken = take_rows(table, expand(folded(rows), (shape[0], *shape[2:])))
    return taken.permute(0, -1, *range(1, taken.ndim - 1))


def _window_sums(x: Tensor, zero: Tensor | None, w: Tensor, geometry: Geometry) -> Tensor:
    """For each result, the sum of the inputs that it takes, less their zero point."""
    groups = geometry.groups
    pixels = _sum(view(x, Unmerge(1, (groups, w.shape[1]))), [2])
    pixels = pixels if zero is None else pixels - zero * w.shape[1]
    pixels = pooling.pool(pixels, "sum", w.shape[2:], geometry)
    each = (pixels.shape[0], groups, w.shape[0] // groups, *pixels.shape[2:])
    return view(expand(pixels.unsqueeze(2), each), Merge(1, 2))


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return folded(reduce(convert(x, dtypes.INT32), "sum", axes))
