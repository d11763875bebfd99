"""Ops that rearrange elements. They are views, which the kernels that read them absorb."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from rockfuse.graph.limits import check_node_count, check_shape
from rockfuse.graph.operation import (
    Ints,
    Sizes,
    as_size,
    axis_of,
    fixed,
    is_size,
    listed_axes,
    operation,
    per_axis,
    require_at_most,
    require_equal,
    sizes_per_axis,
    tensor,
)
from rockfuse.graph.primitives import (
    agree,
    as_element,
    common_shape,
    convert,
    elementwise,
    emit,
    expand,
    result_type,
    splat,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects import transforms
from rockfuse_dialects.sizes import (
    Expression,
    Shape,
    Size,
    bound,
    ceil_div,
    is_at_most,
    maximum,
    minimum,
    product,
    volume,
)
from rockfuse_dialects.transforms import Broadcast, Embed, Extend, Merge, Permute, Slice, Unmerge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.errors import unknown


@operation
def reshape(input: Tensor, shape: Sequence[Size]) -> Tensor:
    target = _fill_in(_sizes(shape), input.shape)
    count = product(target)
    require_equal(
        input, product(input.shape), count, f"cannot reshape {input.shape} to {tuple(shape)}"
    )
    if not volume(target) or not volume(input.shape):
        return view(input, Merge(0, input.ndim), Slice(0, 0, count), Unmerge(0, target))
    return view(input, *transforms.reshape(input.shape, target))


def _sizes(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or not all(
        isinstance(size, Expression) or (isinstance(size, int) and size >= -1) for size in shape
    ):
        raise Error(f"{shape!r} is no shape")
    check_shape(tuple(size for size in shape if size != -1))
    return tuple(shape)


def _fill_in(target: Shape, source: Shape) -> Shape:
    """Replaces a -1 by the size that is left over."""
    if -1 not in target:
        return target
    known = [size for size in target if size != -1]
    if len(known) < len(target) - 1 or not volume(known):
        raise Error(f"cannot tell what -1 stands for in {target}")
    rest = product(source) // product(known)
    return tuple(rest if size == -1 else size for size in target)


@operation
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim)
    if first > last:
        raise Error(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return view(input, Merge(first, min(last - first + 1, input.ndim)))


def flatten_front(x: Tensor, count: int) -> Tensor:
    return view(x, Merge(0, count))


def unflatten_front(x: Tensor, sizes: Shape) -> Tensor:
    return view(x, Unmerge(0, sizes))


@operation
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return view(input, Merge(axis_of(dim, input.ndim + 1), 0))


@operation
def squeeze(input: Tensor, dim: Ints | None = None) -> Tensor:
    """An open axis stays, even in a call that makes it 1: a rank cannot depend on the call."""
    axes = [axis for axis in listed_axes(dim, input.ndim) if input.shape[axis] == 1]
    return view(input, *(Unmerge(axis, ()) for axis in reversed(axes)))


@operation
def permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    if not isinstance(dims, tuple | list):
        raise Error(f"dims must list every axis, not {dims!r}")
    return view(input, Permute(tuple(axis_of(dim, input.ndim) for dim in dims)))


@operation
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    first, second = axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    swapped = {first: second, second: first}
    return permute(input, [swapped.get(axis, axis) for axis in range(input.ndim)])


@operation
def broadcast_to(input: Tensor, shape: Sequence[Size]) -> Tensor:
    """A size of -1 keeps the axis as it is."""
    own = (-1,) * (len(_sizes(shape)) - input.ndim) + input.shape
    target = tuple(old if new == -1 else new for old, new in zip(own, shape, strict=False))
    if -1 in target or len(shape) < input.ndim:
        raise Error(f"cannot broadcast {input.shape} to {tuple(shape)}")
    return expand(input, target)


@operation
def tile(input: Tensor, dims: Sequence[Size]) -> Tensor:
    counts = sizes_per_axis(
        input, "dims", [1] * (input.ndim - len(dims)) + list(dims), max(len(dims), input.ndim), 0
    )
    check_shape(counts)
    x = expand(input, (1,) * (len(counts) - input.ndim) + input.shape)
    for axis, count in enumerate(counts):
        x = view(x, Merge(axis, 0), Broadcast(axis, count), Merge(axis, 2))
    return x


@operation
def narrow(input: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    axis, size = _sized_axis(input, dim)
    first = _from_front(as_size("start", start), size)
    (count,) = sizes_per_axis(input, "length", length, 1, 0)
    complaint = f"{length} elements from {start} on do not fit in {size}"
    require_at_most(input, 0, first, complaint)
    require_at_most(input, first + count, size, complaint)
    return view(input, Slice(axis, first, count))


def _sized_axis(x: Tensor, dim: int) -> tuple[int, Size]:
    """The axis that `dim` names, and its size."""
    if not tensor("the input", x).ndim:
        raise Error("needs a tensor with at least one axis")
    axis = axis_of(dim, x.ndim)
    return axis, x.shape[axis]


def _from_front(position: Size, size: Size) -> Size:
    """A negative position counts from the end."""
    is_negative = minimum(maximum(-position, 0), 1)
    return position + is_negative * size


@operation
def flip(input: Tensor, dims: Ints) -> Tensor:
    sizes = dict(_sized_axis(input, axis) for axis in listed_axes(dims, input.ndim))
    return view(input, *(Embed(axis, (size,), (-1,), size - 1) for axis, size in sizes.items()))


@operation
def index(input: Tensor, key: Any) -> Tensor:
    """`input[key]`, with integers, slices, None, an ellipsis and one boolean mask."""
    keys = list(key) if isinstance(key, tuple) else [key]
    masks = [item for item in keys if isinstance(item, Tensor) and item.dtype == dtypes.BOOL]
    if len(masks) > 1:
        raise Error("only one index may be a mask: combine them, or index twice")
    spare = input.ndim - sum(item is not None and item is not ... for item in keys)
    spare -= sum(mask.ndim - 1 for mask in masks)
    if spare < 0:
        raise Error(f"{input.ndim - spare} indices are too many for shape {input.shape}")
    x, axis = input, 0
    for item in keys:
        if item is ...:
            axis, spare = axis + spare, 0
        elif item is None:
            x, axis = view(x, Merge(axis, 0)), axis + 1
        elif isinstance(item, slice):
            x, axis = _slice(x, axis, item), axis + 1
        elif is_size(item) and not isinstance(item, bool):
            x = _select(x, axis, as_size("an index", item))
        elif masks and item is masks[0]:
            from rockfuse.graph.ops.masks import selected  # which is written with these ops

            x, axis = selected(x, item, axis), axis + 1
        else:
            raise Error(
                f"cannot index with {item!r:.60}: use integers, slices, None, ... or a mask; "
                "rf.index_select and rf.gather take a tensor of integers"
            )
    return x


def _select(x: Tensor, axis: int, position: Size) -> Tensor:
    size = x.shape[axis]
    complaint = f"index {position} is out of range for an axis of size {size}"
    return view(
        x, Slice(axis, checked_position(x, position, size, complaint), 1), Unmerge(axis, ())
    )


def checked_position(beside: Tensor, position: Size, size: Size, complaint: str) -> Size:
    """An index along an axis of `size`, counted from the front."""
    require_at_most(beside, position + 1, size, complaint)
    require_at_most(beside, -position, size, complaint)
    return _from_front(position, size)


def _slice(x: Tensor, axis: int, span: slice) -> Tensor:
    if not all(part is None or is_size(part) for part in (span.start, span.stop, span.step)):
        raise Error(f"a slice must hold integers, not {span!r:.80}")
    if span.step == 0:
        raise Error("the step of a slice cannot be zero")
    size, step = x.shape[axis], 1 if span.step is None else as_size("step", span.step)
    start, stop = (
        None if end is None else _from_front(as_size("an end", end), size)
        for end in (span.start, span.stop)
    )
    # An end that is past the axis on its far side needs no clamping: the slice is empty.
    if is_at_most(step, -1):
        start = size - 1 if start is None else minimum(start, size - 1)
        stop = -1 if stop is None else maximum(stop, -1)
        count = maximum(ceil_div(start - stop, -step), 0)
    else:
        require_at_most(x, 1, step, f"the open step {step} of a slice must be positive")
        start = 0 if start is None else maximum(start, 0)
        stop = size if stop is None else minimum(stop, size)
        count = maximum(ceil_div(stop - start, step), 0)
    if step == 1:
        return view(x, Slice(axis, minimum(start, size), count))
    return view(x, Embed(axis, (count,), (step,), start))


@operation
def split(tensor: Tensor, split_size_or_sections: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    (axis, size), sections = _sized_axis(tensor, dim), split_size_or_sections
    if not isinstance(sections, Sequence):
        (step,) = sizes_per_axis(tensor, "split_size", sections, 1, int(size != 0))
        count = maximum(ceil_div(size, step), 1) if size else 1
        if not isinstance(count, int):
            raise Error(
                f"how many parts of {step} an axis of size {size} has depends on the call: "
                "list the sections, or use chunk"
            )
        sections = _equal_sections(tensor, size, step, count)
    check_node_count(len(tensor.graph.nodes) + len(sections))
    complaint = f"sections {list(sections)!r:.80} must be sizes that add up to {size}"
    if not all(map(is_size, sections)):
        raise Error(complaint)
    lengths = [as_size("a section", length) for length in sections]
    for length in lengths:
        require_at_most(tensor, 0, length, complaint)
    *starts, total = itertools.accumulate([0, *lengths])
    require_equal(tensor, total, size, complaint)
    return tuple(view(tensor, Slice(axis, *span)) for span in zip(starts, lengths, strict=True))


def _equal_sections(x: Tensor, size: Size, step: Size, count: int) -> list[Size]:
    check_node_count(len(x.graph.nodes) + count)
    return [*[step] * (count - 1), size - (count - 1) * step]


@operation
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """PyTorch gives fewer chunks at some sizes. Along an open axis, such a call is refused."""
    (_, size), (count,) = _sized_axis(input, dim), per_axis("chunks", chunks, 1, 1)
    step = ceil_div(size, count)
    if size and isinstance(size, int):
        return split(input, step, dim)
    sections = _equal_sections(input, size, step, count)
    complaint = f"an axis of size {size} gives fewer than {count} chunks"
    require_at_most(input, minimum(size, 1), sections[-1], complaint)
    return split(input, sections, dim)


@operation
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    axis, size = _sized_axis(input, dim)
    count = fixed(size, f"dim {dim}, which counts the results,")
    check_node_count(len(input.graph.nodes) + count)
    return tuple(_select(input, axis, position) for position in range(count))


@operation
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if isinstance(tensors, Tensor):
        raise Error("needs a list of tensors")
    given = [tensor("each item", item) for item in tensors]
    check_node_count(2 * len(given))
    # As in PyTorch, an empty vector joins a tensor of any shape.
    parts, dtype = [part for part in given if part.shape != (0,)] or given, result_type(*given)
    axis = axis_of(dim, parts[0].ndim)
    shapes = [part.shape for part in parts]
    listed = ", ".join(map(str, dict.fromkeys(shapes)))
    complaint = f"shapes {listed} must differ only along dim {dim}"
    if len(set(map(len, shapes))) > 1 or not shapes[0]:
        raise Error(complaint)
    common, sizes = common_shape(*shapes), [shape[axis] for shape in shapes]
    parts = [
        agree(part, (*common[:axis], size, *common[axis + 1 :]), complaint)
        for part, size in zip(parts, sizes, strict=True)
    ]
    parts = [convert(part, dtype) for part in parts if bound(part.shape[axis])] or parts[:1]
    if len(parts) == 1:
        return convert(parts[0], dtype)
    length = functools.reduce(operator.add, (part.shape[axis] for part in parts))
    shape = (*common[:axis], length, *common[axis + 1 :])
    return emit("concat", parts, shape, dtype, axis=axis)


@operation
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    items = list(tensors)
    check_node_count(3 * len(items))
    return cat([unsqueeze(item, dim) for item in items], dim)


@operation
def pad(
    input: Tensor,
    pad: Sequence[Size],
    mode: str = "constant",
    value: float | Expression | None = None,
) -> Tensor:
    """`pad` lists (before, after) from the last axis backwards. A negative amount crops."""
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise unknown("mode", mode, ["constant", "reflect", "replicate", "circular"])
    paired = isinstance(pad, tuple | list) and len(pad) in range(0, 2 * input.ndim + 1, 2)
    if not paired or not all(isinstance(amount, int | Expression) for amount in pad):
        raise Error(f"pad must hold two integers for each padded axis of {input.shape}, not {pad}")
    if mode == "constant" and isinstance(value, Expression):
        inside = _padded(splat(input, True, input.shape, dtypes.BOOL), pad, mode, False)
        filling = splat(input, value, (), input.dtype)
        return elementwise("where", inside, _padded(input, pad, mode, 0), filling)
    return _padded(input, pad, mode, 0 if value is None else value)


def _padded(x: Tensor, pad: Sequence[Size], mode: str, value: float | Expression) -> Tensor:
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        if not before and not after:
            continue
        size = x.shape[axis]
        complaint = f"cannot pad an axis of size {size} by {before, after}"
        require_at_most(x, -before - after, size, complaint)
        added = maximum(before, 0), maximum(after, 0)
        cropped = maximum(-before, 0), maximum(-after, 0)
        if mode == "constant":
            fill = as_element(value, x.dtype)
            x = view(x, *transforms.fit(axis, size, before, before + size + after, fill))
        elif mode == "circular":  # only what is left wraps around
            x = _extend(
                narrow(x, axis, cropped[0], size - cropped[0] - cropped[1]), axis, *added, mode
            )
        else:
            x = narrow(_extend(x, axis, *added, mode), axis, cropped[0], before + size + after)
    return x


def _extend(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """Pads with the tensor's own elements."""
    size = x.shape[axis]
    complaint = f"{mode} padding of {before, after} is too large for an axis of size {size}"
    for amount in (before, after):
        needed = minimum(amount, 1) if mode == "replicate" else amount + (mode == "reflect")
        require_at_most(x, needed, size, complaint)
    if mode != "circular":
        return view(x, Extend(axis, before, after, -1 if mode == "reflect" else 0))
    return cat(
        [view(x, Slice(axis, size - before, before)), x, view(x, Slice(axis, 0, after))], axis
    )
