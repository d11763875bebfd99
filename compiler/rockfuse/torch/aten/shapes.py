"""Views, joins and indexing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import rockfuse as rf
from rockfuse.graph.ops.scattering import scatter_along
from rockfuse.graph.ops.shapes import flatten_front
from rockfuse.graph.pointwise import neutral
from rockfuse.graph.primitives import (
    broadcast_shapes,
    convert,
    expand,
    is_real,
    size_of,
    splat,
)
from rockfuse.graph.tensor import Tensor
from rockfuse.torch.aten.windows import gradient
from rockfuse_runtime import Error, dtypes

Indices = Sequence[Tensor | None]

_REDUCTIONS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    end = None if isinstance(end, int) and end >= 2**62 else end
    if not start and step == 1 and end in (None, x.shape[dim]):
        return x
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


def _scatter_into(part_of: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The gradient of a view puts values where the view takes them from."""

    def scatter(x: Tensor, source: Tensor, *where: Any) -> Tensor:
        if not dtypes.is_float(x.dtype):
            raise Error(f"on {x.dtype}")
        placed, covered = (gradient(part_of, it, x, *where) for it in (source, source.ones_like()))
        return rf.where(covered > 0, placed, x)

    return scatter


def take(x: Tensor, indices: Indices) -> Tensor:
    given = {axis: it for axis, it in enumerate(indices) if it is not None}
    first, count = min(given), len(given)
    if max(given) - first >= count:  # the axes of indices that are not adjacent go first
        others = (axis for axis in range(x.ndim) if axis not in given)
        return take(x.permute(*given, *others), list(given.values()))
    given = {
        axis: rf.where(it < 0, it + size_of(x, x.shape[axis]), it) for axis, it in given.items()
    }
    shape = broadcast_shapes(*(it.shape for it in given.values()))
    own = [(1,) * (len(shape) - it.ndim) + it.shape for it in given.values()]
    if len(shape) == count and all(it.count(1) == count - (it[i] != 1) for i, it in enumerate(own)):
        for axis, index in given.items():  # a grid, as in resizing: each axis goes alone
            x = x.index_select(axis, index.flatten())
        return x
    flat, inside = given[first], splat(x, True, (), dtypes.BOOL)
    for axis in range(first + 1, first + count):
        size = size_of(x, x.shape[axis])
        flat, inside = flat * size + given[axis], inside & (given[axis] >= 0) & (given[axis] < size)
    rows = flatten_front(expand(rf.where(inside, flat, -1), shape), len(shape))
    taken = x.flatten(first, first + count - 1).index_select(first, rows)
    return taken.reshape(*x.shape[:first], *shape, *x.shape[first + count :])


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    combine = _REDUCTIONS[reduce]
    start = x if include_self else scatter_along(x, dim, index, neutral(combine, x.dtype), None)
    totals = scatter_along(start, dim, index, source, combine)
    if reduce != "mean":
        return totals
    own = splat(x, int(include_self), x.shape, dtypes.INT32)
    counts = scatter_along(own, dim, index, 1, "sum").clamp(min=1)
    return convert(totals / counts if is_real(x) else totals // counts, x.dtype)


def _embedding_backward(
    dy: Tensor, indices: Tensor, entries: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    table, skipped = splat(dy, 0, (entries, dy.shape[-1]), dy.dtype), max(padding_idx, -1)
    embed = partial(rf.embedding, indices, scale_grad_by_freq=by_frequency)
    return gradient(embed, dy, table, None if skipped < 0 else skipped)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """PyTorch skips a tensor of shape (0,), whatever the others' rank."""
    return rf.cat([it for it in tensors if it.shape != (0,)] or tensors, dim)


OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["alias", "clone", "detach", "lift_fresh_copy"], lambda x: x),
    **dict.fromkeys(["view", "_unsafe_view"], rf.reshape),
    **dict.fromkeys(["index_put", "_unsafe_index_put"], rf.index_put),
    "permute": rf.permute,
    "expand": rf.broadcast_to,
    "squeeze": lambda x, dim=None: x if dim == [] else rf.squeeze(x, dim),
    "unsqueeze": rf.unsqueeze,
    "flip": lambda x, dims: rf.flip(x, dims) if dims else x,
    "repeat": rf.tile,
    "slice": _slice,
    "select": _select,
    "slice_scatter": _scatter_into(_slice),
    "select_scatter": _scatter_into(_select),
    "cat": _cat,
    "split_with_sizes": rf.split,
    "constant_pad_nd": lambda x, amounts, value=0: rf.pad(x, amounts, value=value),
    "index_select": rf.index_select,
    "gather": lambda x, dim, index, sparse_grad=False: rf.gather(x, dim, index),
    "scatter": rf.scatter,
    "scatter_add": rf.scatter_add,
    "scatter_reduce": _scatter_reduce,
    "embedding": lambda weight, indices, *_: rf.embedding(indices, weight),
    "embedding_dense_backward": _embedding_backward,
}
for _kind, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    for _rank in (1, 2, 3):
        OPS[f"{_kind}_pad{_rank}d"] = _pad = partial(rf.pad, mode=_mode)
        OPS[f"{_kind}_pad{_rank}d_backward"] = partial(gradient, _pad)
