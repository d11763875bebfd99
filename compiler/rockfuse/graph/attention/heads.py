"""From tensors of (..., heads, length, width), as users have them, to the primitive's and back."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.graph.primitives import (
    agree,
    agree_along,
    broadcast_shapes,
    expand,
    plainest,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.attention import Attention, Operands
from rockfuse_dialects.sizes import Shape, ShapeError, Size, exact_quotient, is_open, typical
from rockfuse_dialects.transforms import Merge, Unmerge
from rockfuse_runtime import Error

# With fewer queries than this, a group's heads together fill a tile better than each alone.
_FEW_QUERIES = 64


@dataclass(frozen=True)
class Heads:
    """`front` is the axes ahead of the length, for queries. The last of them is the heads.

    If `stacked`, the queries of a group are the rows of one matrix, which reads its keys once.
    """

    front: Shape
    key_heads: Size
    group: Size
    queries: Size
    stacked: bool

    def rows(self, x: Tensor) -> Tensor:
        """For what has a row for each query."""
        x = self._split(expand(x, (*self.front, self.queries, x.shape[-1])), self.group)
        return view(x, Merge(2, 2), Merge(2, 0)) if self.stacked else x

    def shared(self, x: Tensor) -> Tensor:
        """For keys and values."""
        return self._split(expand(x, (*self._shared_front, *x.shape[-2:])), 1)

    def from_rows(self, x: Tensor) -> Tensor:
        if self.stacked:
            x = view(x, Unmerge(2, ()), Unmerge(2, (self.group, self.queries)))
        return self._joined(x, self.front)

    def from_shared(self, x: Tensor) -> Tensor:
        return self._joined(x, self._shared_front)

    @property
    def _shared_front(self) -> Shape:
        return (*self.front[:-1], self.key_heads)[: len(self.front)]

    def _split(self, x: Tensor, group: Size) -> Tensor:
        x = x if self.front else x[None]
        x = view(x, Merge(0, x.ndim - 3))
        x = agree_along(x, {1: self.key_heads * group}, "the heads must fall into equal groups")
        return view(x, Unmerge(1, (self.key_heads, group)))

    @staticmethod
    def _joined(x: Tensor, front: Shape) -> Tensor:
        x = view(x, Merge(1, 2), Unmerge(0, front[:-1]))
        return agree(x, (*front, *x.shape[-2:])) if front else x[0]


def arrange(
    attention: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    grouped: bool = False,
) -> tuple[Heads, Operands[Tensor]]:
    """Leading axes broadcast. If `grouped`, there may be fewer heads of keys than of queries."""
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < (least := 3 if grouped else 2):
        raise Error(f"{shapes} must each have at least {least} axes")
    width, keys = plainest(query.shape[-1], key.shape[-1]), plainest(key.shape[-2], value.shape[-2])
    complaint = f"{shapes} do not fit: a key is as wide as a query, and has one value"
    query = agree_along(query, {-1: width}, complaint)
    key = agree_along(key, {-2: keys, -1: width}, complaint)
    value = agree_along(value, {-2: keys}, complaint)

    if grouped:
        key, value = _with_equal_heads(query, key, value)
    shared = broadcast_shapes(key.shape[:-2], value.shape[:-2])
    front = broadcast_shapes(query.shape[:-2], (*shared[:-1], 1) if grouped else shared)
    heads, key_heads = (*[1], *front)[-1], (*[1], *shared)[-1]
    key_heads = key_heads if grouped or key_heads == 1 else heads
    group, queries = _group(heads, key_heads), query.shape[-2]
    stacked = group != 1 and not attention.causal and typical(queries) < _FEW_QUERIES
    found = Heads(front, key_heads, group, queries, stacked)

    if mask is not None:
        scores = (*front, queries, keys)
        try:
            mask = found.rows(expand(mask, scores))
        except (Error, ShapeError):
            raise Error(
                f"a mask of {mask.shape} does not broadcast to scores of {scores}"
            ) from None
    return found, Operands(found.rows(query), found.shared(key), found.shared(value), mask)


def _group(heads: Size, key_heads: Size) -> Size:
    if heads == key_heads:
        return 1
    if not is_open(heads, key_heads) and (not key_heads or heads % key_heads):
        raise Error(f"{key_heads} heads of keys and values do not divide {heads} of queries")
    return exact_quotient(heads, key_heads) or heads // key_heads


def _with_equal_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Where their counts differ, each head is repeated for its queries."""
    if key.shape[-3] == value.shape[-3] or is_open(key.shape[-3], value.shape[-3]):
        return key, value

    def repeated(x: Tensor) -> Tensor:
        sizes = (*x.shape[:-2], _group(query.shape[-3], x.shape[-3]), *x.shape[-2:])
        return view(expand(x[..., None, :, :], sizes), Merge(x.ndim - 3, 2))

    return repeated(key), repeated(value)
