"""Elementwise arithmetic, comparisons and logic, with broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rockfuse.graph.operation import is_integer, operation, tensor
from rockfuse.graph.primitives import (
    Operand,
    convert,
    elementwise,
    emit,
    expand,
    is_real,
    result_type,
    splat,
    widen,
    widest,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Expression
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
    return elementwise("add", input, _scaled(other, alpha, input))


@operation
def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    return elementwise("sub", input, _scaled(other, alpha, input))


def _scaled(x: Operand, alpha: float, beside: Operand) -> Operand:
    """The product is formed in the type of the sum, so that a narrower `x` does not overflow."""
    if not isinstance(alpha, Tensor) and alpha == 1:
        return x
    if isinstance(x, Expression) and isinstance(beside, Tensor):
        x = splat(beside, x, (), dtypes.INT64)
    scaled: Any = (
        convert(x, widest(x.dtype, result_type(x, beside))) if isinstance(x, Tensor) else x
    )
    return scaled * alpha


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
    raised = input if min is None else where(_or_nan(input < min, min), min, input)
    return raised if max is None else where(_or_nan(raised > max, max), max, raised)


def _or_nan(past: Tensor, limit: Operand) -> Tensor:
    """A limit that is NaN gives NaN."""
    return (
        past | (limit != limit)
        if is_real(limit) or (isinstance(limit, float) and math.isnan(limit))
        else past
    )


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
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    if not decimals:
        return _to_whole("round", input)
    if not is_real(input) or not is_integer(decimals) or not -308 <= decimals <= 308:
        raise Error(f"cannot round {input.dtype} to {decimals!r} decimals")
    x, power = widen(input), 10.0 ** max(decimals, -decimals)
    return convert(
        round(x * power) / power if decimals > 0 else round(x / power) * power, input.dtype
    )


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
def full_like(
    input: Tensor,
    fill_value: Operand,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: Any = None,
) -> Tensor:
    """The keywords after `dtype` change nothing: the compiler places tensors."""
    if str(layout) not in ("None", "torch.strided"):
        raise Error(f"every tensor is dense, so the layout cannot be {layout}")
    wanted = input.dtype if dtype is None else dtypes.as_dtype(dtype)
    if not isinstance(fill_value, Tensor):
        return splat(input, fill_value, input.shape, wanted)
    if fill_value.ndim:
        raise Error(f"fill_value must be a scalar, but its shape is {fill_value.shape}")
    return expand(cast(detach(fill_value), wanted), input.shape)


def _constant_like(name: str, number: int) -> Callable[..., Tensor]:
    def like(
        input: Tensor,
        *,
        dtype: Any = None,
        layout: Any = None,
        device: Any = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: Any = None,
    ) -> Tensor:
        return full_like(input, number, dtype=dtype, layout=layout)

    like.__name__ = like.__qualname__ = name
    return operation(like)


zeros_like, ones_like = _constant_like("zeros_like", 0), _constant_like("ones_like", 1)
