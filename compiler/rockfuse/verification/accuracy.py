"""Checking a model's outputs against the float64 reference."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import Array, DType

_F32_EPSILON = 2.0**-23
# Elements that are widened at once: few enough to stay in the cache.
_CHUNK = 1 << 14


def relative_error(actual: Array, expected: Array) -> float:
    """The norm of the difference over the norm of `expected`. NaNs and infinities must coincide."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return math.inf
    distance = length = 0.0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for pair in np.nditer([actual, expected], flags, buffersize=_CHUNK):
        ours, theirs = (part.astype(np.float64) for part in pair)
        if not (finite := np.isfinite(theirs)).all():
            if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
                return math.inf
            ours, theirs = ours[finite], theirs[finite]
        ours -= theirs
        distance = distance + np.einsum("i,i", ours, ours)
        length = length + np.einsum("i,i", theirs, theirs)
    return math.sqrt(distance / (length or 1.0)) if math.isfinite(distance) else math.inf


def tolerance(types: Iterable[DType], *, allow_tf32: bool = False) -> float:
    """What rounding explains in a whole network: it follows the narrowest float type in it."""
    steps = [float(ml_dtypes.finfo(dtype).eps) for dtype in set(types) if dtypes.is_float(dtype)]
    if not steps:
        return 0.0
    return max(10 * max(steps), 1e-2 if allow_tf32 else 1e-4)


def product_error(actual: Array, expected: Array, squares: Array, length: float) -> float:
    """The worst error in sums of `length` products, as a multiple of what rounding explains.

    `squares` holds each element's sum of squared products. An element may be off by one step
    of its own type, and by what adding in f32 loses, which grows as the root of the length.
    Integers must be exact.
    """
    if actual.shape != expected.shape:
        return math.inf
    if not dtypes.is_float(actual.dtype):
        return 0.0 if np.array_equal(actual, expected) else math.inf
    own, magnitude = ml_dtypes.finfo(actual.dtype), np.abs(expected)
    adding = _F32_EPSILON * (4 + math.sqrt(length)) * np.maximum(np.sqrt(squares), magnitude)
    allowed = float(own.eps) * magnitude + float(own.smallest_subnormal) + 2 * adding
    errors = np.abs(actual.astype(np.float64) - expected) / allowed
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max(initial=0))


def spread_over_tiles(squares: Array) -> Array:
    """Winograd and FFT mix the pixels of a tile, so an element shares its neighbours' rounding."""
    return np.full_like(squares, squares.max(initial=0))
