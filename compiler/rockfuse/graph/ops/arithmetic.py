"""Elementwise arithmetic, comparisons and logic, with broadcasting."""

from __future__ import annotations

import math
from typing import Any

from rockfuse.graph.operation import operation, tensor
from rockfuse.graph.primitives import Operand, convert, elementwise, emit, result_type, splat, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.errors import unknown


@operation
def cast(input: Tensor, dtype: Any) -> Tensor:
    """`input.to(dtype)`. Floats round to nearest, or towards zero for an integer type."""
    return convert(input, dtypes.as_dtype(dtype), rounds=True)


@operation
def detach(input: Tensor) -> Tensor:
    """The same values, through which no gradient passes."""
    return emit("detach", [input], input.shape, input.dtype)


@operation
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    return elementwise("add", input, other if alpha == 1 else other * alpha)


@operation
def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    return elementwise("sub", input, other if alpha == 1 else other * alpha)


@operation
def mul(input: Operand, other: Operand) -> Tensor:
    return elementwise("mul", input, other)


@operation
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """A whole-number division by zero gives zero."""
    if rounding_mode is None:
        return elementwise("div", input, other)
    if rounding_mode not in ("trunc", "floor"):
        raise unknown("rounding_mode", rounding_mode, ["trunc", "floor"])
    if dtypes.is_float(dtype := result_type(input, other)):
        a, b = (widen(it) if isinstance(it, Tensor) else it for it in (input, other))
        return convert(
            _floor_divide(a, b) if rounding_mode == "floor" else _truncate(div(a, b)), dtype
        )
    divisor = add(mul(input, other) * 0, other)  # a tensor, in the result's type and shape
    plain = (divisor > 0) | (divisor < -1)  # the others could overflow or trap
    whole = where(plain, elementwise("quotient", input, where(plain, divisor, 1)), divisor * input)
    if rounding_mode == "trunc":
        return whole
    return where((input - whole * divisor) * sign(divisor) < 0, whole - 1, whole)


def _truncate(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), floor(x))


def _floor_divide(a: Operand, b: Operand) -> Tensor:
    """1 / 0.1 rounds up to 10, but its floor is 9. The remainder's sign, which is exact, tells."""
    whole = floor(div(a, b))
    remainder = where(whole == 0, a, elementwise("fma", -whole, b, a))
    too_large = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    undefined = ~isfinite(where(isfinite(whole), 0.0, a)) & (b != 0)  # an infinity has no remainder
    return where(undefined, math.nan, where(too_large & isfinite(whole), whole - 1, whole))


@operation
def neg(input: Tensor) -> Tensor:
    return elementwise("neg", input)


@operation
def abs(input: Tensor) -> Tensor:
    return elementwise("abs", input)


@operation
def maximum(input: Operand, other: Operand) -> Tensor:
    return elementwise("maximum", input, other)


@operation
def minimum(input: Operand, other: Operand) -> Tensor:
    return elementwise("minimum", input, other)


@operation
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise Error("needs min, max or both")
    # A selection, unlike maximum and minimum, passes the whole gradient on at the limits.
    raised = input if min is None else where(input < min, min, input)
    return raised if max is None else where(raised > max, max, raised)


@operation
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    if tensor("the condition", condition).dtype != dtypes.BOOL:
        raise Error(f"the condition must be boolean, not {condition.dtype}")
    return elementwise("where", condition, input, other)


@operation
def floor(input: Tensor) -> Tensor:
    return _to_whole("floor", input)


@operation
def ceil(input: Tensor) -> Tensor:
    return _to_whole("ceil", input)


@operation
def round(input: Tensor) -> Tensor:
    """Halves go to the even neighbour."""
    return _to_whole("round", input)


def _to_whole(function: str, x: Tensor) -> Tensor:
    return elementwise(function, x) if dtypes.is_float(x.dtype) else x


@operation
def square(input: Tensor) -> Tensor:
    return input * (convert(input, dtypes.INT64) if input.dtype == dtypes.BOOL else input)


@operation
def sign(input: Tensor) -> Tensor:
    if input.dtype == dtypes.BOOL:
        return input
    return convert(input > 0, input.dtype) - convert(input < 0, input.dtype)


@operation
def reciprocal(input: Tensor) -> Tensor:
    return 1 / input


@operation
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return add(input, tensor1 * tensor2, alpha=value)


@operation
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return add(input, tensor1 / tensor2, alpha=value)


@operation
def isnan(input: Tensor) -> Tensor:
    return input != input


@operation
def isfinite(input: Tensor) -> Tensor:
    return abs(widen(input)) < math.inf


@operation
def eq(input: Operand, other: Operand) -> Tensor:
    return elementwise("eq", input, other)


@operation
def ne(input: Operand, other: Operand) -> Tensor:
    return elementwise("ne", input, other)


@operation
def lt(input: Operand, other: Operand) -> Tensor:
    return elementwise("lt", input, other)


@operation
def le(input: Operand, other: Operand) -> Tensor:
    return elementwise("le", input, other)


@operation
def gt(input: Operand, other: Operand) -> Tensor:
    return elementwise("lt", other, input)


@operation
def ge(input: Operand, other: Operand) -> Tensor:
    return elementwise("le", other, input)


@operation
def bitwise_and(input: Operand, other: Operand) -> Tensor:
    return elementwise("and", input, other)


@operation
def bitwise_or(input: Operand, other: Operand) -> Tensor:
    return elementwise("or", input, other)


@operation
def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    return elementwise("xor", input, other)


@operation
def bitwise_not(input: Tensor) -> Tensor:
    return elementwise("xor", input, True if input.dtype == dtypes.BOOL else -1)


@operation
def full_like(input: Tensor, fill_value: float, *, dtype: Any = None) -> Tensor:
    return splat(input, fill_value, input.shape, dtypes.as_dtype(dtype or input.dtype))


@operation
def zeros_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    return full_like(input, 0, dtype=dtype)


@operation
def ones_like(input: Tensor, *, dtype: Any = None) -> Tensor:
    return full_like(input, 1, dtype=dtype)
