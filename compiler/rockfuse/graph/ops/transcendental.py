"""Roots, powers, logarithms and trigonometry. Integers become float32."""

from __future__ import annotations

from rockfuse.graph.operation import operation
from rockfuse.graph.primitives import Operand, convert, elementwise, float_type, is_real, widen
from rockfuse.graph.tensor import Tensor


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
    if isinstance(input, Tensor) and isinstance(exponent, int | float) and exponent in (1, 2, 3):
        base = input if type(exponent) is int else convert(input, float_type(input))
        wide = widen(base) if is_real(base) else base
        return convert(base if exponent == 1 else wide * pow(wide, int(exponent) - 1), base.dtype)
    return elementwise("pow", input, exponent)
