"""Single elements of a convolution, in float64: the reference for very large results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import bounds
from rockfuse_runtime.dtypes import Array

Point = tuple[int, ...]

_MAX_POINTS, _MIN_POINTS = 512, 24
_TERMS = 1 << 24


def choose_points(shape: Sequence[int], terms_per_point: int) -> list[Point]:
    """Every corner, and as many random points as a fixed amount of work allows."""
    rng = np.random.default_rng(0)
    count = min(max(_TERMS // max(terms_per_point, 1), _MIN_POINTS), _MAX_POINTS)
    drawn = zip(*(rng.integers(size, size=count).tolist() for size in shape), strict=True)
    corners = itertools.product(*((0, size - 1) for size in shape))
    return list(dict.fromkeys([*corners, *drawn])) if math.prod(shape) else []


def products(
    role: str, point: Point, known: dict[str, Array], w: Sequence[int], g: Geometry
) -> Array:
    """The products that add up to one element of x, w or y, given the other two."""
    filters, channels, before = w[0] // g.groups, w[1], bounds(g.pads_before)
    if role == "w":
        first = point[0] // filters * channels
        pixels, positions = [], []
        for axis, tap in enumerate(point[2:]):
            origin, stride = tap * g.dilations[axis] - before[axis], g.strides[axis]
            start = max(-(origin // stride), 0)
            stop = min(
                (known["x"].shape[2 + axis] - 1 - origin) // stride + 1, known["y"].shape[2 + axis]
            )
            if stop <= start:
                return np.zeros(0)
            positions.append(slice(start, stop))
            pixels.append(slice(origin + start * stride, origin + (stop - 1) * stride + 1, stride))
        in_x: Any = (slice(None), first + point[1], *pixels)
        in_y: Any = (slice(None), point[0], *positions)
        left, right = known["x"][in_x], known["y"][in_y]
        return left.astype(np.float64) * right.astype(np.float64)

    other = known["x" if role == "y" else "y"]
    taps, places = [], []
    for axis, at in enumerate(point[2:]):
        origins = np.arange(w[2 + axis]) * g.dilations[axis] - before[axis]
        place, rest = (
            (at * g.strides[axis] + origins, 0)
            if role == "y"
            else divmod(at - origins, g.strides[axis])
        )
        met = (rest == 0) & (place >= 0) & (place < other.shape[2 + axis])
        taps.append(np.flatnonzero(met))
        places.append(place[met])
    if role == "y":
        first, count = point[1] // filters * channels, channels
        weights = known["w"][point[1]]
    else:
        first, count = point[1] // channels * filters, filters
        weights = known["w"][first : first + count, point[1] % channels]
    patch = other[point[0], first : first + count][:, *np.ix_(*places)]
    return patch.astype(np.float64) * weights[:, *np.ix_(*taps)].astype(np.float64)
