"""Resizing. Along each axis, a result is a weighted sum of a few of the source's elements.

Source positions are worked out as PyTorch's CPU kernels do, in float32: at a boundary between two
pixels, the rounding decides which one is taken.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockfuse.graph.limits import check_shape, check_table
from rockfuse.graph.operation import (
    Sizes,
    operation,
    require_at_most,
    sizes_per_axis,
)
from rockfuse.graph.ops.indexing import index_select
from rockfuse.graph.ops.places import (
    Places,
    at_least,
    choose,
    floor,
    multiply_add,
    numbers,
    real_size,
    rounded,
)
from rockfuse.graph.ops.pooling import adaptive_average
from rockfuse.graph.primitives import convert, holds, iota, view, widen
from rockfuse.graph.scaling import scaled_size
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import (
    Condition,
    Size,
    bound,
    ceil_div,
    exact_quotient,
    is_open,
    lowest,
    maximum,
)
from rockfuse_dialects.transforms import Broadcast, Merge, Transform, Unmerge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.errors import unknown

_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area")
# Up to this sum of output height and width, PyTorch runs its channels-last kernel on any layout.
_SMALL_IMAGE = 128
# float32 holds every position up to here.
_EXACT_POSITIONS = 1 << 24
# An upsampling whose rounding picks another pixel only past this position is a repeat all the same,
# and a call that gets that far is refused.
_FAR = 1 << 20


@operation
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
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
    if scales is None:
        sizes = sizes_per_axis(input, "size", size, len(image), 1)
    else:
        sizes = tuple(map(functools.partial(scaled_size, input.graph), image, scales))
    scales = None if recompute_scale_factor else scales
    return resize(input, sizes, mode, scales, bool(align_corners), antialias=antialias)


def _scales(scale_factor: Any, rank: int) -> list[float]:
    scales = list(scale_factor) if isinstance(scale_factor, tuple | list) else [scale_factor]
    valid = all(isinstance(scale, int | float) and 0 < scale < 2**63 for scale in scales)
    if not valid or len(scales) not in (1, rank):
        raise Error(
            f"scale_factor must be a positive number, or one for each of {rank} axes, "
            f"not {scale_factor!r}"
        )
    return scales * (rank // len(scales))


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
    for size in (*x.shape[2:], *sizes):
        complaint = f"cannot resize {x.shape[2:]} to {tuple(sizes)}: no size may be zero"
        require_at_most(x, 1, size, complaint)
    if mode == "area":
        return adaptive_average(x, sizes)
    resized = (new for new, old in zip(sizes, x.shape[2:], strict=True) if new != old)
    check_table(sum(map(lowest, resized)), "the result's positions")
    small_kernel: Tensor | bool = bool(channels_last)
    if channels_last is None and len(sizes) == 2:
        small_kernel = holds(x, Condition(sizes[0] + sizes[1], "<=", _SMALL_IMAGE))
    y = x
    for axis, (count, scale) in enumerate(
        zip(sizes, scales or [None] * len(sizes), strict=True), 2
    ):
        if mode.startswith("nearest"):
            y = _resize_nearest(y, axis, count, scale, mode, small_kernel)
        else:
            y = _resize_smoothly(y, axis, count, scale, mode, align_corners, antialias)
    return convert(_as_one_view(x, y), x.dtype)


def _as_one_view(x: Tensor, y: Tensor) -> Tensor:
    """If `y` only repeats the pixels of `x`. The gradient is then one sum, and not one an axis."""
    chain: tuple[Transform, ...] = ()
    position = y.position
    while position != x.position and (node := y.graph.nodes[position]).kind == "view":
        position, chain = node.operands[0], (*node.settings["chain"], *chain)
    return view(x, *chain) if position == x.position else y


def _step(x: Tensor, length: Size, count: Size, scale: float | None) -> Places:
    """The distance in the source between neighbours in the result."""
    if scale or length == count:
        return rounded(1 / (scale or 1))
    return rounded(real_size(x, length) / real_size(x, count))


def _centres(positions: Places, step: Places) -> Places:
    """Where each pixel's centre lies in the source."""
    return multiply_add(rounded(rounded(positions) + 0.5), step, -0.5)


