"""Trigonometric functions and their inverses."""

from __future__ import annotations

import math

from rockfuse.lowering.emit.values import Value, apply, fma, polynomial, where, with_sign_of

# 2 / pi, times 2^198
_TWO_OVER_PI = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F
_WORD = (1 << 64) - 1

# All are in z = x^2. The odd functions give (f(x) / x - 1) / z, and cos gives (cos(x) - 1) / z.
# fmt: off
_SIN = (-0.16666654, 0.008332119, -0.00019510568)  # these three for |x| <= pi / 4
_COS = (-0.5, 0.041666646, -0.0013887311, 2.4432498e-05)
_TAN = (0.33333138, 0.13339241, 0.05337759, 0.02454336, 0.002946552, 0.0094842855)
_ASIN = (0.16666754, 0.07495277, 0.045471452, 0.024178796, 0.0421625)  # |x| <= 1 / 2
_ATAN = (-0.33333144, 0.19993566, -0.14209399, 0.10659566, -0.075386465, 0.043053366,
         -0.016271403, 0.002896782)  # |x| <= 1
# fmt: on


def _odd(x: Value, coefficients: tuple[float, ...]) -> Value:
    return fma(x, x * x * polynomial(x * x, coefficients), x)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """`(q, r)` with |x| = q * pi / 2 + r, up to whole turns. It is exact for every finite x.

    As in Payne and Hanek's method, the exponent picks the 96 bits of 2 / pi that matter.
    """
    bits = abs(x).bitcast("i32").astype("i64")
    mantissa, start = bits & 0x7FFFFF | 0x800000, (254 - (bits >> 23)).maximum(0).minimum(128)
    upper, lower = _bits_from(start + 32), _bits_from(start) & 0xFFFFFFFF
    turns = mantissa * upper + (mantissa * lower >> 32)  # 2 bits before the point, 62 behind
    q = (turns + (1 << 61)) >> 62
    r = ((turns - (q << 62)).astype("f64") * (math.pi / 2**63)).astype("f32")
    reduced = (abs(x) > math.pi / 4) & (abs(x) < math.inf)
    return where(reduced, q.astype("i32"), 0), where(reduced, r, abs(x) + (x - x))


def _bits_from(start: Value) -> Value:
    def word(number: Value) -> Value:
        chosen = number.like(_TWO_OVER_PI & _WORD)
        for other in (1, 2, 3):
            chosen = where(number.equals(other), _TWO_OVER_PI >> 64 * other & _WORD, chosen)
        return chosen

    low, high, shift = word(start >> 6), word((start >> 6) + 1), start & 63
    return low.shift_right_unsigned(shift) | high << 1 << 63 - shift


def _sine(q: Value, r: Value) -> Value:
    value = where((q & 1).equals(0), _odd(r, _SIN), fma(r * r, polynomial(r * r, _COS), 1.0))
    return where((q & 2).equals(0), value, -value)


def sin(x: Value) -> Value:
    return _sine(*_quarter_turns(x)) * with_sign_of(x, x.like(1.0))


def cos(x: Value) -> Value:
    q, r = _quarter_turns(x)
    return _sine(q + 1, r)


def tan(x: Value) -> Value:
    q, r = _quarter_turns(x)
    near = _odd(r, _TAN)
    return where((q & 1).equals(0), near, -1.0 / near) * with_sign_of(x, x.like(1.0))


def _arcsine(x: Value) -> tuple[Value, Value]:
    """Whether |x| is near 1, and then half of acos(|x|); otherwise asin(x)."""
    steep = abs(x) > 0.5
    return steep, _odd(where(steep, apply("math.sqrt", (1.0 - abs(x)) * 0.5), x), _ASIN)


def asin(x: Value) -> Value:
    steep, angle = _arcsine(x)
    return with_sign_of(x, where(steep, fma(angle, -2.0, math.pi / 2), angle))


def acos(x: Value) -> Value:
    steep, angle = _arcsine(x)
    return where(steep, where(x < 0.0, fma(angle, -2.0, math.pi), angle * 2.0), math.pi / 2 - angle)


def atan2(y: Value, x: Value) -> Value:
    small, large = abs(x).minimum(abs(y)), abs(x).maximum(abs(y))
    ratio = where(large.equals(0.0), 0.0, where(small.equals(large), 1.0, small / large))
    angle = _odd(ratio, _ATAN)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return with_sign_of(y, where(x.bitcast("i32") < 0, math.pi - angle, angle))
