"""Ops that rearrange elements. They are views, which the kernels that read them absorb."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from rockfuse.graph.limits import check_node_count, check_shape
from rockfuse.graph.operation import (
    Ints,
    axis_of,
    fixed,
    is_integer,
    listed_axes,
    operation,
    per_axis,
    tensor,
)
from rockfuse.graph.primitives import (
    as_element,
    convert,
    elementwise,
    expand,
    result_type,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects import transforms
from rockfuse_dialects.sizes import (
    Condition,
    Expression,
    Shape,
    Size,
    bound,
    ceil_div,
    product,
    volume,
)
from rockfuse_dialects.transforms import Broadcast, Embed, Merge, Pad, Permute, Slice, Unmerge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.errors import unknown


@operation
def reshape(input: Tensor, shape: Sequence[Size]) -> Tensor:
    target = _fill_in(_sizes(shape), input.shape)
    reason = f"cannot reshape {input.shape} to {tuple(shape)}"
    if (same := Condition(product(input.shape), "==", product(target), reason)).never_holds:
        raise Error(reason)
    input.graph.require(same)
    if not volume(target) or not volume(input.shape):
        return view(input, Merge(0, input.ndim), Slice(0, 0, same.right), Unmerge(0, target))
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
def tile(input: Tensor, dims: Sequence[int]) -> Tensor:
    counts = per_axis(
        "dims", [1] * (input.ndim - len(dims)) + list(dims), max(len(dims), input.ndim), 0
    )
    check_shape(counts)
    x = expand(input, (1,) * (len(counts) - input.ndim) + input.shape)
    for axis, count in enumerate(counts):
        x = view(x, Merge(axis, 0), Broadcast(axis, count), Merge(axis, 2))
    return x


@operation
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    axis, size = _fixed_axis(input, dim)
    if not is_integer(start):
        raise Error(f"start must be an integer, not {start!r:.60}")
    start += size if start < 0 else 0
    return view(input, Slice(axis, start, per_axis("length", length, 1, 0)[0]))


def _fixed_axis(x: Tensor, dim: int) -> tuple[int, int]:
    """The axis that `dim` names, and its size."""
    if not tensor("the input", x).ndim:
        raise Error("needs a tensor with at least one axis")
    axis = axis_of(dim, x.ndim)
    return axis, fixed(x.shape[axis], f"dim {dim}")


@operation
def flip(input: Tensor, dims: Ints) -> Tensor:
    sizes = dict(_fixed_axis(input, axis) for axis in listed_axes(dims, input.ndim))
    return view(input, *(Embed(axis, (size,), (-1,), size - 1) for axis, size in sizes.items()))


@operation
def index(input: Tensor, key: Any) -> Tensor:
    """`input[key]`, with integers, slices, None and an ellipsis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    spare = input.ndim - sum(item is not None and item is not ... for item in keys)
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
        elif isinstance(item, Integral) and not isinstance(item, bool):
            x = _select(x, axis, int(item))
        else:
            raise Error(
                f"cannot index with {item!r:.60}: use integers, slices, None or ...; "
                "rf.index_select and rf.gather take a tensor"
            )
    return x


def _select(x: Tensor, axis: int, position: int) -> Tensor:
    size = x.shape[axis]
    if not -bound(size) <= position < bound(size):
        raise Error(f"index {position} is out of range for an axis of size {size}")
    return view(x, Slice(axis, position + size if position < 0 else position, 1), Unmerge(axis, ()))


def _slice(x: Tensor, axis: int, span: slice) -> Tensor:
    if not all(part is None or is_integer(part) for part in (span.start, span.stop, span.step)):
        raise Error(f"a slice must hold integers, not {span!r:.80}")
    if span.step == 0:
        raise Error("the step of a slice cannot be zero")
    if not span.start and span.stop is None and span.step in (None, 1):
        return x
    picked = range(fixed(x.shape[axis], "a sliced axis"))[span]
    if picked.step == 1:
        return view(x, Slice(axis, picked.start, len(picked)))
    return view(x, Embed(axis, (len(picked),), (picked.step,), picked.start))