def _resize_nearest(
    x: Tensor, axis: int, count: Size, scale: float | None, mode: str, channels_last: Tensor | bool
) -> Tensor:
    length, times = x.shape[axis], exact_quotient(count, x.shape[axis])
    kernels = (False, True) if isinstance(channels_last, Tensor) else (channels_last,)
    if count == length and scale in (None, 1):
        return x
    if is_open(length) and isinstance(times, int):
        checked, step = min(bound(count), _EXACT_POSITIONS), rounded(1 / (scale or times))
        reach = min(_repeats_to(checked, times, step, mode, kernel) for kernel in kernels)
        if reach >= min(checked, _FAR):
            complaint = f"float32 positions repeat each pixel {times} times only up to {reach}"
            require_at_most(x, count, reach, complaint)
            return repeat(x, axis, times)

    def picked(positions: Places, kernel: bool) -> Places:
        found = _nearest(positions, _step(x, length, count, scale), mode, kernel)
        for factor in (1, 2) if kernel and mode == "nearest" and scale else ():
            is_multiple = holds(x, Condition(count, "==", factor * length))
            found = choose(is_multiple, positions // factor, found)  # whatever the scale
        return found

    if not is_open(length, count):
        first, *others = (picked(numbers(x, count, tabled=True), kernel) for kernel in kernels)
        if all(np.array_equal(first, other) for other in others):
            return pick(x, axis, first)
    positions = numbers(x, count, tabled=False)
    return pick(x, axis, choose(channels_last, picked(positions, True), picked(positions, False)))


def _nearest(positions: Places, step: Places, mode: str, channels_last: bool) -> Places:
    if mode == "nearest":
        return floor(multiply_add(rounded(positions), step))
    if channels_last:
        return floor(multiply_add(rounded(positions), step, step * 0.5))
    return floor(rounded(_centres(positions, step) + 0.5))


@functools.cache
def _repeats_to(count: int, times: int, step: float, mode: str, channels_last: bool) -> int:
    """How many of the first `count` results take each pixel `times` times."""
    if channels_last and mode == "nearest" and times <= 2:
        return count
    for start in range(0, count, _FAR):
        positions = np.arange(start, min(start + _FAR, count))
        if (other := _nearest(positions, step, mode, channels_last) != positions // times).any():
            return start + int(other.argmax())
    return count


def _resize_smoothly(
    x: Tensor,
    axis: int,
    count: Size,
    scale: float | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Tensor:
    length, cubic = x.shape[axis], mode == "bicubic"
    keeps_its_length = holds(x, Condition(length, "==", count))
    follows_scale = scale not in (None, 1) and cubic and not antialias and not align_corners
    if keeps_its_length is True and not follows_scale:
        return x
    spans, gaps = (length - 1, maximum(count - 1, 1)) if align_corners else (length, count)
    scale = None if align_corners else scale
    step = widest_step = _step(x, spans, gaps, scale)
    if align_corners:
        step = choose(holds(x, Condition(count, "==", 1)), 0.0, step)
    elif scale and not follows_scale:
        step = choose(keeps_its_length, 1.0, step)
    positions = numbers(x, count, tabled=not is_open(length, count))
    if not antialias:
        places = (
            multiply_add(rounded(positions), step) if align_corners else _centres(positions, step)
        )
        return blend(
            x, axis, *(taps(places, -0.75) if cubic else taps(at_least(places, 0.0), None))
        )

    # As in Pillow: the filter widens with the step, and leaves out what lies past the edges.
    radius = 1 + cubic
    if isinstance(widest_step, Tensor):
        reach = maximum(ceil_div(radius * spans, gaps), radius)
    else:
        reach = math.ceil(radius * max(widest_step, 1))
    places = multiply_add(rounded(rounded(positions) + 0.5), step) - 0.5
    neighbours, weights = taps(places, -0.5 if cubic else None, at_least(step, 1.0), reach)
    weights = choose((neighbours >= 0) & (neighbours < length), weights, 0.0)
    totals = weights.sum(1)[:, None]
    return blend(x, axis, neighbours, weights / choose(totals == 0, 1.0, totals))


def taps(
    places: Places, cubic: float | None, stretch: Places = 1.0, reach: Size | None = None
) -> tuple[Places, Places]:
    """Each place's neighbours and their weights: linear, or by Keys's cubic of that slope.

    There are `reach` to each side. It must be given if `stretch` is a tensor.
    """
    reach = math.ceil((1 if cubic is None else 2) * stretch) if reach is None else reach
    if isinstance(places, Tensor):
        offsets: Places = iota(places, 2 * reach) + (1 - reach)
    else:
        check_table(len(places) * bound(reach), "the weights")
        offsets = np.arange(1 - bound(reach), bound(reach) + 1)
    below = floor(places)
    d = abs(offsets - (places - below)[:, None]) / stretch
    if cubic is None:
        weights = at_least(1 - d, 0.0)
    else:
        outer = choose(d < 2, cubic * (d - 1) * (d - 2) ** 2, 0.0)
        weights = choose(d <= 1, ((cubic + 2) * d - cubic - 3) * d * d + 1, outer)
    if isinstance(stretch, Tensor) or stretch != 1:  # or else they add up to 1 already
        weights = weights / weights.sum(1)[:, None]
    return below[:, None] + offsets, weights


def repeat(x: Tensor, axis: int, times: Size) -> Tensor:
    """Each element so many times. It is a view, whose gradient is a sum."""
    return view(x, Merge(axis + 1, 0), Broadcast(axis + 1, times), Merge(axis, 2))


def pick(x: Tensor, axis: int, positions: Places) -> Tensor:
    """`positions` is an array or a tensor. Those outside the axis take its nearest end."""
    length = x.shape[axis]
    dtype = dtypes.INT32 if bound(length) <= 2**31 else dtypes.INT64
    if isinstance(positions, Tensor) or not isinstance(length, int):
        if not isinstance(positions, Tensor):
            positions = x.graph.constant(positions, dtypes.INT64)
        rows = convert(convert(positions, dtypes.INT64).clamp(0, length - 1), dtype)
    else:
        table = positions.clip(0, length - 1).astype(dtype)
        times = len(table) // length
        if times and np.array_equal(table, np.arange(length).repeat(times)):
            return repeat(x, axis, times)
        rows = x.graph.constant(table)
    # Channels are likely to be innermost, and a gather moves whole rows.
    order = [0, *range(2, x.ndim), 1] if axis > 1 else list(range(x.ndim))
    picked = index_select(x.permute(order), order.index(axis), rows)
    return picked.permute([order.index(number) for number in range(x.ndim)])


def blend(x: Tensor, axis: int, neighbours: Places, weights: Places) -> Tensor:
    """In float32. Both are (results, taps), as arrays or as tensors."""
    picked = view(pick(x, axis, neighbours.flatten()), Unmerge(axis, neighbours.shape))
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))
    factors = weights if isinstance(weights, Tensor) else x.graph.constant(weights)
    return (widen(picked) * factors).sum(axis + 1)
