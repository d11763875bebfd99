"""`as_strided` and its scatter, which in-place ops on views leave in a backward graph.

They speak of memory, so they are converted where the operand is a dense block, and the view is one
that slices, reshapes and transposes could have made.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

import rockfuse as rf
from rockfuse.graph.primitives import agree, convert, splat, view
from rockfuse.graph.tensor import Tensor
from rockfuse.torch import fakes
from rockfuse.torch.aten.targets import is_view
from rockfuse_dialects.sizes import Size, exact_quotient, product, typical
from rockfuse_dialects.transforms import Merge, Permute, Slice, Unmerge, View
from rockfuse_runtime import Error, dtypes


def _as_strided(node: fx.Node, like: Tensor, x: Tensor, *window: Any) -> Tensor:
    order, old, new = _order_in_memory(node, window), node.args[0].meta["val"], node.meta["val"]
    after = fakes.dense_layout(new)
    if (
        after
        and fakes.lies_as(new, after.order)
        and statically_known_true(old.numel() == new.numel())
        and statically_known_true(old.storage_offset() == new.storage_offset())
    ):
        stored = x.permute(order).reshape([like.shape[axis] for axis in after.order])
        return view(stored, Permute(after.order).undo())
    return view(x, *_window(node, x, order, *window).chain)


def _as_strided_scatter(
    node: fx.Node, like: Tensor, x: Tensor, source: Tensor, *window: Any
) -> Tensor:
    seen = _window(node, x, _order_in_memory(node, window), *window)
    for condition in seen.conditions():
        x.graph.require(condition)
    undo = seen.inverse()
    assert undo is not None
    placed = view(convert(agree(source, seen.shape), x.dtype), *undo.chain)
    if not any(isinstance(link, Slice) for link in seen.chain):
        return placed
    return rf.where(view(splat(x, True, seen.shape, dtypes.BOOL), *undo.chain), placed, x)


def _order_in_memory(node: fx.Node, window: Sequence[Any]) -> tuple[int, ...]:
    base = node.args[0]
    layout = fakes.dense_layout(base.meta["val"])
    if not layout or not fakes.lies_as(base.meta["val"], layout.order):
        raise Error("its operand is no dense block")
    while is_view(base.target) or base.target is operator.getitem:
        base = base.args[0]
    if base.op == "placeholder" and any(offset is not None for offset in window[2:]):
        raise Error("an input's storage offset may differ from call to call")
    return layout.order


def _window(
    node: fx.Node,
    x: Tensor,
    order: tuple[int, ...],
    sizes: Sequence[Size],
    strides: Sequence[Size],
    offset: Size | None = None,
) -> View:
    """The block splits into an axis for each stride, and the view is a slice of each."""
    if not statically_known_true(node.args[0].meta["val"].storage_offset() == 0):
        raise Error("its operand starts inside its storage")
    moving = [axis for axis, size in enumerate(sizes) if size != 1]
    moving.sort(key=lambda axis: -typical(strides[axis]))
    steps = [product(x.shape), *(strides[axis] for axis in moving), 1]
    extents = [exact_quotient(*pair) if pair[1] else None for pair in itertools.pairwise(steps)]
    if not all(extents):
        raise Error("its strides do not nest")
    seen = View(x.shape).then(
        Permute(order), Merge(0, x.ndim), Unmerge(0, tuple(filter(None, extents)))
    )
    rest = offset or 0
    for axis, size in enumerate([*(sizes[axis] for axis in moving), 1]):
        start, rest = rest // steps[axis + 1], rest % steps[axis + 1]
        seen = seen.then(Slice(axis, start, size))
    listed = [*moving, *(axis for axis in range(len(sizes)) if axis not in moving)]
    ones = Unmerge(len(moving), (1,) * (len(sizes) - len(moving)))
    return seen.then(ones, Permute(tuple(listed)).undo())


# Each takes the node, and a tensor like its result, before the op's arguments.
OPS: dict[str, Callable[..., Tensor]] = {
    "as_strided": _as_strided,
    "as_strided_scatter": _as_strided_scatter,
}
