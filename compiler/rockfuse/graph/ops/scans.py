"""Running sums and products: masked reductions within short blocks, and a scan of their totals."""

from __future__ import annotations

from typing import Any

from rockfuse.graph import pointwise
from rockfuse.graph.operation import axis_of, operation
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.reductions import summable
from rockfuse.graph.primitives import convert, is_real, positions, reduce, view, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import bound, ceil_div, is_open, minimum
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


def _scan(x: Tensor, combine: str, covered: int = 1) -> Tensor:
    """Along the last axis, whose elements are each the total of `covered` others.

    Along an open axis, blocks of totals are as long as keeps the work linear. So there are few
    levels, whatever the bound.
    """
    last, length = x.ndim - 1, x.shape[-1]
    longest = _BLOCK * covered if is_open(length) else _BLOCK
    if bound(length) <= 2 * longest:
        return _scan_block(x, combine)
    neutral, count = pointwise.neutral(combine, x.dtype), ceil_div(length, longest)
    width = longest if longest == _BLOCK else minimum(length, longest)
    blocks = view(x, Pad(last, 0, count * width - length, neutral), Unmerge(last, (count, width)))
    totals = _scan(reduce(blocks, combine, [x.ndim]), combine, covered * longest)
    before = view(totals, Pad(last, 1, 0, neutral), Slice(last, 0, count), Merge(x.ndim, 0))
    within = _scan_block(blocks, combine)
    whole = within + before if combine == "sum" else within * before
    return view(whole, Merge(last, 2), Slice(last, 0, length))


def _scan_block(x: Tensor, combine: str) -> Tensor:
    earlier = positions(x, -1) <= positions(x, -1)[:, None]
    terms = where(earlier, x[..., None, :], pointwise.neutral(combine, x.dtype))
    return reduce(terms, combine, [x.ndim])
