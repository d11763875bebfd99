"""Ops that read at positions which come from a tensor.

A kernel cannot raise, so an index out of range reads as NaN (0 in integers).
"""

from __future__ import annotations

from dataclasses import dataclass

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
from rockfuse.graph.ops.shapes import checked_position, flatten_front, unflatten_front
from rockfuse.graph.primitives import (
    convert,
    expand,
    gather_rows,
    iota,
    scatter_rows,
    splat,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.index import variable
from rockfuse_dialects.sizes import (
    Size,
    minimum,
    volume,
)
from rockfuse_dialects.transforms import (
    Merge,
    Pad,
    Permute,
    Slice,
    Transform,
    Unmerge,
    View,
    regroup,
)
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
    lines = Lines.of(index, axis, input)
    crops = (Slice(other, 0, size) for other, size in enumerate(index.shape) if other != axis)
    return lines.unflatten(gather_rows(lines.flatten(view(input, *crops)), lines.rows))


@dataclass(frozen=True)
class Lines:
    """Tensors as (B, N, D), for an index along an axis, which is N.

    D is the axes along which the index only repeats, so that whole rows move. B is the rest.
    """

    index: Tensor
    axis: int
    batch: list[int]
    repeated: list[int]

    @staticmethod
    def of(index: Tensor, axis: int, indexed: Tensor) -> Lines:
        others = [other for other in range(index.ndim) if other != axis]
        for other in others:
            complaint = (
                f"index {index.shape} is longer than the input {indexed.shape} in dim {other}"
            )
            require_at_most(index, index.shape[other], indexed.shape[other], complaint)
        repeated = [other for other in others if repeats_along(index, other)]
        return Lines(index, axis, [it for it in others if it not in repeated], repeated)

    @property
    def rows(self) -> Tensor:
        """The index, as (B, N)."""
        once = view(self.index, *(link for axis in self.repeated for link in self._first(axis)))
        return self.flatten(once)[..., 0]

    def flatten(self, x: Tensor) -> Tensor:
        return view(x, *regroup([self.batch, [self.axis], self.repeated]))

    def unflatten(self, x: Tensor) -> Tensor:
        batch, repeated = (
            tuple(self.index.shape[axis] for axis in axes) for axes in (self.batch, self.repeated)
        )
        order = Permute((*self.batch, self.axis, *self.repeated))
        return view(x, Unmerge(2, repeated), Unmerge(0, batch), order.undo())

    def _first(self, axis: int) -> list[Transform]:
        """An open axis may be empty, and then any number will do."""
        kept = minimum(self.index.shape[axis], 1)
        return [Slice(axis, 0, kept), Pad(axis, 0, 1 - kept)]


def repeats_along(x: Tensor, axis: int) -> bool:
    """Whether views alone show that it is the same all along the axis."""
    base = x
    chain: tuple[Transform, ...] = ()
    while base.node.kind == "view":
        base, chain = Tensor(x.graph, base.node.operands[0]), base.node.settings["chain"] + chain
    at = tuple(variable(f"axis{number}", size) for number, size in enumerate(x.shape))
    below, paddings = View(base.shape, chain).locate(at)
    used = (*below, *(guard for padding in paddings for guard in padding.guards))
    return all(at[axis].variables.isdisjoint(it.variables) for it in used)
