"""Ops whose result's size depends on data. The host has read it back by now, so `like` shows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import rockfuse as rf
from rockfuse.graph.ops.masks import selected, true_indices
from rockfuse.graph.primitives import broadcast_shapes, expand, splat
from rockfuse.graph.tensor import Tensor
from rockfuse.torch.aten import shapes
from rockfuse_dialects.sizes import Size, product
from rockfuse_runtime import Error, dtypes


def _index(like: Tensor, x: Tensor, indices: shapes.Indices) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if all(index.dtype != dtypes.BOOL for index in given.values()):
        return shapes.take(x, indices)
    if len(given) > 1:
        raise Error("with a mask beside another index")
    ((axis, mask),) = given.items()
    return selected(x, mask, axis, like.shape[axis])


def _select(x: Tensor, mask: Tensor, count: Size) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    return selected(expand(x, shape), expand(mask, shape), 0, count)


def _masked_scatter(like: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return rf.index_put(expand(x, like.shape), [expand(mask, like.shape)], source.flatten())


def _masked_scatter_backward(like: Tensor, dy: Tensor, mask: Tensor, _: Sequence[Size]) -> Tensor:
    return _select(dy, mask, product(like.shape)).reshape(like.shape)


def _repeat_interleave(like: Tensor, repeats: Tensor, output_size: Size | None = None) -> Tensor:
    """The run that a place lies in is the number of runs that have ended by then."""
    zeros = splat(like, 0, like.shape, dtypes.INT32)
    ends = rf.scatter_add(zeros, 0, repeats.cumsum(0), rf.ones_like(repeats, dtype="int32"))
    return rf.cumsum(ends, 0, dtype=dtypes.INT32)


OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    "nonzero": lambda like, x: rf.stack(true_indices(x != 0, like.shape[0]), 1) if x.ndim else like,
    "masked_select": lambda like, x, mask: _select(x, mask, like.shape[0]),
    "masked_scatter": _masked_scatter,
    "masked_scatter_backward": _masked_scatter_backward,
    "repeat_interleave": _repeat_interleave,
}
