"""ONNX's ops that rearrange, pick, place or fill."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

import rockfuse as rf
from rockfuse.graph.operation import axes_of, axis_of, fixed, require_at_most
from rockfuse.graph.ops.indexing import take_rows
from rockfuse.graph.ops.scattering import put, scatter_along
from rockfuse.graph.ops.shapes import flatten_front, unflatten_front
from rockfuse.graph.primitives import (
    agree,
    agree_along,
    broadcast_shapes,
    convert,
    expand,
    iota,
    is_real,
    positions,
    size_of,
    splat,
    view,
)
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.computed_sizes import computed_range, computed_slice
from rockfuse.onnx.formulas import NoFormulaError, less, magnitude, range_length
from rockfuse.onnx.values import Converter, Known, Node, Sizes, of_elements
from rockfuse_dialects.sizes import (
    Expression,
    Shape,
    Size,
    ceil_div,
    highest,
    is_at_most,
    is_open,
    maximum,
    minimum,
    product,
)
from rockfuse_dialects.transforms import Merge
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
    if n.proto.op_type == "Cast" and isinstance(stored := n.inputs[0], Known):
        is_bytes = stored.dtype in (dtypes.INT8, dtypes.UINT8, *dtypes.FLOAT8)
        is_widened = n.get("to") in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
        return is_bytes and is_widened and stored.array.size > _MAX_FOLDED_FILL
    fills = n.proto.op_type in ("ConstantOfShape", "Expand")
    return fills and math.prod(n.numbers(len(n.inputs) - 1)) > _MAX_FOLDED_FILL


def with_fixed_ends(n: Node) -> Node:
    """A Slice of a constant is one too, if its open ends can only lie past the constant's."""
    x, ends = n.value(0), n.value(2)
    if n.proto.op_type != "Slice" or not isinstance(x, Known) or not isinstance(ends, Sizes):
        return n
    longest = max(x.array.shape, default=0)
    if ends.at_run_time is not None or not all(is_at_most(longest, it) for it in ends.array.flat):
        return n
    known = Known(np.full(ends.array.shape, longest, ends.dtype))
    return replace(n, inputs=[x, n.inputs[1], known, *n.inputs[3:]])


def _extents(n: Node) -> list[Size]:
    return list(n.inputs[0].shape)  # type: ignore[union-attr]


def _shape(n: Node) -> Known | Sizes:
    return of_elements(np.array(_extents(n)[n.get("start") : n.get("end")], object), dtypes.INT64)


def _reshape(n: Node) -> Tensor:
    x, sizes = n[0], n.sizes(1, "shape")
    for axis, size in enumerate(() if n.get("allowzero") else sizes):
        if size == 0:
            sizes[axis] = x.shape[axis]
        elif isinstance(size, Expression):
            least = minimum(x.shape[axis], 1) if axis < x.ndim else 1
            reason = f"a size of 0 would make Reshape keep that of axis {axis} of {x.shape}"
            require_at_most(x, least, size, reason)
    return x.reshape(sizes)


def _flatten(n: Node) -> Tensor:
    x, axis = n[0], n.get("axis", 1)
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return view(x, Merge(axis, x.ndim - axis), Merge(0, axis))


def _squeeze(n: Node) -> Tensor:
    x, axes = n[0], n.numbers(1, "axes")
    if axes:
        ones: dict[int, Size] = {axis_of(axis, x.ndim): 1 for axis in axes}
        return agree_along(x, ones, f"the axes {axes} of {x.shape} must have a size of 1").squeeze(
            axes
        )
    for size in filter(is_open, x.shape):
        reason = f"Squeeze without axes would give {x.shape} another rank where a size is 1"
        require_at_most(x, 1, magnitude(size - 1), reason)
    return x.squeeze()


def _unsqueeze(n: Node) -> Tensor:
    x, axes = n[0], n.numbers(1, "axes")
    return view(x, *(Merge(axis, 0) for axis in axes_of(axes, x.ndim + len(axes)))) if axes else x


def _slice(n: Node) -> Tensor:
    x, starts, ends = n[0], n.elements(1, "starts"), n.elements(2, "ends")
    axes = n.numbers(3, "axes") or range(len(starts))
    steps = n.sizes(4) or [1] * len(starts)
    if 0 in steps or not len(starts) == len(ends) == len(axes) == len(steps):
        raise Error("it needs a start, an end and a step other than 0 for each axis")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_of(axis, x.ndim)
        if highest(step) < 0 and isinstance(end, int) and end in (2**31 - 1, 2**63 - 1):
            raise Error(
                f"backwards to {end} is empty in ONNX, but goes to the start in ONNX Runtime: "
                f"for that, write {-end}"
            )
        if isinstance(start, Tensor) or isinstance(end, Tensor):
            x = computed_slice(n, x, axis, (start, end), fixed(step, "beside such ends, the step"))
            continue
        if highest(step) < 0:
            # Unlike Python, ONNX walks backwards from the first element if it starts before it.
            start = maximum(start + less(start, 0) * x.shape[axis], 0)
        x = x[(*[slice(None)] * axis, slice(start, end, step))]
    return x


