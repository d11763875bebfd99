"""ONNX's quantized ops. Most are their float op between a dequantization and a quantization,
which `graph/quantized/` turns into work on the 8-bit values.
"""

from __future__ import annotations

from collections.abc import Sequence

import rockfuse as rf
from rockfuse.graph.constants import folded, value_of
from rockfuse.graph.operation import axis_of, labelled
from rockfuse.graph.ops.places import rounded
from rockfuse.graph.ops.quantization import UNSIGNED_OFFSET, along, dequantized, quantized
from rockfuse.graph.primitives import agree, convert, expand, splat, view, widen
from rockfuse.graph.quantized import products
from rockfuse.graph.quantized.operands import as_quantized
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx import windows
from rockfuse.onnx.values import Converter, Node, Unsigned, element_type
from rockfuse_dialects.sizes import ceil_div
from rockfuse_dialects.transforms import Merge, Slice
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import DType


def type_of(n: Node, number: int, default: DType = dtypes.UINT8) -> DType:
    value = n.value(number)
    return default if value is None else value.dtype


def real(n: Node, first: int, axis: int | None = None) -> Tensor:
    """The inputs from `first` on are values, their scale and their zero point."""
    x, scale, zero = (n[first + number] for number in range(3))
    zero = None if zero is None else along("the zero point", zero, x, axis)
    with labelled("dequantize"):
        return dequantized(x, widen(along("the scale", scale, x, axis)), zero)


def requantized(n: Node, y: Tensor, first: int, dtype: DType) -> Tensor | Unsigned:
    """The inputs from `first` on are the result's scale and zero point."""
    zero = None if n[first + 1] is None else n[first + 1].reshape(())
    with labelled("quantize"):
        return _typed(quantized(y, n[first].reshape(()), zero, dtype), dtype)


def dynamically_quantized(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 values, and the scale and the zero point of a range that holds the tensor and 0."""
    low, high = widen(x).amin().clamp(max=0), widen(x).amax().clamp(min=0)
    scale = rounded(rf.where(high == low, 1, rounded(high - low) / 255))
    zero = rounded(-low / scale).clamp(0, 255).round().to(dtypes.UINT8).to(dtypes.INT32)
    return quantized(x, scale, zero, dtypes.UINT8), scale, zero


def integer_matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """A zero point that is a vector goes with the rows of `a`, or the columns of `b`."""
    if a.ndim == 1 or b.ndim == 1:
        y = integer_matmul(
            a[None] if a.ndim == 1 else a, a_zero, b[:, None] if b.ndim == 1 else b, b_zero
        )
        y = y.squeeze(-2) if a.ndim == 1 else y
        return y.squeeze(-1) if b.ndim == 1 else y
    a_zero = a_zero[:, None] if a_zero is not None and a_zero.ndim == 1 else a_zero
    return products.matmul(*_signed(a, a_zero), *_signed(b, b_zero))


def _typed(values: Tensor, dtype: DType) -> Tensor | Unsigned:
    return Unsigned(values) if dtype == dtypes.UINT8 else values


def _signed(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """int8 values and their zero point, which is None if it is known to be 0."""
    zero = splat(x, 0, (), dtypes.INT32) if zero is None else convert(zero, dtypes.INT32)
    if x.dtype != dtypes.INT8:  # uint8 arrives as int32
        found, zero = as_quantized(x), zero - UNSIGNED_OFFSET
        own = found and found.parameters()
        if found and own and own.numbers() == (1, -UNSIGNED_OFFSET):
            x = found.values
        else:
            x = folded(convert(x - UNSIGNED_OFFSET, dtypes.INT8))
    known = value_of(zero)
    return x, None if known is not None and not known.any() else zero


def _spread(n: Node, name: str, values: Tensor | None) -> Tensor | None:
    """A parameter for the whole tensor, for each place along an axis, or for each block of it."""
    x, block = n[0], n.get("block_size", 0)
    if values is None or not block:
        return None if values is None else along(name, values, x, n.get("axis", 1))
    axis = axis_of(n.get("axis", 1), x.ndim)
    blocks = (*x.shape[:axis], ceil_div(x.shape[axis], block), *x.shape[axis + 1 :])
    values = agree(values, blocks, f"{name} has the shape {values.shape}, but needs {blocks}")
    repeated = expand(values.unsqueeze(axis + 1), (*blocks[: axis + 1], block, *blocks[axis + 1 :]))
    return view(repeated, Merge(axis, 2), Slice(axis, 0, x.shape[axis]))


def _parameters(n: Node) -> tuple[Tensor, Tensor | None]:
    scale = _spread(n, "the scale", n[1])
    assert scale is not None
    return scale, _spread(n, "the zero point", n[2])


def quantize_linear(n: Node) -> Tensor | Unsigned:
    wanted = element_type(n.get("output_dtype")) if n.get("output_dtype") else dtypes.UINT8
    dtype = type_of(n, 2, wanted)
    with labelled("quantize"):
        return _typed(
            quantized(n[0], *_parameters(n), dtype, saturates=n.get("saturate", 1)), dtype
        )


def dequantize_linear(n: Node) -> Tensor:
    (scale, zero), wanted = _parameters(n), n.get("output_dtype")
    with labelled("dequantize"):
        return convert(
            dequantized(n[0], widen(scale), zero), element_type(wanted) if wanted else scale.dtype
        )


def _dynamic_quantize_linear(n: Node) -> Sequence[Tensor | Unsigned]:
    with labelled("quantize"):
        values, scale, zero = dynamically_quantized(n[0])
    return [Unsigned(values), scale, Unsigned(zero)]


def _conv_integer(n: Node) -> Tensor:
    x, geometry = windows.fitted(n, n[0], n[1])
    with labelled("conv_integer"):
        x, x_zero = _signed(x, None if n[2] is None else n[2].reshape(()))
        w, w_zero = _signed(n[1], None if n[3] is None else n[3].flatten())
        return products.convolve(x, x_zero, w, w_zero, geometry)


def _matmul_integer(n: Node) -> Tensor:
    with labelled("matmul_integer"):
        return integer_matmul(n[0], n[2], n[1], n[3])


def _qlinear_conv(n: Node) -> Tensor | Unsigned:
    bias = None if n[8] is None else widen(n[8]) * (widen(n[1]).reshape(()) * widen(n[4]))
    return requantized(n, windows.convolve(n, real(n, 0), real(n, 3, 0), bias), 6, type_of(n, 7))


def _qlinear_matmul(n: Node) -> Tensor | Unsigned:
    def operand(first: int, axis: int) -> Tensor:
        if n[first + 1].ndim > 1:
            return dequantized(n[first], widen(n[first + 1]), n[first + 2])
        return real(n, first, axis)

    return requantized(n, operand(0, -2) @ operand(3, -1), 6, type_of(n, 7))


OPS: dict[str, Converter] = {
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
}
