"""Ops that write at positions which come from a tensor. One that is out of range writes nothing."""

from __future__ import annotations

from collections.abc import Sequence

from rockfuse.graph import pointwise
from rockfuse.graph.operation import axis_of, operation, require_at_most, tensor
from rockfuse.graph.ops.arithmetic import maximum, minimum, where
from rockfuse.graph.ops.indexing import Lines, integers, take_rows
from rockfuse.graph.ops.scans import cumsum
from rockfuse.graph.ops.shapes import flatten_front
from rockfuse.graph.primitives import (
    Operand,
    agree,
    broadcast_shapes,
    convert,
    expand,
    gather_rows,
    iota,
    last_writers,
    move_rows,
    scatter_rows,
    splat,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects import sizes
from rockfuse_dialects.sizes import Shape, Size, is_open, product, volume
from rockfuse_dialects.transforms import Merge, Pad, Permute, Slice, Unmerge
from rockfuse_runtime import Error, dtypes

_COMBINE = {"sum": Tensor.__add__, "prod": Tensor.__mul__, "max": maximum, "min": minimum}
_REDUCTIONS = {None: None, "add": "sum", "multiply": "prod"}


@operation
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    """Of the elements with equal indices, the last wins, and it alone has a gradient."""
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise Error("needs either src or value")
    if not isinstance(reduce, str | None) or reduce not in _REDUCTIONS:
        raise Error(f"reduce must be None, 'add' or 'multiply', not {reduce!r:.60}")
    return scatter_along(input, dim, index, source, _REDUCTIONS[reduce])


@operation
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_along(input, dim, index, tensor("src", src), "sum")


def scatter_along(
    x: Tensor, dim: int, index: Tensor, source: Operand, combine: str | None
) -> Tensor:
    """`combine` is a kind of reduction, or None to overwrite."""
    axis, index = axis_of(dim, tensor("the input", x).ndim), integers("index", index)
    given, source = source, _like(x, source, index.shape)
    if not volume(index.shape):
        return x
    if not min(x.ndim, index.ndim, source.ndim) and max(x.ndim, index.ndim, source.ndim) <= 1:
        flat = scatter_along(x.flatten(), 0, index.flatten(), source.flatten(), combine)
        return flat.reshape(x.shape)
    if not x.ndim == index.ndim == source.ndim:
        raise Error(
            f"the input {x.shape}, index {index.shape} and src {source.shape} "
            "must have as many axes as each other"
        )
    for other, size in enumerate(index.shape):
        complaint = f"index {index.shape} is longer than src {source.shape} in dim {other}"
        require_at_most(x, size, source.shape[other], complaint)
    lines = Lines.of(index, axis, x)
    values = lines.flatten(view(source, *(Slice(i, 0, n) for i, n in enumerate(index.shape))))

    def placed(flat: Tensor, fill: float) -> Tensor:
        """In the shape of x, which may be longer than the index along the other axes."""
        part = lines.unflatten(flat)
        gaps = enumerate(zip(x.shape, part.shape, strict=True))
        return view(part, *(Pad(other, 0, whole - own, fill) for other, (whole, own) in gaps))

    if combine is None:
        written, chosen = _winners(values, lines.rows, x.shape[axis])
        return where(
            placed(written, 0), placed(chosen, 0) if given is source else _like(x, given, ()), x
        )
    totals = scatter_rows(values, lines.rows, x.shape[axis], combine)
    return _COMBINE[combine](x, placed(totals, pointwise.neutral(combine, x.dtype)))


@operation
def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Operand, accumulate: bool = False
) -> Tensor:
    """`indices` are integer tensors, or one mask. None skips an axis. The last of equals wins."""
    listed = [indices] if isinstance(indices, Tensor) else list(indices)
    given = {axis: tensor("each index", it) for axis, it in enumerate(listed) if it is not None}
    values = _like(tensor("the input", input), values, ())
    if not given or len(listed) > input.ndim + (not input.ndim):
        raise Error(f"{len(listed)} indices, not all None, need as many axes in {input.shape}")
    first, axes = min(given), list(given)
    is_mask = len(given) == 1 and given[first].dtype == dtypes.BOOL
    if is_mask:
        axes = list(range(first, first + given[first].ndim))
    if axes and axes[-1] >= input.ndim:
        raise Error(f"the indices need {axes[-1] + 1} axes in {input.shape}")
    order = Permute((*axes, *(axis for axis in range(input.ndim) if axis not in axes)))

    # As in NumPy, the axes of adjacent indices stay in their place, and those of others go first.
    rank = 1 if is_mask else max(index.ndim for index in given.values())
    ahead = first if axes == list(range(first, first + len(axes))) else 0
    values = _moved_to_front(values, ahead, rank, input.ndim - len(axes) + rank)
    if is_mask:
        result = _put_masked(view(input, order), given[first], values, accumulate)
    else:
        combine = "sum" if accumulate else None
        result = put(view(input, order), list(given.values()), values, combine)
    return view(result, order.undo())


