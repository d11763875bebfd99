"""ONNX's ops whose result has a size that the data decides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import rockfuse as rf
from rockfuse.graph import control
from rockfuse.graph.operation import axis_of
from rockfuse.graph.ops.masks import selected
from rockfuse.graph.ops.places import multiply_add, rounded
from rockfuse.graph.primitives import convert, iota, splat
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx.values import Converter, Node, Sizes, Value, follows_data, of_elements
from rockfuse_dialects.sizes import Size, bound, bounds, minimum
from rockfuse_runtime import dtypes

# The input of each op that holds sizes, which may be read back as they are.
_SIZE_INPUTS = {"ConstantOfShape": 0, "Resize": 3}
_SIZE_INPUTS |= dict.fromkeys("Expand OneHot Pad Reshape Split Tile TopK".split(), 1)
_MAX_RANK = 32


def with_known_elements(n: Node) -> Node:
    """A Concat of shapes and of computed sizes keeps what is known of the former."""

    def is_list(value: Value | None) -> bool:
        shape = () if value is None or value.dtype != dtypes.INT64 else value.shape
        return len(shape) == 1 and isinstance(shape[0], int) and shape[0] <= _MAX_RANK

    def unknown(value: Value | None) -> Value | None:
        if not isinstance(value, Tensor) or not follows_data(value):
            return value
        return Sizes(np.full(bounds(value.shape), None, object), value.dtype, value)

    if n.proto.op_type != "Concat" or not all(map(is_list, n.inputs)):
        return n
    return replace(n, inputs=list(map(unknown, n.inputs)))


def read_sizes(n: Node) -> dict[int, Value]:
    """The input that holds the op's sizes, by its number, if they had to be read back."""
    number = _SIZE_INPUTS.get(n.proto.op_type)
    if number is None or not n.follows_data(number) or not n.read_backs.may_read(n[number]):
        return {}
    elements = n.elements(number)
    computed = rf.stack([element for element in elements if isinstance(element, Tensor)])
    read = iter(n.read_backs.read(computed, n.proto.input[number], "size"))
    sizes = [next(read) if isinstance(element, Tensor) else element for element in elements]
    array = np.array(sizes, object).reshape(bounds(n[number].shape))
    return {number: of_elements(array, n[number].dtype)}


def computed_range(n: Node) -> Tensor:
    start, limit, step = (n[number].reshape(()) for number in range(3))
    if dtypes.is_float(start.dtype):
        count = rounded(rounded(limit.float() - start.float()) / step.float()).ceil()
        # What is not finite must be refused as too long, and not wrap to a length.
        count = rf.where(count < control.LARGEST, count, control.LARGEST)
    else:
        span, wide = (convert(it, dtypes.INT64) for it in (limit, step))
        count = rf.where(wide == 0, control.LARGEST, -((start - span) // wide))
    (length,) = n.read_backs.read(count.clamp(min=0)[None], n.proto.output[0], "length")
    if dtypes.is_float(start.dtype):
        numbers = iota(start, length).float()
        return convert(multiply_add(numbers, step.float(), start.float()), start.dtype)
    if not n.follows_data(0, 2) and (n.sizes(0), n.sizes(2)) == ([0], [1]):
        return iota(start, length, start.dtype)
    return iota(start, length, start.dtype) * step + start


def computed_slice(
    n: Node, x: Tensor, axis: int, ends: Sequence[Size | Tensor], step: int
) -> Tensor:
    """Only the length is read back. The start stays on the device."""
    size, forwards, wide = x.shape[axis], step > 0, dtypes.INT64

    def clamped(end: Size | Tensor, least: int) -> Tensor:
        place = convert(end, wide) if isinstance(end, Tensor) else splat(x, end, (), wide)
        last = splat(x, size if forwards else size - 1, (), wide)
        return rf.minimum(rf.where(place < 0, place + size, place).clamp(min=least), last)

    start, stop = clamped(ends[0], 0), clamped(ends[1], 0 if forwards else -1)
    count = (-((start - stop) // step)).clamp(min=0)
    (length,) = n.read_backs.read(count[None], n.proto.output[0], "length", bound(size), axis)
    if not isinstance(ends[0], Tensor) and (ends[0], step) == (0, 1):
        return x.narrow(axis, 0, length)
    return x.index_select(axis, iota(x, length, wide) * step + start)


def _nonzero(n: Node) -> Tensor:
    """As in ONNX Runtime, a scalar counts as a vector."""
    return rf.stack(list(rf.nonzero(n[0], as_tuple=True)))


def _compress(n: Node) -> Tensor:
    """The condition may be shorter than the axis."""
    x, mask = n[0].flatten() if n.get("axis") is None else n[0], n[1].flatten()
    axis = axis_of(n.get("axis", 0), x.ndim)
    length = minimum(x.shape[axis], mask.shape[0])
    return selected(x.narrow(axis, 0, length), mask.narrow(0, 0, length), axis)


OPS: dict[str, Converter] = {"NonZero": _nonzero, "Compress": _compress}
