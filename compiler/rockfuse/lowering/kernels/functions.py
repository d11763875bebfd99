"""Transcendental functions in f32, from range reduction and polynomials.

Coefficients are least-squares fits at Chebyshev nodes, lowest order first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from rockfuse.lowering.kernels.values import Value, apply, fma, intrinsic, where

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this to a small float leaves the nearest integer in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3

# fmt: off
# (exp(r) - 1 - r) / r^2 for |r| <= 0.35
_EXP = (0.5, 0.16666667, 0.041666456, 0.008333297, 0.0013934535, 0.00019900431)
# (log(1 + f) - f) / f^2 for 1 + f between sqrt(1/2) and sqrt(2)
_LOG = (-0.5, 0.33333322, -0.24999993, 0.20001464, -0.16668524, 0.14232673, -0.12403708,
        0.117929794, -0.11651813, 0.06925306)
# erf(x) / x - 1 in x^2, for |x| <= 1
_ERF_NEAR = (0.12837917, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855,
             7.882497e-05)
# log(erfc(x)) in x - 2.5, for x from 1 to 4
_ERF_FAR = (-7.806815, -5.3526807, -0.9438936, -0.010858517, 0.0021651604, -0.00042014456,
            7.739443e-05, -1.3309391e-05, 1.6140616e-06)
# fmt: on


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _limited(x: Value, low: float, high: float) -> Value:
    """Keeps NaN."""
    return where(x < low, low, where(x > high, high, x))


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bitcast("f32")


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """`(n, p)` with exp(x) = 2^n * (1 + p)."""
    shifted = fma(x, math.log2(math.e), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return shifted.bitcast("i32") - _ROUNDER_BITS, fma(r * r, polynomial(r, _EXP), r)


def exp(x: Value) -> Value:
    n, p = _exp_parts(_limited(x, -104.0, 89.0))
    half = n >> 1  # in two steps, the scaling reaches both subnormals and infinity
    return (p + 1.0) * _power_of_two(half) * _power_of_two(n - half)


def expm1(x: Value) -> Value:
    n, p = _exp_parts(_limited(x, -20.0, 89.0))
    half = _power_of_two(n - 1)
    return where(abs(x) < 2.0**-25, x, fma(half, p, half - 0.5) * 2.0)


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bitcast("i32") - _SQRT_HALF_BITS
    n = (bits >> 23).astype("f32") - where(subnormal, x.like(23.0), 0.0)
    f = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast("f32") - 1.0
    result = fma(n, _LN2_HIGH, fma(f * f, polynomial(f, _LOG), n * _LN2_LOW) + f)
    edge = where(x.equals(0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, edge)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    lost = where((rounded > 0.0) & (x < 2.0**24), (x - (rounded - 1.0)) / rounded, 0.0)
    return where(abs(x) < 2.0**-25, x, log(rounded) + lost)


def tanh(x: Value) -> Value:
    grown = expm1(_limited(abs(x), 0.0, 10.0) * 2.0)
    return apply("math.copysign", grown / (grown + 2.0), x)


def erf(x: Value) -> Value:
    far = 1.0 - exp(polynomial(_limited(abs(x), 1.0, 4.0) - 2.5, _ERF_FAR))
    near = fma(x, polynomial(x * x, _ERF_NEAR), x)
    return where(abs(x) < 1.0, near, apply("math.copysign", far, x))


def power(x: Value, y: Value) -> Value:
    magnitude = exp(y * log(abs(x)))
    whole = intrinsic("llvm.floor", y, y).equals(y)
    odd = whole & intrinsic("llvm.floor", y, y * 0.5).differs(y * 0.5)
    magnitude = where(abs(x).equals(1.0) & whole, 1.0, magnitude)
    signed = where(odd, apply("math.copysign", magnitude, x), magnitude)
    undefined = (x < 0.0) & (x > -math.inf) & (whole ^ 1)
    return where(y.equals(0.0) | x.equals(1.0), 1.0, where(undefined, math.nan, signed))


EXPANSIONS: dict[str, Callable[..., Value]] = {
    "math.exp": exp,
    "math.expm1": expm1,
    "math.log": log,
    "math.log1p": log1p,
    "math.tanh": tanh,
    "math.erf": erf,
    "math.powf": power,
    # Upstream would make calls to the device library of these.
    "math.floor": lambda x: intrinsic("llvm.floor", x, x),
    "math.ceil": lambda x: intrinsic("llvm.ceil", x, x),
    "math.roundeven": lambda x: intrinsic("llvm.roundeven", x, x),
    "math.rsqrt": lambda x: 1.0 / apply("math.sqrt", x),
}
