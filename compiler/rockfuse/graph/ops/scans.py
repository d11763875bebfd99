"""Running sums and products: masked reductions within short blocks, and a scan of their totals."""

from __future__ import annotations

from typing import Any

from rockfuse.graph import pointwise
from rockfuse.graph.operation import axis_of, operation
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.reductions import summable
from rockfuse.graph.primitives import convert, is_real, positions, reduce, view, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import bound, ceil_div
from rockfuse_dialects.transforms import Merge, Pad, Slice, Unmerge

_BLOCK = 16


@operation
def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return _along(summable(input, dtype), dim, "sum")


@operation
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return _along(summable(input, dtype), dim, "prod")


def _along(x: Tensor, dim: int, combine: str) -> Tensor:
    axis = axis_of(dim, x.ndim)
    if not x.ndim:
        return x
    last = (widen(x) if is_real(x) else x).transpose(axis, -1)
    return convert(_scan(last, combine).transpose(axis, -1), x.dtype)


def _scan(x: Tensor, combine: str) -> Tensor:
    last, length, neutral = x.ndim - 1, bound(x.shape[-1]), pointwise.neutral(combine, x.dtype)
    if length <= 2 * _BLOCK:
        earlier = positions(x, last) <= positions(x, last)[:, None]
        return reduce(where(earlier, x[..., None, :], neutral), combine, [x.ndim])
    count = ceil_div(length, _BLOCK)
    blocks = view(x, Pad(last, 0, count * _BLOCK - length, neutral), Unmerge(last, (count, _BLOCK)))
    totals = _scan(reduce(blocks, combine, [x.ndim]), combine)
    before = view(totals, Pad(last, 1, 0, neutral), Slice(last, 0, count), Merge(x.ndim, 0))
    within = _scan(blocks, combine)
    whole = within + before if combine == "sum" else within * before
    return view(whole, Merge(last, 2), Slice(last, 0, x.shape[-1]))
