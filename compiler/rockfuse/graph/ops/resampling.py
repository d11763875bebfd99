"""Resizing. Along each axis, a result is a weighted sum of a few of the source's elements.

Source positions are worked out as PyTorch's CPU kernels do, in float32: at a boundary between two
pixels, the rounding decides which one is taken.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockfuse.graph.limits import check_shape, check_table
from rockfuse.graph.operation import Ints, fixed, operation, per_axis
from rockfuse.graph.ops.indexing import index_select
from rockfuse.graph.ops.pooling import adaptive_average
from rockfuse.graph.primitives import convert, view, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Expression, Size, bound
from rockfuse_dialects.transforms import Broadcast, Merge, Unmerge
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import unknown

_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area")
# Up to this sum of output height and width, PyTorch runs its channels-last kernel on any layout.
_SMALL_IMAGE = 128


@operation
def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    if mode not in _MODES:
        raise unknown("mode", mode, _MODES)
    if (size is None) == (scale_factor is None) or input.ndim < 3:
        raise Error("needs (batch, channels, ...), and one of size and scale_factor")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise Error(f"antialias is for the modes bilinear and bicubic, not {mode}")
    image = input.shape[2:]
    scales = None if scale_factor is None else _scales(scale_factor, len(image))
    sizes = per_axis("size", size, len(image), 1) if scales is None else map(_scaled, image, scales)
    scales = None if recompute_scale_factor else scales
    return resize(input, tuple(sizes), mode, scales, bool(align_corners), antialias=antialias)


def _scales(scale_factor: Any, rank: int) -> list[float]:
    scales = list(scale_factor) if isinstance(scale_factor, tuple | list) else [scale_factor]
    valid = all(isinstance(scale, int | float) and 0 < scale < 2**63 for scale in scales)
    if not valid or len(scales) not in (1, rank):
        raise Error(
            f"scale_factor must be a positive number, or one for each of {rank} axes, "
            f"not {scale_factor!r}"
        )
    return scales * (rank // len(scales))


def _scaled(length: Size, scale: float) -> Size:
    if isinstance(length, Expression) and scale == int(scale):
        return length * int(scale)
    return int(fixed(length, "an axis that is resized by a fraction") * float(scale))


def resize(
    x: Tensor,
    sizes: Sequence[Size],
    mode: str,
    scales: Sequence[float | None] | None = None,
    align_corners: bool = False,
    *,
    antialias: bool = False,
    channels_last: bool | None = None,
) -> Tensor:
    """ATen's upsample ops: `sizes` gives the result, and `scales`, if any, place its pixels.

    PyTorch has two kernels for the nearest modes, which now and then pick different pixels.
    `channels_last` chooses one; the default is the one that a contiguous tensor gets.
    """
    check_shape((*x.shape[:2], *sizes))
    if 0 in (*x.shape[2:], *sizes):
        raise Error(f"cannot resize {x.shape[2:]} to {tuple(sizes)}: no size may be zero")
    if mode == "area":
        return adaptive_average(x, [fixed(size, "an averaged axis") for size in sizes])
    check_table(
        sum(bound(new) for new, old in zip(sizes, x.shape[2:], strict=True) if new != old),
        "the result's positions",
    )
    if channels_last is None:
        channels_last = len(sizes) == 2 and sum(map(bound, sizes)) <= _SMALL_IMAGE
    y = x
    for axis, (size, scale) in enumerate(zip(sizes, scales or [None] * len(sizes), strict=True), 2):
        length, nearest = x.shape[axis], mode.startswith("nearest")
        if isinstance(length, Expression) or isinstance(size, Expression):
            _check_open(length, size, scale, nearest)
        step, count = (
            _step(bound(length), bound(size), scale, align_corners and not nearest),
            bound(size),
        )
        if size == length and (step == 1 or antialias or mode.endswith("linear")):
            continue
        if nearest:
            y = pick(y, axis, _nearest(bound(length), count, step, mode, channels_last))
        elif antialias:
            y = blend(y, axis, *_antialiased(bound(length), count, step, mode))
        else:
            places = _times(np.arange(count), step) if align_corners else _centres(count, step)
            cubic = -0.75 if mode == "bicubic" else None
            y = blend(y, axis, *taps(places if cubic else np.maximum(places, 0), cubic))
    return convert(y, x.dtype)


def _check_open(length: Size, size: Size, scale: float | None, nearest: bool) -> None:
    """Only a repeat of each element is the same at every size that an open axis can take."""
    factor = bound(size) // bound(length)
    if size != length * factor or scale not in (None, factor) or not (nearest or factor == 1):
        raise Error(
            f"cannot resize an axis from {length} to {size}: an open size takes only the "
            "nearest modes, with a whole scale_factor"
        )


def _step(length: int, count: int, scale: float | None, align_corners: bool) -> float:
    """The distance in the source between neighbours in the result."""
    if align_corners:
        return float(np.float32(length - 1) / np.float32(count - 1)) if count > 1 else 0.0
    return float(np.float32(1 / scale) if scale else np.float32(length) / np.float32(count))


def _rounded(values: Array) -> Array:
    return values.astype(np.float32).astype(np.float64)


def _times(positions: Array, step: float) -> Array:
    return _rounded(_rounded(positions) * step)


def _centres(count: int, step: float) -> Array:
    """Where each pixel's centre lies in the source. It rounds once, as a fused multiply-add."""
    return _rounded(_rounded(np.arange(count) + 0.5) * step - 0.5)


