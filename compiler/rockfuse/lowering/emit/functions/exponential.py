"""Exponentials, logarithms, and what is built on them."""

from __future__ import annotations

import math

from rockfuse.lowering.emit.values import (
    Value,
    apply,
    fma,
    polynomial,
    where,
    with_sign_of,
)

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
# erfinv(x) / x, with w = -log(1 - x^2): in w - 2.5 up to w = 5, and then in sqrt(w) - 3
_ERFINV_NEAR = (1.5014094, 0.24664074, -0.0041776686, -0.0012537282, 0.00021857188, -4.390094e-06,
                -3.5211133e-06, 3.4311174e-07, 2.7912396e-08)
_ERFINV_FAR = (2.8329768, 1.001674, 0.009440378, -0.0076218415, 0.005733394, -0.0036753092,
               0.0013586723, 0.000102469254, -0.00020505727)
# fmt: on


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


def _scaled(x: Value, exponent: Value) -> Value:
    half = exponent >> 1  # in two steps, the scaling reaches both subnormals and infinity
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def exp(x: Value) -> Value:
    n, p = _exp_parts(_limited(x, -104.0, 89.0))
    return _scaled(p + 1.0, n)


def expm1(x: Value) -> Value:
    n, p = _exp_parts(_limited(x, -20.0, 89.0))
    half = _power_of_two(n - 1)
    return where(abs(x) < 2.0**-25, x, fma(half, p, half - 0.5) * 2.0)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """`(n, f)` with x = 2^n * (1 + f), for a positive x."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bitcast("i32") - _SQRT_HALF_BITS
    n = (bits >> 23).astype("f32") - where(subnormal, x.like(23.0), 0.0)
    return n, ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast("f32") - 1.0


def _with_log_edges(x: Value, result: Value) -> Value:
    edge = where(x.equals(0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, edge)


def log(x: Value) -> Value:
    n, f = _log_parts(x)
    return _with_log_edges(x, fma(n, _LN2_HIGH, fma(f * f, polynomial(f, _LOG), n * _LN2_LOW) + f))


def log_to_base(base: float, x: Value) -> Value:
    n, f = _log_parts(x)
    rest = fma(f * f, polynomial(f, _LOG), f) * (1 / math.log(base))
    return _with_log_edges(x, fma(n, math.log(2, base), rest))


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    lost = where((rounded > 0.0) & (x < 2.0**24), (x - (rounded - 1.0)) / rounded, 0.0)
    return where(abs(x) < 2.0**-25, x, log(rounded) + lost)


def _half_exp(x: Value) -> Value:
    """exp(|x|) / 2, which is finite a little longer than exp(|x|) is."""
    n, p = _exp_parts(_limited(abs(x), 0.0, 90.0))
    return _scaled(p + 1.0, n - 1)


def cosh(x: Value) -> Value:
    half = _half_exp(x)
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    series = [1 / math.factorial(order) for order in (3, 5, 7, 9, 11)]
    near, half = fma(x * (x * x), polynomial(x * x, series), x), _half_exp(x)
    return where(abs(x) < 1.0, near, with_sign_of(x, half - 0.25 / half))


def tanh(x: Value) -> Value:
    grown = expm1(_limited(abs(x), 0.0, 10.0) * 2.0)
    return with_sign_of(x, grown / (grown + 2.0))


def erfinv(x: Value) -> Value:
    w = -log(fma(x, -x, 1.0))
    far = polynomial(apply("math.sqrt", w) - 3.0, _ERFINV_FAR)
    ratio = where(w < 5.0, polynomial(w - 2.5, _ERFINV_NEAR), far)
    return x * where(w.equals(math.inf), w, ratio)


def power(x: Value, y: Value) -> Value:
    def is_whole(value: Value) -> Value:
        return apply("math.floor", value).equals(value)

    magnitude = where(abs(x).equals(1.0) & is_whole(y), 1.0, _positive_power(abs(x), y))
    signed = where(is_whole(y) & (is_whole(y * 0.5) ^ 1), with_sign_of(x, magnitude), magnitude)
    undefined = (x < 0.0) & (x > -math.inf) & (is_whole(y) ^ 1)
    return where(y.equals(0.0) | x.equals(1.0), 1.0, where(undefined, math.nan, signed))


def _positive_power(x: Value, y: Value) -> Value:
    """y * log(x) is formed in f64: exp would magnify an f32's rounding a hundredfold."""
    n, f = (part.astype("f64") for part in _log_parts(x))
    s = f / (f + 2.0)
    logarithm = fma(n, math.log(2), s * polynomial(s * s, [2 / odd for odd in range(1, 15, 2)]))
    exponent = _with_log_edges(x.astype("f64"), logarithm) * y.astype("f64")
    exponent = _limited(exponent, -104.0, 89.0)
    head = exponent.astype("f32")
    twos, p = _exp_parts(head)
    tail = (exponent - head.astype("f64")).astype("f32")
    return _scaled(fma(p + 1.0, tail, p) + 1.0, twos)
