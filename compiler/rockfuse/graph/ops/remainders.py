"""The remainder of a division, which is exact also in floats."""

from __future__ import annotations

from rockfuse.graph.ops.arithmetic import detach, div, where
from rockfuse.graph.primitives import (
    Operand,
    convert,
    elementwise,
    result_type,
    splat,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_runtime import dtypes

# Each round of the long division finds so many bits of the quotient, which float32 holds with room
# for its error. Together they span the 277 binades from the least subnormal to the largest float.
_DIGIT_BITS, _ROUNDS = 22, 13


def remainder(dividend: Operand, divisor: Operand, *, truncates: bool) -> Tensor:
    """It has the dividend's sign if it `truncates`, as C's `fmod`, and else the divisor's."""
    dtype = result_type(dividend, divisor)
    beside = next(it for it in (dividend, divisor) if isinstance(it, Tensor))
    working = dtypes.FLOAT32 if dtypes.is_float(dtype) else dtype
    a, b = (
        convert(convert(it, dtype), working)
        if isinstance(it, Tensor)
        else splat(beside, it, (), working)
        for it in (dividend, divisor)
    )
    if not dtypes.is_float(dtype):
        return convert(a - div(a, b, rounding_mode="trunc" if truncates else "floor") * b, dtype)
    size = _long_division(abs(detach(a)), abs(detach(b)))
    rest = where(a < 0, -size, size)
    if not truncates:
        rest = where((rest != 0) & ((rest < 0) != (b < 0)), rest + detach(b), rest)
    # These terms are zero, and carry the gradients.
    quotient = detach(((a - rest) / b).round())
    slope = where(quotient.isfinite(), quotient, 0)
    change = _change(b) * slope - _change(a)
    return convert(rest - change, dtype)


def _change(x: Tensor) -> Tensor:
    finite = where(x.isfinite(), x, 0)
    return finite - detach(finite)


def _long_division(rest: Tensor, divisor: Tensor) -> Tensor:
    """A fused multiply-add leaves each rest exact. It may be negative until the end."""
    multiples = [widen(divisor)]
    while len(multiples) < _ROUNDS:
        multiples.append(multiples[-1] * 2.0**_DIGIT_BITS)
    for multiple in reversed(multiples):
        digit = (rest / multiple).round()
        rest = where(digit == 0, rest, elementwise("fma", -digit, multiple, rest))
    return detach(where(rest < 0, rest + divisor, rest))