def _split(n: Node) -> tuple[Tensor, ...]:
    x, count = n[0], len(n.proto.output)
    axis = axis_of(n.get("axis", 0), x.ndim)
    size, lengths = x.shape[axis], n.sizes(1, "split")
    if not lengths:
        each = ceil_div(size, count)
        lengths = [each] * (count - 1) + [size - each * (count - 1)]
    if len(lengths) != count or n.get("num_outputs", count) != count:
        raise Error(f"split and num_outputs must agree with its {count} outputs")
    return rf.split(x, lengths, axis)


def _wrapped(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    return rf.where(indices < 0, indices + size_of(x, x.shape[axis]), indices)


def _gather(n: Node) -> Tensor:
    x, given = n[0], n.inputs[1]
    axis = axis_of(n.get("axis", 0), x.ndim)
    if isinstance(given, Known) and given.array.size:
        size, low, high = x.shape[axis], int(given.array.min()), int(given.array.max())
        if max(high + 1, -low) > highest(size):
            raise Error(f"indices from {low} to {high} are out of range for a size of {size}")
        if not given.shape:
            return x[(*[slice(None)] * axis, low)]
        reason = f"indices from {low} to {high} must be in range for a size of {size}"
        require_at_most(x, max(high + 1, -low), size, reason)
    if isinstance(given, Sizes) and not given.shape and given.at_run_time is None:
        return x[(*[slice(None)] * axis, *n.sizes(1))]
    indices = _wrapped(n[1], x, axis)
    taken = x.index_select(axis, flatten_front(indices, indices.ndim))
    taken = unflatten_front(
        taken.permute(axis, *range(axis), *range(axis + 1, x.ndim)), indices.shape
    )
    count = indices.ndim
    return taken.permute(
        *range(count, count + axis), *range(count), *range(count + axis, taken.ndim)
    )


def _gather_nd(n: Node) -> Tensor:
    x, indices, shared = n[0], n[1], n.get("batch_dims", 0)
    depth = fixed(indices.shape[-1], "the last axis of the indices")
    if not 0 <= shared < indices.ndim or not 1 <= depth <= x.ndim - shared:
        raise Error(f"indices {indices.shape} do not fit {x.shape} with batch_dims={shared}")
    reason = f"indices {indices.shape} must have the batch axes of {x.shape}"
    indices = agree_along(indices, dict(enumerate(x.shape[:shared])), reason)
    parts = indices.unbind(-1)
    places = [positions(parts[0], axis, dtypes.INT64) for axis in range(shared)]
    places += [_wrapped(part, x, axis) for axis, part in enumerate(parts, shared)]
    rows = places[0]
    for place, size in zip(places[1:], x.shape[1:], strict=False):
        rows = rf.where((place >= 0) & (place < size_of(x, size)), rows * size + place, -1)
    return take_rows(flatten_front(x, len(places)), rows)


def _scattered(
    n: Node, x: Tensor, updates: Tensor, write: Callable[[Tensor, Tensor, str | None], Tensor]
) -> Tensor:
    """`write` places updates in a tensor, and combines them by a kind of reduction."""
    chosen = n.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if chosen != "mean":
        return write(x, updates, {"none": None, "add": "sum", "mul": "prod"}.get(chosen, chosen))
    wide = dtypes.FLOAT32 if is_real(x) else dtypes.INT64
    data, terms = convert(x, wide), convert(updates, wide)
    totals, counts = write(data, terms, "sum"), write(data.ones_like(), terms.ones_like(), "sum")
    return convert(rf.div(totals, counts, rounding_mode=None if is_real(x) else "floor"), x.dtype)


def _scatter_elements(n: Node) -> Tensor:
    x, axis = n[0], axis_of(n.get("axis", 0), n[0].ndim)
    index = _wrapped(n[1], x, axis)
    return _scattered(n, x, n[2], lambda data, *rest: scatter_along(data, axis, index, *rest))


def _scatter_nd(n: Node) -> Tensor:
    x, indices = n[0], n[1]
    if not indices.ndim or fixed(indices.shape[-1], "the last axis of the indices") > x.ndim:
        raise Error(f"indices {indices.shape} do not fit {x.shape}")
    updates = agree(n[2], (*indices.shape[:-1], *x.shape[indices.shape[-1] :]))
    # A leading axis of one serves indices of no length, which name the whole tensor.
    places = [splat(x, 0, indices.shape[:-1], dtypes.INT64), *indices.unbind(-1)]
    return _scattered(n, x[None], updates, lambda data, *rest: put(data, places, *rest))[0]


def _one_hot(n: Node) -> Tensor:
    indices, (depth,), (off, on) = convert(n[0], dtypes.INT64), n.sizes(1), n[2].unbind()
    classes = iota(indices, int(depth) if isinstance(depth, float) else depth, dtypes.INT64)
    axis = axis_of(n.get("axis", -1), indices.ndim + 1)
    chosen = _wrapped(indices, classes, 0) if n.opset >= 11 else indices
    along = view(classes, *[Merge(1, 0)] * (indices.ndim - axis))
    return rf.where(chosen.unsqueeze(axis) == along, on, off)


def _top_k(n: Node) -> tuple[Tensor, Tensor]:
    (count,) = n.sizes(1, default=[n.get("k")])
    return rf.topk(n[0], count, n.get("axis", -1), bool(n.get("largest", 1)))


def _triangle(n: Node) -> Tensor:
    x, diagonal = n[0], 0 if n[1] is None else n[1].reshape(())
    if x.ndim < 2:
        raise Error(f"it needs a matrix, not {x.shape}")
    above = positions(x, -1, dtypes.INT64) - positions(x, -2, dtypes.INT64)
    return rf.where(
        above >= diagonal if n.get("upper", 1) else above <= diagonal, x, rf.zeros_like(x)
    )


def _pad(n: Node) -> Tensor:
    x, pads = n[0], n.sizes(1, "pads")
    mode = n.choice("mode", "constant", "reflect", "edge", "wrap")
    axes = [axis_of(axis, x.ndim) for axis in n.numbers(3, default=range(x.ndim))]
    if len(pads) != 2 * len(axes):
        raise Error(f"pads {pads} must hold two amounts for each of {len(axes)} axes")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if not before and not after:
            continue
        trailing = [0, 0] * (x.ndim - 1 - axis)
        if mode == "constant":
            x = rf.pad(x, [*trailing, before, after], value=(n.sizes(2) or [n.get("value", 0)])[0])
        else:
            x = rf.pad(x, [*trailing, minimum(before, 0), minimum(after, 0)])
            x = _extended(x, axis, maximum(before, 0), maximum(after, 0), mode)
    return x


def _extended(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """Unlike PyTorch, ONNX lets a reflection or a wrap go around more than once."""
    size = x.shape[axis]
    room = size - (mode == "reflect")
    # Exporters mean PyTorch's reflection, and ONNX Runtime refuses a longer one.
    if (
        mode == "edge"
        or is_at_most(maximum(before, after), room)
        or (mode == "reflect" and is_open(size, before, after))
    ):
        amounts = [0, 0] * (x.ndim - 1 - axis) + [before, after]
        return rf.pad(x, amounts, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    require_at_most(x, 1, size, f"an empty axis has nothing to {mode}")
    if mode == "wrap":
        period = x
    else:
        inner = x[(*[slice(None)] * axis, slice(1, -1))]
        period = rf.cat([x, inner.flip(axis)], axis)
    length = period.shape[axis]
    start, total = -before % length, before + size + after
    counts = [ceil_div(start + total, length) if own == axis else 1 for own in range(x.ndim)]
    return period.tile(counts).narrow(axis, start, total)


def _depth_to_space(n: Node) -> Tensor:
    (batch, channels, height, width), block = n[0].shape, n.get("blocksize")
    depth = channels // block**2
    if n.choice("mode", "DCR", "CRD") == "DCR":
        x = n[0].reshape(batch, block, block, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = n[0].reshape(batch, depth, block, block, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * block, width * block)


def _space_to_depth(n: Node) -> Tensor:
    (batch, channels, height, width), block = n[0].shape, n.get("blocksize")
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
    if n.follows_data(0, 1, 2):
        return computed_range(n)
    (start,), (limit,), (step,) = n.sizes(0), n.sizes(1), n.numbers(2)
    if not step or any(isinstance(number, float) and number % 1 for number in (start, limit, step)):
        raise NoFormulaError("a range that is open or long must go by whole numbers")
    start, limit = (int(end) if isinstance(end, float) else end for end in (start, limit))
    first, length = n[0], range_length(start, limit, int(step))
    if (start, step) == (0, 1) and first.dtype in (dtypes.INT32, dtypes.INT64):
        return iota(first, length, first.dtype)
    counted = iota(first, length, dtypes.INT64) * int(step) + size_of(first, start)
    return convert(counted, first.dtype)


OPS: dict[str, Converter] = {
    "Shape": _shape,
    "Size": lambda n: of_elements(np.array(product(_extents(n)), object), dtypes.INT64),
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
    "Tile": lambda n: n[0].tile(n.sizes(1)),
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": lambda n: rf.gather(
        n[0], n.get("axis", 0), _wrapped(n[1], n[0], n.get("axis", 0))
    ),
    "GatherND": _gather_nd,
    **dict.fromkeys(["Scatter", "ScatterElements"], _scatter_elements),
    "ScatterND": _scatter_nd,
    "OneHot": _one_hot,
    "TopK": _top_k,
    "Trilu": _triangle,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
