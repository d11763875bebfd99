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
from rockfuse_dialects.sizes import Size, maximum, product, typical_volume, volume
from rockfuse_dialects.transforms import Merge, Unmerge, regroup
from rockfuse_runtime import Error, dtypes


@operation
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The indices of the elements that are not zero, in row-major order."""
    indices = true_indices(tensor("the input", input) != 0)
    if as_tuple:
        return tuple(indices)
    if not input.ndim:
        return splat(input, 0, (*indices[0].shape, 0), dtypes.INT64)
    return stack(indices, 1)


def true_indices(mask: Tensor, count: Size | None = None) -> list[Tensor]:
    """Along each axis. A `count` that is given is not read back."""
    flat, _ = _compaction(mask, count)
    indices, rest = [], convert(flat, dtypes.INT64)
    for size in reversed(mask.shape[1:]):
        divisor = size_of(mask, maximum(size, 1))
        indices.append(rest - rest // divisor * divisor)
        rest = rest // divisor
    return [rest, *reversed(indices)]


@operation
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(tensor("the input", input).shape, tensor("the mask", mask).shape)
    return selected(expand(input, shape), expand(mask, shape), 0)


def selected(x: Tensor, mask: Tensor, axis: int, count: Size | None = None) -> Tensor:
    """The mask's axes of `x`, from `axis` on, become one that has the chosen places.

    A `count` that is given is not read back. Places past the mask's own count have zeros.
    """
    if mask.dtype != dtypes.BOOL:
        raise Error(f"the mask must be boolean, not {mask.dtype}")
    end = axis + mask.ndim
    complaint = f"the mask {mask.shape} must match the axes that it indexes, {x.shape[axis:end]}"
    if end > x.ndim:
        raise Error(complaint)
    x = agree_along(x, dict(enumerate(mask.shape, axis)), complaint)
    places, ranks = _compaction(mask, count)
    rows = view(x, *regroup([range(axis), range(axis, end), range(end, x.ndim)]))
    each = (expand(index, (rows.shape[0], *index.shape)) for index in (places, ranks))
    return view(move_rows(rows, *each), Unmerge(2, x.shape[end:]), Unmerge(0, x.shape[:axis]))


def _compaction(mask: Tensor, count: Size | None) -> tuple[Tensor, Tensor]:
    """The flat place of each true element; and for each place its rank among those, or -1."""
    flat = view(mask, Merge(0, mask.ndim))
    if not volume(mask.shape):
        places = splat(mask, -1, (0 if count is None else count,), dtypes.INT32)
        return places, splat(mask, 0, flat.shape, dtypes.INT32)
    require_at_most(mask, product(mask.shape), control.LARGEST, "a mask has under 2**31 elements")
    if count is None:
        total = reduce(convert(flat, dtypes.INT32), "sum", [0])
        usual = typical_volume(mask.shape) // 2
        count = control.read_size(total, "selected", volume(mask.shape), usual=usual)
    ranks = where(flat, cumsum(flat, 0, dtype=dtypes.INT32) - 1, -1)
    return last_writers(ranks[None], count)[0], ranks