def _nearest(length: int, count: int, step: float, mode: str, channels_last: bool) -> Array:
    positions = np.arange(count)
    if mode == "nearest-exact":
        centres = (positions + 0.5) * step if channels_last else _centres(count, step) + 0.5
        return np.floor(_rounded(centres))
    if channels_last and count in (length, 2 * length):  # whatever the scale
        return positions // (count // length)
    return np.floor(_times(positions, step))


def _antialiased(length: int, count: int, step: float, mode: str) -> tuple[Array, Array]:
    """As in Pillow: the filter widens with the step, and leaves out what lies past the edges."""
    places = _times(np.arange(count) + 0.5, step) - 0.5
    neighbours, weights = taps(places, -0.5 if mode == "bicubic" else None, max(step, 1))
    weights *= (neighbours >= 0) & (neighbours < length)
    totals = weights.sum(1, keepdims=True)
    return neighbours, weights / np.where(totals, totals, 1)


def taps(places: Array, cubic: float | None, stretch: float = 1.0) -> tuple[Array, Array]:
    """Each place's neighbours and their weights: linear, or by Keys's cubic of that slope."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    check_table(len(places) * reach, "the weights")
    neighbours = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(neighbours - places[:, None]) / stretch
    if cubic is None:
        weights = np.maximum(1 - d, 0)
    else:
        weights = np.where(
            d <= 1,
            ((cubic + 2) * d - cubic - 3) * d * d + 1,
            cubic * (d - 1) * (d - 2) ** 2 * (d < 2),
        )
    return neighbours, weights / weights.sum(1, keepdims=True)


def pick(x: Tensor, axis: int, positions: Array) -> Tensor:
    """Positions outside the axis take its nearest end.

    An open axis can only be repeated: `positions` then covers it up to its bound.
    """
    length = bound(x.shape[axis])
    positions = positions.clip(0, length - 1).astype(np.int32 if length <= 2**31 else np.int64)
    repeats = len(positions) // length
    if repeats and np.array_equal(positions, np.arange(length).repeat(repeats)):
        return view(x, Merge(axis + 1, 0), Broadcast(axis + 1, repeats), Merge(axis, 2))
    fixed(x.shape[axis], "a resampled axis")
    # Channels are likely to be innermost, and a gather moves whole rows.
    order = [0, *range(2, x.ndim), 1] if axis > 1 else list(range(x.ndim))
    picked = index_select(x.permute(order), order.index(axis), x.graph.constant(positions))
    return picked.permute([order.index(it) for it in range(x.ndim)])


def blend(x: Tensor, axis: int, neighbours: Array, weights: Array) -> Tensor:
    """In float32."""
    fixed(x.shape[axis], "a resampled axis")
    picked = view(pick(x, axis, neighbours.ravel()), Unmerge(axis, neighbours.shape))
    trailing = (1,) * (x.ndim - axis - 1)
    return (widen(picked) * x.graph.constant(weights.reshape(weights.shape + trailing))).sum(
        axis + 1
    )
