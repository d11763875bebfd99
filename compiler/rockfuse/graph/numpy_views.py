"""Coordinate transforms applied to NumPy arrays, without the index algebra."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from rockfuse_dialects import transforms as t
from rockfuse_dialects.sizes import Shape, Size, resolve
from rockfuse_runtime.dtypes import Array


def concrete(shape: Iterable[Size], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(resolve(size, sizes) for size in shape)


def apply_view(array: Array, view: t.View, sizes: Mapping[str, int] | None = None) -> Array:
    for transform, shape in zip(view.chain, view.shapes[1:], strict=True):
        array = _apply(array, transform, shape, sizes or {})
    return array


def _apply(array: Array, transform: t.Transform, upper: Shape, sizes: Mapping[str, int]) -> Array:
    shape = concrete(upper, sizes)
    match transform:
        case t.Permute(order):
            return array.transpose(order)
        case t.Merge() | t.Unmerge():
            return array.reshape(shape)
        case t.Broadcast():
            return np.broadcast_to(array, shape)
        case t.Take(axis, positions):
            return array.take(positions, axis)
        case t.Slice(axis, start):
            return array[_along(axis, resolve(start, sizes), shape[axis])]
        case t.Pad(axis, before, _, fill):
            padded = np.full(shape, np.array(fill).astype(array.dtype))
            padded[_along(axis, resolve(before, sizes), array.shape[axis])] = array
            return padded
        case t.Extend(axis, before, after, slope):
            amounts = [(0, 0)] * array.ndim
            amounts[axis] = (resolve(before, sizes), resolve(after, sizes))
            return np.pad(array, amounts, "reflect" if slope else "edge")
        case t.Embed(axis, _, steps, offset):
            if not math.prod(shape):
                return np.empty(shape, array.dtype)
            own = [step * array.strides[axis] for step in concrete(steps, sizes)]
            strides = (*array.strides[:axis], *own, *array.strides[axis + 1 :])
            origin = array[_along(axis, resolve(offset, sizes), 1)]
            raw = np.lib.stride_tricks.as_strided(origin.view(f"u{array.itemsize}"), shape, strides)
            return raw.view(array.dtype)
    raise NotImplementedError(transform)


def _along(axis: int, start: int, size: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, start + size))
