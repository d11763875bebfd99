"""Ops that take their positions from a tensor.

A kernel cannot raise, so an index out of range reads as NaN (0 in integers) and writes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from rockfuse.graph.operation import (
    as_size,
    axis_of,
    is_integer,
    is_size,
    operation,
    require_at_most,
    sizes_per_axis,
    tensor,
)
from rockfuse.graph.ops.arithmetic import detach, where
from rockfuse.graph.ops.scans import cumsum
from rockfuse.graph.ops.shapes import checked_position, flatten_front, unflatten_front
from rockfuse.graph.primitives import (
    Operand,
    agree,
    broadcast_shapes,
    convert,
    expand,
    gather_rows,
    iota,
    reduce,
    scatter_rows,
    splat,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import (
    Size,
    is_open,
    minimum,
    product,
    volume,
)
from rockfuse_dialects.transforms import Merge, Slice, Unmerge
from rockfuse_runtime import Error, dtypes


def integers(name: str, value: Tensor) -> Tensor:
    if tensor(name, value).dtype not in (dtypes.INT32, dtypes.INT64):
        raise Error(f"{name} must be int32 or int64, not {value.dtype}")
    return value


def take_rows(source: Tensor, rows: Tensor) -> Tensor:
    """`source[rows]`, for rows of any shape."""
    flat = flatten_front(rows, rows.ndim)
    taken = gather_rows(view(source, Merge(1, source.ndim - 1))[None], flat[None])[0]
    return unflatten_front(view(taken, Unmerge(1, source.shape[1:])), rows.shape)


@operation
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: Size | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The weight's gradient is dense, whatever `sparse` says."""
    if max_norm is not None:
        raise Error("max_norm would change the weight in place: use rf.renorm and graph.update")
    if tensor("weight", weight).ndim != 2:
        raise Error(f"weight must be (entries, width), but its shape is {weight.shape}")
    rows, entries = take_rows(weight, integers("the input", input)), weight.shape[0]
    if scale_grad_by_freq:
        shares = 1 / take_rows(_frequencies(input, entries), input)
        rows = convert(detach(rows) + (rows - detach(rows)) * shares, rows.dtype)
    if padding_idx is None:
        return rows
    complaint = f"padding_idx {padding_idx!r} is out of range for {entries} entries"
    if not is_size(padding_idx):
        raise Error(complaint)
    padding = checked_position(weight, as_size("padding_idx", padding_idx), entries, complaint)
    return where((input == padding)[..., None], detach(rows), rows)


def _frequencies(rows: Tensor, entries: Size) -> Tensor:
    """How often each entry is named, as (entries, 1)."""
    ones = flatten_front(splat(rows, 1, (*rows.shape, 1), dtypes.FLOAT32), rows.ndim)
    return scatter_rows(ones[None], flatten_front(rows, rows.ndim)[None], entries)[0]


@operation
def one_hot(tensor: Tensor, num_classes: Size = -1) -> Tensor:
    if is_integer(num_classes) and num_classes == -1:
        raise Error("needs num_classes: a shape cannot depend on the values of a tensor")
    classes = iota(tensor, sizes_per_axis(tensor, "num_classes", num_classes, 1, 1)[0])
    return convert(integers("the input", tensor)[..., None] == classes, dtypes.INT64)


@operation
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, rows = axis_of(dim, input.ndim), integers("index", index).flatten()
    if not input.ndim and rows.shape == (1,):
        return index_select(input[None], 0, rows)[0]
    if index.ndim > 1 or not input.ndim:
        raise Error(f"cannot select from {input.shape} with an index of shape {index.shape}")
    source = flatten_front(view(input, Merge(axis + 1, input.ndim - axis - 1)), axis)
    taken = gather_rows(source, expand(rows, (source.shape[0], *rows.shape)))
    return unflatten_front(view(taken, Unmerge(2, input.shape[axis + 1 :])), input.shape[:axis])


@operation
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    axis = axis_of(dim, input.ndim)
    if input.ndim <= 1 and integers("index", index).ndim <= 1:
        return take_rows(input.flatten(), index)
    if not volume(index.shape):
        return splat(input, 0, index.shape, input.dtype)
    if integers("index", index).ndim != input.ndim:
        raise Error(f"index {index.shape} must have as many axes as the input {input.shape}")
    for other in set(range(input.ndim)) - {axis}:
        complaint = f"index {index.shape} is longer than the input {input.shape} in dim {other}"
        require_at_most(input, index.shape[other], input.shape[other], complaint)
    crops = (Slice(other, 0, size) for other, size in enumerate(index.shape) if other != axis)
    order = [*range(axis), *range(axis + 1, input.ndim), axis]
    source, rows = view(input, *crops).permute(order), index.permute(order)
    flat = [flatten_front(it, input.ndim - 1) for it in (source, rows)]
    taken = unflatten_front(gather_rows(flat[0][..., None], flat[1])[..., 0], rows.shape[:-1])
    return taken.permute([order.index(it) for it in range(input.ndim)])


@operation
def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Operand, accumulate: bool = False
) -> Tensor:
    """`indices` are integer tensors for the leading axes, or one mask. The last of equals wins."""
    indices = [indices] if isinstance(indices, Tensor) else list(indices)
    values = values if isinstance(values, Tensor) else splat(input, values, (), input.dtype)
    if values.dtype != input.dtype:
        raise Error(f"the input is {input.dtype}, but the values are {values.dtype}")
    if len(indices) == 1 and indices[0].dtype == dtypes.BOOL:
        return _put_masked(input, indices[0], values, accumulate)
    front, rest = input.shape[: len(indices)], input.shape[len(indices) :]
    if not 0 < len(indices) <= input.ndim:
        raise Error(f"{len(indices)} indices need as many axes in {input.shape}")
    flat: Tensor | int = 0
    inside = splat(input, True, (), dtypes.BOOL)
    for index, size in zip(indices, front, strict=True):
        wide = convert(integers("each index", index), dtypes.INT64)
        flat = where(wide < 0, wide + size, wide) + flat * size
        inside = (wide >= -size) & (wide < size) & inside
    shape = broadcast_shapes(*(index.shape for index in indices))
    rows = flatten_front(where(inside, flat, -1), len(shape))
    values = flatten_front(expand(values, shape + rest), len(shape))
    if accumulate:
        flat_values = view(values, Merge(1, len(rest)))[None]
        return input + scatter_rows(flat_values, rows[None], product(front))[0].reshape(input.shape)
    writers = where(iota(input, product(front))[:, None] == rows, iota(input, rows.shape[0]), -1)
    last = view(reduce(writers, "max", [1]), Unmerge(0, front))
    return where(_against(last >= 0, input), take_rows(values, last), input)


def _put_masked(x: Tensor, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    complaint = f"the mask {mask.shape} must match the leading axes of {x.shape}"
    mask = agree(mask, x.shape[: mask.ndim], complaint)
    rest = x.shape[mask.ndim :]
    if values.ndim > len(rest) and values.shape[0] != 1:
        order = view(cumsum(mask.flatten(), 0) - 1, Unmerge(0, mask.shape))
        if is_open(count := values.shape[0]):  # in a call that gives one value, all take it
            order = order * minimum(count - 1, 1)
        values = take_rows(expand(values, values.shape[:1] + rest), order)
    return where(_against(mask, x), x + values if accumulate else values, x)


def _against(mask: Tensor, x: Tensor) -> Tensor:
    return view(mask, *[Merge(mask.ndim, 0)] * (x.ndim - mask.ndim))
