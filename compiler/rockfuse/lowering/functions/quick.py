"""An rnn's gate functions, on approximate instructions: a few ULP of 1, for a fifth of the work."""

from __future__ import annotations

import math

from rockfuse.lowering.kernels.values import Value, concat, fma, polynomial, where
from rockfuse.lowering.targets.backend import Backend

# Below this, 2 * sigmoid(2x) - 1 loses digits, and three terms of the series are exact.
_SERIES_LIMIT = 0.125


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


def _tanh_by_exp(backend: Backend, x: Value) -> Value:
    return fma(_reciprocal(backend, _exp2(backend, x * (2 * math.log2(math.e))) + 1.0), -2.0, 1.0)


def _exp2(backend: Backend, x: Value) -> Value:
    return concat(list(map(backend.quick_exp2, x.split(1))))


def _reciprocal(backend: Backend, x: Value) -> Value:
    return concat(list(map(backend.quick_reciprocal, x.split(1))))
