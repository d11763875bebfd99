"""Arithmetic on positions in an image, which rounds exactly as float32 does.

Along a fixed axis, NumPy works them out, as a table. Along an open one they are a tensor, which a
kernel computes. These functions take either, so that each formula is written once.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rockfuse.graph.primitives import convert, elementwise, emit, iota, splat, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size
from rockfuse_runtime import dtypes

# A number, a float64 array or a float32 tensor.
Places = Any


def numbers(beside: Tensor, count: Size, *, tabled: bool) -> Places:
    """0, 1, 2, ..., as integers."""
    return np.arange(count) if tabled and isinstance(count, int) else iota(beside, count)


def real_size(beside: Tensor, size: Size) -> Places:
    return rounded(size if isinstance(size, int) else splat(beside, size, (), dtypes.INT64))


def rounded(values: Places) -> Places:
    """To float32. `rf.reference` works in float64, unless it is told to round."""
    if isinstance(values, Tensor):
        return emit("convert", [widen(values)], values.shape, dtypes.FLOAT32, rounds=True)
    if isinstance(values, np.ndarray):
        return values.astype(np.float32).astype(np.float64)
    return float(np.float32(values))


def multiply_add(first: Places, second: Places, addend: Places = 0.0) -> Places:
    """It rounds once. A kernel might fuse a plain product with a later sum, and not round it."""
    if isinstance(first, Tensor):
        return rounded(elementwise("fma", first, second, addend))
    return rounded(first * second + addend)


def floor(values: Places) -> Places:
    """As integers."""
    if isinstance(values, Tensor):
        return convert(values.floor(), dtypes.INT64)
    return np.floor(values).astype(np.int64)


def choose(condition: Places, chosen: Places, other: Places) -> Places:
    if isinstance(condition, bool):
        return chosen if condition else other
    if isinstance(condition, Tensor):
        return elementwise("where", condition, chosen, other)
    return np.where(condition, chosen, other)


def at_least(values: Places, least: float) -> Places:
    return choose(values < least, least, values)
