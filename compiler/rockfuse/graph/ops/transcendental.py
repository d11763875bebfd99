"""Roots, powers, logarithms and trigonometry. Integers become float32, except in a power."""

from __future__ import annotations

import functools

from rockfuse.graph.operation import operation, require_at_most, tensor
from rockfuse.graph.primitives import Operand, convert, elementwise, result_type, splat, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Expression
from rockfuse_runtime import Error, dtypes


@operation
def sqrt(input: Tensor) -> Tensor:
    return elementwise("sqrt", input)


@operation
def rsqrt(input: Tensor) -> Tensor:
    return elementwise("rsqrt", input)


@operation
def exp(input: Tensor) -> Tensor:
    return elementwise("exp", input)


@operation
def expm1(input: Tensor) -> Tensor:
    return elementwise("expm1", input)


@operation
def log(input: Tensor) -> Tensor:
    return elementwise("log", input)


@operation
def log1p(input: Tensor) -> Tensor:
    return elementwise("log1p", input)


@operation
def log2(input: Tensor) -> Tensor:
    return elementwise("log2", input)


@operation
def log10(input: Tensor) -> Tensor:
    return elementwise("log10", input)


@operation
def sin(input: Tensor) -> Tensor:
    return elementwise("sin", input)


@operation
def cos(input: Tensor) -> Tensor:
    return elementwise("cos", input)


@operation
def tan(input: Tensor) -> Tensor:
    return elementwise("tan", input)


@operation
def asin(input: Tensor) -> Tensor:
    return elementwise("asin", input)


@operation
def acos(input: Tensor) -> Tensor:
    return elementwise("acos", input)


@operation
def sinh(input: Tensor) -> Tensor:
    return elementwise("sinh", input)


@operation
def cosh(input: Tensor) -> Tensor:
    return elementwise("cosh", input)


@operation
def erf(input: Tensor) -> Tensor:
    return elementwise("erf", input)


@operation
def erfinv(input: Tensor) -> Tensor:
    return elementwise("erfinv", input)


@operation
def atan(input: Tensor) -> Tensor:
    return elementwise("atan2", input, 1)


@operation
def atan2(input: Tensor, other: Tensor) -> Tensor:
    return elementwise("atan2", input, other)


@operation
def pow(input: Operand, exponent: Operand) -> Tensor:
    """A power of integers is exact, and wraps as their product does."""
    dtype = result_type(input, exponent)
    if not dtypes.is_float(dtype):
        if isinstance(exponent, Expression):
            base = tensor("the input", input)
            require_at_most(base, 0, exponent, f"an integer has no integer power of {exponent}")
            exponent = splat(base, exponent, (), dtype)
        if isinstance(exponent, Tensor):
            base = input if isinstance(input, Tensor) else splat(exponent, input, (), dtype)
            return _integer_power(convert(base, dtype), convert(exponent, dtype))
        if not 0 <= exponent < 2**63:
            raise Error(f"an integer has no integer power of {exponent}: convert it with .float()")
        return _by_squaring(convert(tensor("the input", input), dtype), int(exponent))
    if isinstance(input, Tensor) and isinstance(exponent, int | float) and exponent in (1, 2, 3):
        base = convert(input, dtype)
        return base if exponent == 1 else convert(_by_squaring(widen(base), int(exponent)), dtype)
    return elementwise("pow", input, exponent)


def _by_squaring(base: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return base if exponent else splat(base, 1, base.shape, base.dtype)
    half = _by_squaring(base, exponent // 2)
    return base * (half * half) if exponent % 2 else half * half


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """As in PyTorch, a negative exponent gives 0, unless the base is 1 or -1."""
    if base.dtype == dtypes.BOOL:
        return base | ~exponent
    where = functools.partial(elementwise, "where")
    low_bits, odd = base.dtype.itemsize * 4 - 1, (base & 1) != 0
    power, square = splat(base, 1, (), base.dtype), base
    for bit in range(low_bits):
        power, square = where((exponent & (1 << bit)) != 0, power * square, power), square * square
    # The high bits need no more squaring. By now an even base has wrapped to 0, and an odd one to
    # 1 + d, where d * d wraps to 0, so that (1 + d) ** high is 1 + d * high.
    high = elementwise("shift_right", exponent, low_bits)
    power = where(odd | (high == 0), power * ((square - 1) * high + 1), 0)
    return where((exponent >= 0) | (base == 1) | (base == -1), power, 0)
