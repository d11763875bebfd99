"""Views, joins and indexing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import rockfuse as rf
from rockfuse.graph.ops.shapes import flatten_front
from rockfuse.graph.primitives import broadcast_shapes, expand, positions, size_of, splat
from rockfuse.graph.tensor import Tensor
from rockfuse.torch.aten.windows import gradient
from rockfuse_runtime import Error, dtypes

Indices = Sequence[Tensor | None]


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


def _index(x: Tensor, indices: Indices) -> Tensor:
    given = {axis: it for axis, it in enumerate(indices) if it is not None}
    first, count = min(given), len(given)
    if max(given) - first >= count or any(it.dtype == dtypes.BOOL for it in given.values()):
        raise Error("with a mask, or with indices that are not adjacent")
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


def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    if all(it is not None for it in indices):
        return rf.index_put(x, [it for it in indices if it is not None], values, accumulate)
    if not accumulate:
        raise Error("on inner axes")
    return x + gradient(_index, expand(values, _index(x, indices).shape), x, indices)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    if not x.ndim:
        return rf.where(index == 0, source, x)
    single = tuple(1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape))
    if index.shape != single or getattr(source, "shape", single) != single:
        raise Error("with more than one index along its axis")
    return rf.where(positions(x, dim, index.dtype) == index, source, x)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if source.shape != index.shape:
        raise Error("with more values than indices")
    return x + gradient(rf.gather, source, x, dim, index)


def _embedding_backward(
    dy: Tensor, indices: Tensor, entries: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    if by_frequency:
        raise Error("with scale_grad_by_freq")
    table, skipped = splat(dy, 0, (entries, dy.shape[-1]), dy.dtype), max(padding_idx, -1)
    return gradient(
        lambda it: rf.embedding(indices, it, None if skipped < 0 else skipped), dy, table
    )


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """PyTorch skips a tensor of shape (0,), whatever the others' rank."""
    return rf.cat([it for it in tensors if it.shape != (0,)] or tensors, dim)


OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["alias", "clone", "detach", "lift_fresh_copy"], lambda x: x),
    **dict.fromkeys(["view", "_unsafe_view"], rf.reshape),
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    **dict.fromkeys(["index_put", "_unsafe_index_put"], _index_put),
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
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "embedding": lambda weight, indices, *_: rf.embedding(indices, weight),
    "embedding_dense_backward": _embedding_backward,
}
