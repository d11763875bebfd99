"""Functions on the chip's approximate instructions, which take a fraction of the work."""

from __future__ import annotations

import math

from rockfuse.lowering.emit.values import Value, concat, fma, polynomial, where, with_sign_of
from rockfuse.lowering.targets.backend import Backend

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


def exp(backend: Backend, x: Value) -> Value:
    return _exp2(backend, x * math.log2(math.e))


def divide(backend: Backend, x: Value, y: Value) -> Value:
    return x * _reciprocal(backend, y)


def tanh(backend: Backend, x: Value) -> Value:
    near = x * polynomial(x * x, (1, -1 / 3, 2 / 15))
    return where(abs(x) < _SERIES_LIMIT, near, _tanh_by_exp(backend, x))


def coarse_tanh(backend: Backend, x: Value) -> Value:
    """For a result that is rounded to 16 bits anyway."""
    return backend.coarse_tanh(x) or _tanh_by_exp(backend, x)


def erf(backend: Backend, x: Value) -> Value:
    """As exact as the other functions of f32: what exp gets wrong is small beside 1."""
    size = abs(x)
    far = 1.0 - exp(backend, polynomial(where(size > 4.0, 4.0, size) - 2.5, _ERF_FAR))
    near = fma(x, polynomial(x * x, _ERF_NEAR), x)
    return where(size < 1.0, near, with_sign_of(x, far))


def erfc(backend: Backend, x: Value) -> Value:
    """To 16 bits, wherever it is above 1e-12."""
    tail = _exp2(backend, abs(x) * polynomial(abs(x), _ERFC))
    return where(x < 0.0, 2.0 - tail, tail)


def _tanh_by_exp(backend: Backend, x: Value) -> Value:
    return fma(_reciprocal(backend, _exp2(backend, x * (2 * math.log2(math.e))) + 1.0), -2.0, 1.0)


def _exp2(backend: Backend, x: Value) -> Value:
    return concat(list(map(backend.quick_exp2, x.split(1))))


def _reciprocal(backend: Backend, x: Value) -> Value:
    return concat(list(map(backend.quick_reciprocal, x.split(1))))
