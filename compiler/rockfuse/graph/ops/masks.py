"""Ops whose result is as long as a mask has true elements. The host reads that count back."""

from __future__ import annotations

from rockfuse.graph import control
from rockfuse.graph.operation import operation, require_at_most, tensor
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.scans import cumsum
from rockfuse.graph.ops.shapes import stack
from rockfuse.graph.primitives import (
    agree_along,
    broadcast_shapes,
    convert,
    expand,
    last_writers,
    move_rows,
    reduce,
    size_of,
    splat,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import maximum, product, typical_volume, volume
from rockfuse_dialects.transforms import Merge, Unmerge, regroup
from rockfuse_runtime import Error, dtypes


@operation
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The indices of the elements that are not zero, in row-major order."""
    flat, _ = _compaction(tensor("the input", input) != 0)
    indices, rest = [], convert(flat, dtypes.INT64)
    for size in reversed(input.shape[1:]):
        divisor = size_of(input, maximum(size, 1))
        indices.append(rest - rest // divisor * divisor)
        rest = rest // divisor
    indices.append(rest)
    if as_tuple:
        return tuple(reversed(indices))
    if not input.ndim:
        return splat(input, 0, (*flat.shape, 0), dtypes.INT64)
    return stack(indices[::-1], 1)


@operation
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(tensor("the input", input).shape, tensor("the mask", mask).shape)
    return selected(expand(input, shape), expand(mask, shape), 0)


def selected(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """The mask's axes of `x`, from `axis` on, become one that has the chosen places."""
    if mask.dtype != dtypes.BOOL:
        raise Error(f"the mask must be boolean, not {mask.dtype}")
    end = axis + mask.ndim
    complaint = f"the mask {mask.shape} must match the axes that it indexes, {x.shape[axis:end]}"
    if end > x.ndim:
        raise Error(complaint)
    x = agree_along(x, dict(enumerate(mask.shape, axis)), complaint)
    places, ranks = _compaction(mask)
    rows = view(x, *regroup([range(axis), range(axis, end), range(end, x.ndim)]))
    each = (expand(index, (rows.shape[0], *index.shape)) for index in (places, ranks))
    return view(move_rows(rows, *each), Unmerge(2, x.shape[end:]), Unmerge(0, x.shape[:axis]))


def _compaction(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The flat place of each true element; and for each place its rank among those, or -1."""
    flat = view(mask, Merge(0, mask.ndim))
    if not volume(mask.shape):
        return splat(mask, 0, (0,), dtypes.INT32), splat(mask, 0, flat.shape, dtypes.INT32)
    require_at_most(mask, product(mask.shape), control.LARGEST, "a mask has under 2**31 elements")
    total = reduce(convert(flat, dtypes.INT32), "sum", [0])
    usual = typical_volume(mask.shape) // 2
    count = control.read_size(total, "selected", volume(mask.shape), usual=usual)
    ranks = where(flat, cumsum(flat, 0, dtype=dtypes.INT32) - 1, -1)
    return last_writers(ranks[None], count)[0], ranks
