"""Resizing. Along each axis, a result is a weighted sum of a few of the source's elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rockfuse.graph.operation import Ints, operation, per_axis
from rockfuse.graph.ops.indexing import index_select
from rockfuse.graph.primitives import convert, view, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import bound, bounds
from rockfuse_dialects.transforms import Broadcast, Merge, Unmerge
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import unknown

_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic")


@operation
def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    if mode not in _MODES:
        raise unknown("mode", mode, _MODES)
    if (size is None) == (scale_factor is None) or input.ndim < 3:
        raise Error("needs (batch, channels, ...), and one of size and scale_factor")
    image, x = np.array(bounds(input.shape[2:])), input
    scales: Any = scale_factor
    if size is None:
        counts = np.floor(image * scales).astype(int)
    else:
        counts = np.array(per_axis("size", size, len(image), 1))
        scales = counts / image
    for axis, (length, count, scale) in enumerate(
        zip(image, counts, np.broadcast_to(scales, image.shape), strict=True), 2
    ):
        at = np.arange(count)
        if mode.startswith("nearest"):
            x = pick(x, axis, np.floor((at + 0.5 * (mode != "nearest")) * np.float32(1 / scale)))
        else:
            places = (
                at * (length - 1) / max(count - 1, 1) if align_corners else (at + 0.5) / scale - 0.5
            )
            x = blend(x, axis, *taps(places, -0.75 if mode == "bicubic" else None))
    return convert(x, input.dtype)


def taps(places: Array, cubic: float | None, stretch: float = 1.0) -> tuple[Array, Array]:
    """Each place's neighbours and their weights: linear, or by Keys's cubic of that slope."""
    reach = int(np.ceil((1 if cubic is None else 2) * stretch))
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
    """Positions outside the axis take its nearest end."""
    length = bound(x.shape[axis])
    positions, repeats = positions.clip(0, length - 1).astype(np.int32), len(positions) // length
    if np.array_equal(positions, np.arange(length).repeat(repeats)):
        return view(x, Merge(axis + 1, 0), Broadcast(axis + 1, repeats), Merge(axis, 2))
    # Channels are likely to be innermost, and a gather moves whole rows.
    order = [0, *range(2, x.ndim), 1] if axis > 1 else list(range(x.ndim))
    picked = index_select(x.permute(order), order.index(axis), x.graph.constant(positions))
    return picked.permute([order.index(it) for it in range(x.ndim)])


def blend(x: Tensor, axis: int, neighbours: Array, weights: Array) -> Tensor:
    """In float32."""
    picked = view(pick(x, axis, neighbours.ravel()), Unmerge(axis, neighbours.shape))
    trailing = (1,) * (x.ndim - axis - 1)
    return (widen(picked) * x.graph.constant(weights.reshape(weights.shape + trailing))).sum(
        axis + 1
    )
