"""The three directions of a convolution, in NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rockfuse.graph.numpy_views import concrete
from rockfuse_dialects.convolution import Geometry
from rockfuse_runtime.dtypes import Array


def convolve(
    kind: str, geometry: Geometry, shape: tuple[int, ...], first: Array, second: Array
) -> Array:
    """One of the three convolution primitives, on float64 operands."""
    if 0 in first.shape or 0 in second.shape:
        return np.zeros(shape)
    directions = {
        "conv": _forward,
        "conv_bwd_data": _backward_data,
        "conv_bwd_weight": _backward_weight,
    }
    return directions[kind](first, second, geometry, shape)


def _forward(x: Array, w: Array, geometry: Geometry, shape: tuple[int, ...]) -> Array:
    y, filters = np.zeros(shape), _by_group(w, 0, geometry)
    for tap, pixels, positions in _taps(geometry, x.shape, w.shape, shape):
        patch, target = _by_group(x[pixels], 1, geometry), y[positions]
        target += (filters[tap] @ patch.reshape(*patch.shape[:3], -1)).reshape(target.shape)
    return y


def _backward_data(dy: Array, w: Array, geometry: Geometry, shape: tuple[int, ...]) -> Array:
    dx, filters = np.zeros(shape), _by_group(w, 0, geometry).swapaxes(1, 2)
    for tap, pixels, positions in _taps(geometry, shape, w.shape, dy.shape):
        patch, target = _by_group(dy[positions], 1, geometry), dx[pixels]
        target += (filters[tap] @ patch.reshape(*patch.shape[:3], -1)).reshape(target.shape)
    return dx


def _backward_weight(dy: Array, x: Array, geometry: Geometry, shape: tuple[int, ...]) -> Array:
    dw = np.zeros(shape)
    for tap, pixels, positions in _taps(geometry, x.shape, shape, dy.shape):
        left, right = (
            np.moveaxis(_by_group(patch, 1, geometry), 0, 2) for patch in (dy[positions], x[pixels])
        )
        left, right = (side.reshape(*side.shape[:2], -1) for side in (left, right))
        dw[tap] = (left @ right.swapaxes(1, 2)).reshape(shape[:2])
    return dw


def _by_group(array: Array, axis: int, geometry: Geometry) -> Array:
    return array.reshape(*array.shape[:axis], geometry.groups, -1, *array.shape[axis + 1 :])


def _taps(
    geometry: Geometry, x: Sequence[int], w: Sequence[int], y: Sequence[int]
) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap of the filter, the pixels of x that it meets, and the positions of y there."""
    before = concrete(geometry.pads_before, {})
    for tap in itertools.product(*map(range, w[2:])):
        pixels, positions = [], []
        for axis, stride in enumerate(geometry.strides):
            origin = tap[axis] * geometry.dilations[axis] - before[axis]
            first = max(0, -(origin // stride))
            stop = min(y[2 + axis], (x[2 + axis] - 1 - origin) // stride + 1)
            positions.append(slice(first, stop))
            pixels.append(slice(origin + first * stride, origin + (stop - 1) * stride + 1, stride))
        if all(span.start < span.stop for span in positions):
            yield (..., *tap), (..., *pixels), (..., *positions)
