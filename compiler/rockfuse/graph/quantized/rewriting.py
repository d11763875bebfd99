"""The rewrite of one node. What is left around an 8-bit product is elementwise, and so fuses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.primitives import convert, emit, is_real, size_of, widen
from rockfuse.graph.quantized import products, rounding
from rockfuse.graph.quantized.operands import (
    Quantized,
    as_quantized,
    per_tensor,
    seen_through,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import bound, volume
from rockfuse_dialects.transforms import Pad, Transform
from rockfuse_runtime import dtypes


def rewritten(y: Tensor) -> Tensor | None:
    operands = [Tensor(y.graph, position) for position in y.node.operands]
    match y.node.kind:
        case "quantize":
            return rounding.expanded(y.node, *operands)
        case "gemm" | "conv" | "conv_bwd_data" if is_real(operands[0]):
            return _product(y, *operands)
        case "reduce" if y.node.settings["combine"] == "max" and y.node.settings["pooling"]:
            return _max_pool(y, *operands)
        case "gather" if len(operands) == 2:
            return _gather(y, *operands)
        case "concat":
            return _concat(y, operands)
    return None


# Products


def _product(y: Tensor, first: Tensor, second: Tensor) -> Tensor | None:
    kind, (a, b) = y.node.kind, map(as_quantized, (first, second))
    if a is None or b is None or (a.values.dtype == dtypes.INT8) != (b.values.dtype == dtypes.INT8):
        return None
    geometry = y.node.settings.get("geometry")
    if geometry is None:
        ours, theirs, terms = a.parameters((0, 1)), b.parameters((0, 1)), bound(first.shape[2])
    else:
        filters = [0] if kind == "conv" else [1] * (geometry.groups == 1)
        ours, theirs = a.parameters(), b.parameters(filters)
        terms = volume(second.shape) // max(bound(y.shape[1]), 1)
    if ours is None or theirs is None:
        return None
    if a.values.dtype != dtypes.INT8:
        sums: Tensor | None = _of_float8(y, a.values, b.values)
    else:
        fits = terms * ours.magnitude * theirs.magnitude < 2**31
        sums = _of_int8(y, a, ours.zero, b, theirs.zero) if fits else None
    if sums is None:
        return None
    scale = theirs.scale.transpose(1, 2) if geometry is None else theirs.scale
    scale = scale.transpose(0, 1) if kind == "conv" else scale
    if volume(ours.scale.shape) > 1:  # their product would be as large as the result
        return convert(widen(sums) * ours.scale * scale, y.dtype)
    return convert(widen(sums) * (ours.scale * scale), y.dtype)


def _of_float8(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        a, b = (convert(widen(operand), dtypes.BFLOAT16) for operand in (a, b))
    return emit(y.node.kind, [a, b], y.shape, dtypes.FLOAT32, **y.node.settings)


def _of_int8(
    y: Tensor, a: Quantized, a_zero: Tensor | None, b: Quantized, b_zero: Tensor | None
) -> Tensor | None:
    if y.node.kind == "gemm":
        b_zero = None if b_zero is None else b_zero.transpose(1, 2)
        return products.matmul(a.values, a_zero, b.values.transpose(1, 2), b_zero)
    geometry = y.node.settings["geometry"]
    a_zero = None if a_zero is None else a_zero.reshape(())
    if y.node.kind == "conv":
        b_zero = None if b_zero is None else b_zero.flatten()
        return products.convolve(a.values, a_zero, b.values, b_zero, geometry)
    if b_zero is not None:
        return None
    sums = emit(y.node.kind, [a.values, b.values], y.shape, dtypes.INT32, **y.node.settings)
    if a_zero is None:
        return sums
    return sums - products.of_constant_image(
        y.node.kind, a.values, a_zero, b.values, y.shape, geometry
    )


# Ops that only pick elements


def _max_pool(y: Tensor, windows: Tensor) -> Tensor | None:
    """Padding becomes the least byte, which is right if each window has a pixel."""
    geometry, x, chain = y.node.settings["pooling"], windows, tuple[Transform, ...]()
    taps = windows.shape[-geometry.rank :]
    pads = zip(geometry.pads_before, geometry.pads_after, taps, strict=True)
    if max(geometry.dilations) > 1 or any(max(bound(a), bound(b)) >= bound(n) for a, b, n in pads):
        return None
    least = -np.inf if is_real(x) else np.iinfo(x.dtype).min if x.dtype.kind == "i" else None
    while x.node.kind == "view" and all(
        link.fill == least for link in x.node.settings["chain"] if isinstance(link, Pad)
    ):
        x, chain = Tensor(x.graph, x.node.operands[0]), x.node.settings["chain"] + chain
    found = per_tensor(x)
    numbers = found and found[1].numbers()
    if not found or not numbers or numbers[0] <= 0 or found[0].dtype != dtypes.INT8:
        return None
    chain = tuple(replace(link, fill=-128) if isinstance(link, Pad) else link for link in chain)
    peaks = emit("reduce", [seen_through(found[0], chain)], y.shape, dtypes.INT8, **y.node.settings)
    return found[1].applied(peaks, y.dtype)


def _gather(y: Tensor, table: Tensor, rows: Tensor) -> Tensor | None:
    """An embedding may have a scale for each row, or for each column."""
    found = as_quantized(table) if table.dtype.itemsize > 1 else None
    own = found and (found.parameters([1]) or found.parameters([2]))
    if not found or not own or bound(table.shape[0]) != 1:
        return None

    def taken(source: Tensor) -> Tensor:
        if source.shape[1] == 1 and source is not found.values:
            return source
        return emit(
            "gather", [source, rows], (*rows.shape, source.shape[2]), source.dtype, fill=0.0
        )

    values = taken(found.values)
    values = convert(values, dtypes.FLOAT32 if values.dtype in dtypes.FLOAT8 else dtypes.INT32)
    values = values if own.zero is None else values - taken(own.zero)
    values = convert(widen(values) * taken(own.scale) if is_real(y) else values, y.dtype)
    inside = ((rows >= 0) & (rows < size_of(rows, table.shape[1])))[..., None]
    return where(inside, values, y.node.settings["fill"] if is_real(y) else 0)


def _concat(y: Tensor, parts: list[Tensor]) -> Tensor | None:
    found = [own for own in map(per_tensor, parts) if own]
    kinds = {(values.dtype, parameters.numbers()) for values, parameters in found}
    if len(found) < len(parts) or len(kinds) > 1 or not found[0][1].numbers():
        return None
    values = [values for values, _ in found]
    return found[0][1].applied(
        emit("concat", values, y.shape, values[0].dtype, **y.node.settings), y.dtype
    )
