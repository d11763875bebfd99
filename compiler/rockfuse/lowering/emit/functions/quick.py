"""Functions on the chip's approximate instructions, which take a fraction of the work."""

from __future__ import annotations

import math

from rockfuse.lowering.emit.intrinsics import Intrinsics
from rockfuse.lowering.emit.values import Value, concat, fma, polynomial, where, with_sign_of

# Below this, 2 * sigmoid(2x) - 1 loses digits, and three terms of the series are exact.
_SERIES_LIMIT = 0.125

# fmt: off
# erf(x) / x - 1 in x^2, for |x| <= 1
_ERF_NEAR = (0.12837917, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855,
             7.882497e-05)
# log(erfc(x)) in x - 2.5, for x from 1 to 4
_ERF_FAR = (-7.806815, -5.3526807, -0.9438936, -0.010858517, 0.0021651604, -0.00042014456,
            7.739443e-05, -1.3309391e-05, 1.6140616e-06)
# log2(erfc(x)) / x, for x from 0 to 5. Past that it keeps falling, so x needs no limit.
_ERFC = (-1.6278669, -0.9178736, -0.15132499, 0.03319023, -0.0049846475, 0.00044695468,
         -1.7809203e-05)
# fmt: on


def exp(intrinsics: Intrinsics, x: Value) -> Value:
    return _exp2(intrinsics, x * math.log2(math.e))


def divide(intrinsics: Intrinsics, x: Value, y: Value) -> Value:
    return x * _reciprocal(intrinsics, y)


def tanh(intrinsics: Intrinsics, x: Value) -> Value:
    near = x * polynomial(x * x, (1, -1 / 3, 2 / 15))
    return where(abs(x) < _SERIES_LIMIT, near, _tanh_by_exp(intrinsics, x))


def coarse_tanh(intrinsics: Intrinsics, x: Value) -> Value:
    """For a result that is rounded to 16 bits anyway."""
    return intrinsics.coarse_tanh(x) or _tanh_by_exp(intrinsics, x)


def erf(intrinsics: Intrinsics, x: Value) -> Value:
    """As exact as the other functions of f32: what exp gets wrong is small beside 1."""
    size = abs(x)
    far = 1.0 - exp(intrinsics, polynomial(where(size > 4.0, 4.0, size) - 2.5, _ERF_FAR))
    near = fma(x, polynomial(x * x, _ERF_NEAR), x)
    return where(size < 1.0, near, with_sign_of(x, far))


def erfc(intrinsics: Intrinsics, x: Value) -> Value:
    """To 16 bits, wherever it is above 1e-12."""
    tail = _exp2(intrinsics, abs(x) * polynomial(abs(x), _ERFC))
    return where(x < 0.0, 2.0 - tail, tail)


def _tanh_by_exp(intrinsics: Intrinsics, x: Value) -> Value:
    return fma(
        _reciprocal(intrinsics, _exp2(intrinsics, x * (2 * math.log2(math.e))) + 1.0), -2.0, 1.0
    )


def _exp2(intrinsics: Intrinsics, x: Value) -> Value:
    return concat(list(map(intrinsics.quick_exp2, x.split(1))))


def _reciprocal(intrinsics: Intrinsics, x: Value) -> Value:
    return concat(list(map(intrinsics.quick_reciprocal, x.split(1))))