@operation
def split(tensor: Tensor, split_size_or_sections: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    (axis, size), sections = _fixed_axis(tensor, dim), split_size_or_sections
    if not isinstance(sections, Sequence):
        (step,) = per_axis("split_size", sections, 1, min(size, 1))
        starts = range(0, max(size, 1), max(step, 1))
        check_node_count(len(tensor.graph.nodes) + len(starts))
        sections = [min(step, size - start) for start in starts]
    check_node_count(len(tensor.graph.nodes) + len(sections))
    if not all(is_integer(length) and length >= 0 for length in sections) or sum(sections) != size:
        raise Error(f"sections {list(sections)!r:.80} must be sizes that add up to {size}")
    spans = zip(itertools.accumulate(sections, initial=0), sections, strict=False)
    return tuple(view(tensor, Slice(axis, start, length)) for start, length in spans)


@operation
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    (_, size), (count,) = _fixed_axis(input, dim), per_axis("chunks", chunks, 1, 1)
    if size:
        return split(input, ceil_div(size, count), dim)
    check_node_count(count)
    return (input,) * count


@operation
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    axis, size = _fixed_axis(input, dim)
    check_node_count(len(input.graph.nodes) + size)
    return tuple(_select(input, axis, position) for position in range(size))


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
    if len({(len(it), it[:axis], it[axis + 1 :]) for it in shapes}) > 1 or not shapes[0]:
        raise Error(f"shapes {', '.join(map(str, shapes))} must differ only along dim {dim}")
    sizes = [fixed(shape[axis], f"dim {dim}") for shape in shapes]
    if len(parts) == 1:
        return convert(parts[0], dtype)
    # Adding -0.0 changes no float, not even the sign of a zero.
    fill = -0.0 if dtypes.is_float(dtype) else 0
    ends = list(itertools.accumulate(sizes))
    placed = [
        view(convert(part, dtype), Pad(axis, end - size, ends[-1] - end, fill))
        for part, size, end in zip(parts, sizes, ends, strict=True)
    ]
    return functools.reduce(functools.partial(elementwise, "add"), placed)


@operation
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    items = list(tensors)
    check_node_count(3 * len(items))
    return cat([unsqueeze(item, dim) for item in items], dim)


@operation
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` lists (before, after) from the last axis backwards. A negative amount crops."""
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise unknown("mode", mode, ["constant", "reflect", "replicate", "circular"])
    paired = isinstance(pad, tuple | list) and len(pad) in range(0, 2 * input.ndim + 1, 2)
    if not paired or not all(isinstance(amount, int) for amount in pad):
        raise Error(f"pad must hold two integers for each padded axis of {input.shape}, not {pad}")
    x = input
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        if not before and not after:
            continue
        size = fixed(x.shape[axis], "a padded axis")
        if size + before + after < 0:
            raise Error(f"cannot pad an axis of size {size} by {before, after}")
        added, cropped = (max(before, 0), max(after, 0)), (max(-before, 0), max(-after, 0))
        if mode == "constant":
            fill = as_element(0 if value is None else value, x.dtype)
            x = view(x, *transforms.fit(axis, size, before, before + size + after, fill))
        elif mode == "circular":  # only what is left wraps around
            x = _extend(narrow(x, axis, cropped[0], size - sum(cropped)), axis, *added, mode)
        else:
            x = narrow(_extend(x, axis, *added, mode), axis, cropped[0], before + size + after)
    return x


def _extend(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Pads with the tensor's own elements."""
    size = fixed(x.shape[axis], "a padded axis")
    start, resume, step = {
        "reflect": (before, size - 2, -1),
        "replicate": (0, size - 1, 0),
        "circular": (size - before, 0, 1),
    }[mode]
    if step and max(before, after) > size - (mode == "reflect"):
        raise Error(f"{mode} padding of {before, after} is too large for an axis of size {size}")
    edges = [Embed(axis, (before,), (step,), start), Embed(axis, (after,), (step,), resume)]
    return cat([view(x, edges[0]), x, view(x, edges[1])], axis)
