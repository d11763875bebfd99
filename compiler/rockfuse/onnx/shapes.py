"""ONNX's ops that rearrange, pick or fill."""

from __future__ import annotations

import itertools
import math

import numpy as np

import rockfuse as rf
from rockfuse.graph.limits import check_shape
from rockfuse.graph.operation import axes_of, axis_of, fixed
from rockfuse.graph.ops.resampling import pick
from rockfuse.graph.ops.shapes import flatten_front, unflatten_front
from rockfuse.graph.primitives import broadcast_shapes, convert, expand, iota, size_of, view
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx import formulas
from rockfuse.onnx.formulas import Formula, NoFormulaError
from rockfuse.onnx.values import Converter, Known, Node, Sizes, of_elements
from rockfuse_dialects.sizes import Expression, Shape, lowest
from rockfuse_dialects.transforms import Broadcast, Embed, Merge, Slice
from rockfuse_runtime import Error, dtypes

# A larger fill costs less as a kernel's splat than as a constant. A range is folded for longer,
# since tables of positions are computed from it.
_MAX_FOLDED_FILL, _MAX_FOLDED_RANGE = 4096, 2**24


def fills_much(n: Node) -> bool:
    """Whether a node on values that are known at import is better left to a kernel."""
    if not all(isinstance(value, Known) for value in n.inputs[-1:]):
        return False
    if n.proto.op_type == "Range" and all(isinstance(value, Known) for value in n.inputs):
        (start,), (limit,), (step,) = map(n.numbers, range(3))
        return bool((limit - start) / step > _MAX_FOLDED_RANGE)
    fills = n.proto.op_type in ("ConstantOfShape", "Expand")
    return fills and math.prod(n.numbers(len(n.inputs) - 1)) > _MAX_FOLDED_FILL


def _extents(n: Node) -> list[Formula]:
    return list(map(formulas.of_size, n.inputs[0].shape))  # type: ignore[union-attr]


def _shape(n: Node) -> Known | Sizes:
    return of_elements(np.array(_extents(n)[n.get("start") : n.get("end")], object), dtypes.INT64)


def _reshape(n: Node) -> Tensor:
    x, sizes = n[0], enumerate(n.sizes(1, "shape"))
    return x.reshape([x.shape[i] if it == 0 and not n.get("allowzero") else it for i, it in sizes])


def _flatten(n: Node) -> Tensor:
    x, axis = n[0], n.get("axis", 1)
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return view(x, Merge(axis, x.ndim - axis), Merge(0, axis))


def _squeeze(n: Node) -> Tensor:
    x, axes = n[0], n.numbers(1, "axes")
    if not axes and any(isinstance(size, Expression) and lowest(size) <= 1 for size in x.shape):
        raise NoFormulaError(f"without axes, it drops an open size of {x.shape} whenever that is 1")
    if any(x.shape[axis_of(axis, x.ndim)] != 1 for axis in axes or ()):
        raise Error(f"the axes {axes} of {x.shape} must have a fixed size of 1")
    return x.squeeze(axes)


def _unsqueeze(n: Node) -> Tensor:
    x, axes = n[0], n.numbers(1, "axes")
    return view(x, *(Merge(axis, 0) for axis in axes_of(axes, x.ndim + len(axes)))) if axes else x


def _slice(n: Node) -> Tensor:
    x, starts, ends = n[0], n.formulas(1, "starts"), n.formulas(2, "ends")
    axes = n.numbers(3, "axes") or range(len(starts))
    steps = n.numbers(4) or [1] * len(starts)
    if 0 in steps or not len(starts) == len(ends) == len(axes) == len(steps):
        raise Error("it needs a start, an end and a step other than 0 for each axis")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            raise Error(
                f"backwards to {end} is empty in ONNX, but goes to the start in ONNX Runtime: "
                f"for that, write {-end}"
            )
        size = formulas.of_size(x.shape[axis_of(axis, x.ndim)])
        # Unlike Python, ONNX walks backwards from the first element if it starts before it.
        last = size if step > 0 else size - 1
        start, end = _clamped(start, size, 0, last), _clamped(end, size, -(step < 0), last)
        x = _take(x, axis_of(axis, x.ndim), start, formulas.range_length(start, end, step), step)
    return x


def _clamped(position: Formula, size: Formula, low: Formula, high: Formula) -> Formula:
    if formulas.less(position, 0):
        position = position + size
    return formulas.minimum(formulas.maximum(position, low), high)


def _take(x: Tensor, axis: int, start: Formula, length: Formula, step: int = 1) -> Tensor:
    """`length` elements along an axis, which are known to lie within it."""
    count, step = formulas.as_size(length), 1 if length in (0, 1) else step
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    if isinstance(start, int) and isinstance(x.shape[axis], int):
        if step == 1:
            return view(x, Slice(axis, start if count != 0 else 0, count))
        if isinstance(count, int):
            return view(x, Embed(axis, (count,), (step,), start))
    return x.index_select(axis, iota(x, count, dtypes.INT64) * step + formulas.as_value(start, x))


def _split(n: Node) -> list[Tensor]:
    x, count = n[0], len(n.proto.output)
    axis = axis_of(n.get("axis", 0), x.ndim)
    size, lengths = formulas.of_size(x.shape[axis]), n.formulas(1, "split")
    if not lengths:
        each = formulas.range_length(0, size, count)
        lengths = [each] * (count - 1) + [size - each * (count - 1)]
    if len(lengths) != count or n.get("num_outputs", count) != count:
        raise Error(f"split and num_outputs must agree with its {count} outputs")
    if sum(lengths) != size or any(formulas.less(length, 0) for length in lengths):
        raise Error(f"cannot split the size {size} into {lengths}")
    starts = itertools.accumulate(lengths, initial=0)
    return [_take(x, axis, *part) for part in zip(starts, lengths, strict=False)]


