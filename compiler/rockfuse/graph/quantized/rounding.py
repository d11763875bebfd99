"""A quantization as elementwise work.

In an 8-bit product's epilogue this costs more than the product. So there the scales, the zero
points and the bias before it fold into one multiply-add for each tensor, whose clamp to [0, 1] is
free on both vendors. A near tie may then round the other way.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rockfuse.graph.constants import folded
from rockfuse.graph.nodes import Node
from rockfuse.graph.ops.quantization import saturated
from rockfuse.graph.primitives import convert, elementwise, emit, is_real, splat, widen
from rockfuse.graph.quantized.operands import (
    as_quantized,
    few_values,
    number_of,
    per_tensor,
    seen_through,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size
from rockfuse_dialects.transforms import Slice
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import Array

_LEAST, _STEPS = -128, 255
_PRODUCTS = ("gemm", "conv", "conv_bwd_data")
# How far back a quantization looks for the product that its input comes from.
_MAX_DISTANCE = 24


def expanded(node: Node, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    if x.node.kind == "concat":
        return _of_parts(node, x, scale, zero)
    step, offset, found = number_of(scale), number_of(zero), per_tensor(x)
    is_int8 = node.dtype == dtypes.INT8
    if found and is_int8 and (found[0].dtype, found[1].numbers()) == (node.dtype, (step, offset)):
        return found[0]
    is_loose = step is not None and 1e-30 < step < 1e30 and offset is not None and _is_computed(x)
    if step and offset is not None and is_loose and is_int8:
        unit = _folded_sum(x, 1 / (step * _STEPS), (offset - _LEAST) / _STEPS)
        return convert(_nearest(elementwise("saturate", unit) * _STEPS, _LEAST), dtypes.INT8)
    ratios = x * (1 / step) if step and is_loose else x / scale
    if not is_int8:
        narrow = saturated if node.settings["saturates"] else convert
        return folded(narrow(ratios if offset == 0 else ratios + zero, node.dtype))
    shift = zero if offset is None else offset
    within = ratios.clamp(_LEAST - shift, _LEAST + _STEPS - shift)
    return folded(convert(_nearest(within, 0) + shift, dtypes.INT8))


def _of_parts(node: Node, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Then the whole is never stored in floats."""
    axis, parts = x.node.settings["axis"], []
    start: Size = 0
    for part in _operands(x):
        span = (Slice(axis, start, part.shape[axis]),)
        parts.append(expanded(node, part, seen_through(scale, span), seen_through(zero, span)))
        start += part.shape[axis]
    return emit("concat", parts, x.shape, node.dtype, axis=axis)


def _nearest(x: Tensor, offset: int) -> Tensor:
    operands = [x, splat(x, offset, x.shape, x.dtype)]
    return emit("elementwise", operands, x.shape, dtypes.INT32, function="nearest")


def _is_computed(x: Tensor) -> bool:
    """Whether it comes from a product, or from a sum of dequantized tensors."""
    pending = [x]
    for value in pending:
        node = value.node
        if node.kind in _PRODUCTS or _adds_quantized(value):
            return True
        if node.kind in ("elementwise", "view", "convert") and len(pending) < _MAX_DISTANCE:
            pending += _operands(value)
    return False


def _adds_quantized(x: Tensor) -> bool:
    return x.node.settings.get("function") == "add" and all(map(as_quantized, _operands(x)))


@dataclass(frozen=True)
class _Sum:
    """Tensors times their factors, and a constant. All broadcast."""

    terms: list[tuple[Tensor, Array]]
    constant: Array


def _folded_sum(x: Tensor, factor: float, offset: float) -> Tensor:
    """`x * factor + offset`, for a clamp to [0, 1]. The factor is positive."""
    if x.node.settings.get("function") == "relu":
        inner = _folded_sum(_operands(x)[0], factor, offset)
        return inner if offset <= 0 else inner.clamp(min=offset)
    whole = _as_sum(x, np.array(factor))

    def constant(values: Array) -> Tensor | float:
        return float(values.item()) if values.size == 1 else x.graph.constant(values, "float32")

    *earlier, (last, last_factor) = sorted(whole.terms, key=lambda term: term[0].position)
    # The last is computed in the same kernel, which need not narrow it and widen it again.
    if (
        last.node.kind == "convert"
        and _operands(last)[0].node.settings.get("function") == "nearest"
    ):
        last = _operands(last)[0]
    total = widen(last) * constant(last_factor) + constant(whole.constant + offset)
    return sum((widen(term) * constant(own) for term, own in earlier), total)


def _as_sum(x: Tensor, factor: Array) -> _Sum:
    node, operands = x.node, _operands(x)
    function, opaque = node.settings.get("function"), _Sum([(x, factor)], np.zeros(()))
    if node.kind == "convert" and x.dtype.itemsize >= 4 and operands[0].dtype.kind == "i":
        return _as_sum(operands[0], factor) if operands[0].dtype.itemsize <= 4 else opaque
    if function not in ("add", "sub", "mul") or (not is_real(x) and not _cannot_wrap(x)):
        return opaque
    first, second = (few_values(operand) for operand in operands)
    signed = -factor if function == "sub" else factor
    if function == "mul":
        if first is None and second is not None:
            return _as_sum(operands[0], factor * second)
        return (
            opaque if first is None or second is not None else _as_sum(operands[1], factor * first)
        )
    if first is None and second is not None:
        rest = _as_sum(operands[0], factor)
        return _Sum(rest.terms, rest.constant + signed * second)
    if first is None and _adds_quantized(x):
        left, right = (_as_sum(operand, factor) for operand in operands)
        return _Sum(left.terms + right.terms, left.constant + right.constant)
    return opaque


def _cannot_wrap(x: Tensor) -> bool:
    """A zero point, or its share of a product's sums."""
    first = _operands(x)[0]
    is_corrected = first.node.kind in _PRODUCTS and x.node.settings["function"] == "sub"
    return x.dtype == dtypes.INT32 and (is_corrected or per_tensor(x) is not None)


def _operands(x: Tensor) -> list[Tensor]:
    return [Tensor(x.graph, position) for position in x.node.operands]
