"""Recognizes a tensor that is 8-bit values, shifted and scaled, however that was written."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from rockfuse.graph.constants import folded, value_of
from rockfuse.graph.ops.indexing import repeats_along
from rockfuse.graph.ops.quantization import UNSIGNED_OFFSET
from rockfuse.graph.primitives import convert, emit, expand, is_real, splat, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import volume
from rockfuse_dialects.transforms import Pad, Slice, Transform, View
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import Array, DType

# A larger offset is no zero point, and might not be exact in a 16-bit float.
_MAX_MAGNITUDE = 1 << 10


@dataclass(frozen=True)
class Quantized:
    """`(values + offsets) * scale`. `values` are int8 or 8-bit floats; each offset has its sign.

    The offsets and the scale have the shape of the values, mostly as views of a few numbers.
    """

    values: Tensor
    offsets: tuple[tuple[int, Tensor], ...] = ()
    scale: Tensor | None = None

    def viewed(self, chain: tuple[Transform, ...]) -> Quantized:
        offsets = tuple((sign, seen_through(offset, chain)) for sign, offset in self.offsets)
        scale = None if self.scale is None else seen_through(self.scale, chain)
        return Quantized(seen_through(self.values, chain), offsets, scale)

    def parameters(self, varying: Collection[int] = ()) -> Parameters | None:
        """None if one changes along another axis than these, or if an offset may be large."""
        x, ones = self.values, (1,) * self.values.ndim
        zero, low, high = splat(x, 0, ones, dtypes.INT32), -128, 127
        for sign, offset in self.offsets:
            term = _compact(offset, varying)
            if term is None or (limits := _limits(term)) is None:
                return None
            zero = zero - convert(term, dtypes.INT32) * sign
            least, most = sorted(sign * limit for limit in limits)
            low, high = low + least, high + most
        unit = splat(x, 1, ones, dtypes.FLOAT32)
        scale = unit if self.scale is None else _compact(self.scale, varying)
        if scale is None or max(-low, high) > _MAX_MAGNITUDE:
            return None
        known = value_of(zero)
        is_zero = known is not None and not known.any()
        return Parameters(folded(widen(scale)), None if is_zero else folded(zero), max(-low, high))


@dataclass(frozen=True)
class Parameters:
    """With an axis of 1 wherever they do not change. A zero point that is 0 is None."""

    scale: Tensor
    zero: Tensor | None
    # No value is further from the zero point.
    magnitude: int

    def numbers(self) -> tuple[float, int] | None:
        """If they are one known scale and one known zero point."""
        scale, zero = value_of(self.scale), None if self.zero is None else value_of(self.zero)
        if scale is None or scale.size != 1 or (self.zero is not None and zero is None):
            return None
        if zero is not None and zero.size != 1:
            return None
        return scale.item(), 0 if zero is None else zero.item()

    def applied(self, values: Tensor, dtype: DType) -> Tensor:
        """Per-tensor parameters, on other values. An integer `dtype` takes no scale."""
        wide = convert(values, dtypes.FLOAT32 if values.dtype in dtypes.FLOAT8 else dtypes.INT32)
        if self.zero is not None:
            wide = wide - self.zero.reshape(())
        return convert(
            widen(wide) * self.scale.reshape(()) if dtypes.is_float(dtype) else wide, dtype
        )


def as_quantized(x: Tensor, depth: int = 12) -> Quantized | None:
    """`depth` bounds the search, which would otherwise follow both sides of every sum."""
    node = x.node
    if x.dtype == dtypes.INT8 or x.dtype in dtypes.FLOAT8:
        return Quantized(x)
    if x.dtype == dtypes.UINT8 and node.kind != "view":
        return _of_unsigned(x, depth)
    if not depth or node.kind not in ("view", "convert", "elementwise"):
        return None
    first, *others = (Tensor(x.graph, position) for position in node.operands)
    if node.kind == "view":
        chain = node.settings["chain"]
        if any(isinstance(link, Pad) for link in chain):
            return None
        return (below := as_quantized(first, depth - 1)) and below.viewed(chain)
    if node.kind == "convert":
        below = as_quantized(first, depth - 1)
        return below if below and _keeps_values(below, first, x) else None
    function = node.settings["function"]
    if function not in (("mul",) if is_real(x) else ("add", "sub", "and")):
        return None
    for own, other in [(first, others[0]), (others[0], first)][: 1 + (function != "sub")]:
        below = as_quantized(own, depth - 1)
        if below is None or below.scale is not None:
            continue
        if function == "mul":
            return replace(below, scale=other)
        if function == "and":
            return below if _is_unsigned(below) and number_of(other) == 0xFF else None
        return replace(below, offsets=(*below.offsets, (-1 if function == "sub" else 1, other)))
    return None


def per_tensor(x: Tensor) -> tuple[Tensor, Parameters] | None:
    """The values under a wider tensor that has one scale and one zero point."""
    found = as_quantized(x) if x.dtype.itemsize > 1 else None
    parameters = found and found.parameters()
    return (found.values, parameters) if found and parameters else None


def few_values(x: Tensor) -> Array | None:
    """A known tensor that changes along one axis at most, in float64 and shaped to broadcast."""
    base = x
    while base.node.kind == "view":
        base = Tensor(x.graph, base.node.operands[0])
    if base.node.kind != "splat" and value_of(base) is None:
        return None
    few = _compact(x, range(x.ndim))
    values = None if few is None or sum(size != 1 for size in few.shape) > 1 else value_of(few)
    return None if values is None else values.astype(np.float64)


def seen_through(x: Tensor, chain: tuple[Transform, ...]) -> Tensor:
    """A view whose conditions the graph has already."""
    seen = View(x.shape).then(*chain)
    return emit("view", [x], seen.shape, x.dtype, chain=seen.chain) if seen.chain else x


def _of_unsigned(x: Tensor, depth: int) -> Quantized:
    if x.node.kind == "convert":
        below = as_quantized(Tensor(x.graph, x.node.operands[0]), max(depth - 1, 0))
        if below and _is_unsigned(below):
            return below
    signed = folded(convert(convert(x, dtypes.INT32) - UNSIGNED_OFFSET, dtypes.INT8))
    return Quantized(signed, ((1, splat(x, UNSIGNED_OFFSET, x.shape, dtypes.INT32)),))


def _limits(offset: Tensor) -> tuple[int, int] | None:
    """The least and the greatest value of a constant, or of what was widened from bytes."""
    if (known := value_of(offset)) is not None:
        return (int(known.min()), int(known.max())) if known.size else None
    found = as_quantized(offset)
    own = found and found.parameters()
    numbers = own and own.numbers()
    return (-128 - numbers[1], 127 - numbers[1]) if numbers else None


def _is_unsigned(x: Quantized) -> bool:
    """Whether it is integers from 0 to 255."""
    own = x.parameters()
    return x.values.dtype == dtypes.INT8 and bool(own and own.numbers() == (1, -UNSIGNED_OFFSET))


def _keeps_values(x: Quantized, source: Tensor, result: Tensor) -> bool:
    """Whether a conversion of such a tensor rounds nothing that it is asked to round."""
    if not is_real(result):
        is_integer = source.dtype.kind in "iu"
        return is_integer and result.dtype.itemsize >= 4
    is_exact = x.scale is None and not x.offsets
    return is_exact or result.dtype == dtypes.FLOAT32 or not result.node.settings["rounds"]


def number_of(x: Tensor) -> float | None:
    """The one known number that it holds everywhere."""
    value = None if (one := _compact(x, ())) is None else value_of(one)
    return None if value is None else value.item()


def _compact(x: Tensor, varying: Collection[int]) -> Tensor | None:
    base, ones = x, (1,) * x.ndim
    while base.node.kind == "view" and not any(
        isinstance(it, Pad) for it in base.node.settings["chain"]
    ):
        base = Tensor(x.graph, base.node.operands[0])
    if base.node.kind == "splat":
        return splat(x, base.node.settings["number"], ones, x.dtype)
    if base.shape == (1,) * base.ndim:
        return expand(base.reshape(()), ones)
    repeated = [axis for axis in range(x.ndim) if repeats_along(x, axis)]
    if not volume(x.shape) or not {*repeated, *varying} >= set(range(x.ndim)):
        return None
    return seen_through(x, tuple(Slice(axis, 0, 1) for axis in repeated))