def _tile(n: Node) -> Tensor:
    x, counts = n[0], n.sizes(1)
    if not any(isinstance(count, Expression) for count in counts):
        return x.tile(counts)
    if len(counts) != x.ndim or any(formulas.less(count, 0) for count in n.formulas(1)):
        raise Error(f"cannot repeat {x.shape} by {counts}")
    for axis, count in enumerate(counts):
        x = view(x, Merge(axis, 0), Broadcast(axis, count), Merge(axis, 2))
    return x


def _wrapped(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    return rf.where(indices < 0, indices + size_of(x, x.shape[axis]), indices)


def _gather(n: Node) -> Tensor:
    x, given = n[0], n.inputs[1]
    axis = axis_of(n.get("axis", 0), x.ndim)
    if isinstance(given, Known) and given.array.size:
        size, low, high = x.shape[axis], int(given.array.min()), int(given.array.max())
        if max(high + 1, -low) > formulas.limits(formulas.of_size(size))[1]:
            raise Error(f"indices from {low} to {high} are out of range for a size of {size}")
        # Any other index may lie outside an open axis, and must then read as out of range.
        if not given.shape and (isinstance(size, int) or low in (0, -1)):
            return x[(*[slice(None)] * axis, low)]
    indices = _wrapped(n[1], x, axis)
    taken = x.index_select(axis, flatten_front(indices, indices.ndim))
    taken = unflatten_front(
        taken.permute(axis, *range(axis), *range(axis + 1, x.ndim)), indices.shape
    )
    count = indices.ndim
    return taken.permute(
        *range(count, count + axis), *range(count), *range(count + axis, taken.ndim)
    )


def _pad(n: Node) -> Tensor:
    x, pads = n[0], n.numbers(1, "pads")
    mode = n.choice("mode", "constant", "reflect", "edge", "wrap")
    axes = [axis_of(axis, x.ndim) for axis in n.numbers(3, default=range(x.ndim))]
    if len(pads) != 2 * len(axes):
        raise Error(f"pads {pads} must hold two amounts for each of {len(axes)} axes")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if not before and not after:
            continue
        size = fixed(x.shape[axis], "a padded axis")
        if mode == "constant":
            amounts = [0, 0] * (x.ndim - 1 - axis) + [before, after]
            x = rf.pad(x, amounts, value=(n.numbers(2) or [n.get("value", 0)])[0])
            continue
        check_shape((*x.shape[:axis], before + size + after, *x.shape[axis + 1 :]))
        kept = np.arange(size)[max(-before, 0) : min(after, 0) or None]
        x = pick(x, axis, np.pad(kept, (max(before, 0), max(after, 0)), mode))  # type: ignore[call-overload]
    return x


def _depth_to_space(n: Node) -> Tensor:
    (batch, channels, height, width), block = n[0].shape, n.get("blocksize")
    depth = fixed(channels, "the channel axis") // block**2
    if n.choice("mode", "DCR", "CRD") == "DCR":
        x = n[0].reshape(batch, block, block, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = n[0].reshape(batch, depth, block, block, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * block, width * block)


def _space_to_depth(n: Node) -> Tensor:
    (batch, channels, height, width), block = n[0].shape, n.get("blocksize")
    height, width = fixed(height, "a spatial axis"), fixed(width, "a spatial axis")
    x = n[0].reshape(batch, channels, height // block, block, width // block, block)
    order = (0, 3, 5, 1, 2, 4) if n.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.permute(order).flatten(1, 3)


def _filled(n: Node, number: int) -> Shape:
    shape = tuple(n.sizes(number))
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise Error(f"{list(shape)} is no shape")
    return shape


def _constant_of_shape(n: Node) -> Tensor:
    value = n.get("value", np.zeros(1, np.float32))
    return n.full(_filled(n, 0), value.item(), dtypes.as_dtype(value.dtype))


def _range(n: Node) -> Tensor:
    """Of an open length, or too long to fold."""
    (start,), (limit,), (step,) = n.formulas(0), n.formulas(1), n.numbers(2)
    if not step or any(isinstance(number, float) and number % 1 for number in (start, limit, step)):
        raise NoFormulaError("a range that is open or long must go by whole numbers")
    start, limit = (int(end) if isinstance(end, float) else end for end in (start, limit))
    first, length = n[0], formulas.as_size(formulas.range_length(start, limit, int(step)))
    if (start, step) == (0, 1):
        return iota(first, length, first.dtype)
    counted = iota(first, length, dtypes.INT64) * int(step) + formulas.as_value(start, first)
    return convert(counted, first.dtype)


OPS: dict[str, Converter] = {
    "Shape": _shape,
    "Size": lambda n: of_elements(np.array(math.prod(_extents(n)), object), dtypes.INT64),
    "Range": _range,
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda n: expand(n[0], broadcast_shapes(n[0].shape, _filled(n, 1))),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda n: n[0].permute(n.get("perm")) if n.get("perm") else n[0].T,
    "Concat": lambda n: rf.cat(n.tensors, n.get("axis", 1)),
    "Split": _split,
    "Slice": _slice,
    "Tile": _tile,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": lambda n: rf.gather(
        n[0], n.get("axis", 0), _wrapped(n[1], n[0], n.get("axis", 0))
    ),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
