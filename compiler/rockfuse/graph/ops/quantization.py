"""Quantization as ONNX defines it. `graph/quantized/` moves products onto the 8-bit values."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from rockfuse.graph.operation import axis_of, operation, tensor
from rockfuse.graph.primitives import (
    Operand,
    agree,
    convert,
    emit,
    expand,
    is_real,
    splat,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.transforms import Merge
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

# uint8 is computed as int8, so far down, since the matrix instructions of all chips take that.
UNSIGNED_OFFSET = 128


@operation
def quantize(
    x: Tensor, scale: Operand, zero_point: Operand = 0, dtype: Any = "int8", axis: int | None = None
) -> Tensor:
    """`x / scale`, rounded to the nearest and to even, plus `zero_point`, and saturated.

    With an `axis`, the scale and the zero point may be vectors along it.
    """
    wanted = dtypes.as_dtype(dtype)
    scales, zeros = _parameters(tensor("x", x), scale, zero_point, axis, wanted)
    return convert(quantized(x, scales, zeros, wanted), wanted)


@operation
def dequantize(
    x: Tensor, scale: Operand, zero_point: Operand = 0, axis: int | None = None
) -> Tensor:
    """`(x - zero_point) * scale`, in the type of the scale, or in float32 for a number."""
    return dequantized(x, *_parameters(tensor("x", x), scale, zero_point, axis, x.dtype))


def quantized(
    x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType, *, saturates: bool = True
) -> Tensor:
    """With parameters that broadcast. A uint8 result is given as int32."""
    if dtype not in (dtypes.INT8, dtypes.UINT8, *dtypes.FLOAT8):
        raise Error(f"the type must be int8, uint8 or an 8-bit float, not {dtype}")
    is_unsigned = dtype == dtypes.UINT8
    working = dtypes.FLOAT32 if dtype in dtypes.FLOAT8 else dtypes.INT32
    zero = splat(x, 0, (), working) if zero is None else convert(zero, working)
    zero = zero - UNSIGNED_OFFSET if is_unsigned else zero
    operands = [widen(x), expand(widen(scale), x.shape), expand(zero, x.shape)]
    held = dtypes.INT8 if is_unsigned else dtype
    result = emit("quantize", operands, x.shape, held, saturates=saturates)
    return convert(result, dtypes.INT32) + UNSIGNED_OFFSET if is_unsigned else result


def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    if is_real(x) or x.dtype == dtypes.BOOL:
        raise Error(f"it needs integers or 8-bit floats, not {x.dtype}")
    working = dtypes.FLOAT32 if x.dtype in dtypes.FLOAT8 else dtypes.INT32
    values = x if zero is None or x.dtype == dtypes.INT64 else convert(x, working)
    if zero is not None:
        values = values - expand(convert(zero, values.dtype), x.shape)
    return convert(widen(values) * expand(widen(scale), x.shape), scale.dtype)


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """As an 8-bit float, with its largest value for all that is larger."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return convert(widen(x).clamp(-largest, largest), dtype)


def along(name: str, values: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """One value, or one for each place along the axis, shaped to broadcast against `x`."""
    if all(size == 1 for size in values.shape):
        return values.reshape(())
    if axis is None:
        raise Error(f"{name} has the shape {values.shape}: give one value, or name its axis")
    own = axis_of(axis, x.ndim)
    complaint = f"{name} has the shape {values.shape}, but axis {axis} of {x.shape} needs a vector"
    return view(
        agree(values, x.shape[own : own + 1], complaint), *[Merge(1, 0)] * (x.ndim - 1 - own)
    )


def _parameters(
    x: Tensor, scale: Operand, zero: Operand, axis: int | None, dtype: DType
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(scale, Tensor):
        if scale == 0:
            raise Error("the scale cannot be 0")
        scale = splat(x, scale, (), dtypes.FLOAT32)
    if not is_real(scale):
        raise Error(f"the scale must be a float, not {scale.dtype}")
    scale = along("the scale", scale, x, axis)
    if not isinstance(zero, Tensor):
        if zero == 0:
            return scale, None
        if dtype not in dtypes.FLOAT8 and not isinstance(zero, int):
            raise Error(f"the zero point must be an integer, not {zero!r}")
        return scale, splat(x, zero, (), dtype)
    if is_real(zero) and dtype not in dtypes.FLOAT8:
        raise Error(f"the zero point must be an integer, not {zero.dtype}")
    return scale, along("the zero point", zero, x, axis)