def _like(x: Tensor, values: Operand, shape: Shape) -> Tensor:
    """A number fills `shape`."""
    values = values if isinstance(values, Tensor) else splat(x, values, shape, x.dtype)
    if values.dtype != x.dtype:
        raise Error(f"the input is {x.dtype}, but the values are {values.dtype}")
    return values


def _moved_to_front(values: Tensor, first: int, count: int, rank: int) -> Tensor:
    """Moves `count` axes from `first` on, of the `rank` axes that the values broadcast to."""
    while values.ndim > rank and values.shape[0] == 1:
        values = values[0]
    if values.ndim > rank:
        raise Error(f"the values {values.shape} have more than the {rank} axes that are indexed")
    order = (*range(first, first + count), *range(first), *range(first + count, rank))
    return view(values, *[Merge(0, 0)] * (rank - values.ndim), Permute(order))


def _winners(values: Tensor, rows: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """For each element of (B, count, D): whether `values` has one for it, and the last of those."""
    shape = (rows.shape[0], count, values.shape[2])
    if rows.shape[1] == 1:  # as of a label
        return expand((iota(rows, count) == rows)[..., None], shape), expand(values, shape)
    last = last_writers(rows, count)
    wins = gather_rows(last[..., None], rows)[..., 0] == iota(rows, rows.shape[1])
    return expand((last >= 0)[..., None], shape), move_rows(values, last, where(wins, rows, -1))


def put(x: Tensor, indices: Sequence[Tensor], values: Tensor, combine: str | None) -> Tensor:
    """Along the leading axes. `combine` is a kind of reduction, or None to overwrite."""
    front, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    flat: Tensor | int = 0
    inside = splat(x, True, (), dtypes.BOOL)
    for index, size in zip(indices, front, strict=True):
        wide = convert(integers("each index", index), dtypes.INT64)
        flat = where(wide < 0, wide + size, wide) + flat * size
        inside = (wide >= -size) & (wide < size) & inside
    shape = broadcast_shapes(*(index.shape for index in indices))
    rows = flatten_front(where(inside, flat, -1), len(shape))[None]
    values = view(flatten_front(expand(values, shape + rest), len(shape)), Merge(1, len(rest)))[
        None
    ]

    def placed(part: Tensor) -> Tensor:
        return view(part[0], Unmerge(1, rest), Unmerge(0, front))

    if combine is not None:
        return _COMBINE[combine](x, placed(scatter_rows(values, rows, product(front), combine)))
    written, chosen = _winners(values, rows, product(front))
    return where(placed(written), placed(chosen), x)


def _put_masked(x: Tensor, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    complaint = f"the mask {mask.shape} must match the axes that it indexes, {x.shape[: mask.ndim]}"
    mask, rest = agree(mask, x.shape[: mask.ndim], complaint), x.shape[mask.ndim :]
    if (count := values.shape[0]) == 1:
        values = expand(values[0], rest)
    else:
        order = view(cumsum(mask.flatten(), 0) - 1, Unmerge(0, mask.shape))
        if is_open(count):  # in a call that gives one value, all take it
            order = order * sizes.minimum(count - 1, 1)
        values = take_rows(expand(values, (count, *rest)), order)
    chosen = view(mask, *[Merge(mask.ndim, 0)] * len(rest))
    return where(chosen, x + values if accumulate else values, x)
