"""Conversions between f32 and the 8-bit floats, by integer arithmetic that every chip has.

Registers hold such a float as its byte.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from rockfuse.lowering.emit.values import Value, bits_of, where
from rockfuse_runtime.dtypes import BY_MLIR_NAME

_F32_MANTISSA, _F32_BIAS = 23, 127
_SIGN, _MAGNITUDE = 0x80, 0x7F


@dataclass(frozen=True)
class _Format:
    """`largest`, `overflow` and `nan` are bytes. In the FNUZ forms, NaN takes the place of -0."""

    mantissa: int
    bias: int
    largest: int
    overflow: int
    nan: int

    @property
    def shift(self) -> int:
        return _F32_MANTISSA - self.mantissa


@cache
def _format(element: str) -> _Format:
    limits = ml_dtypes.finfo(BY_MLIR_NAME[element])
    codes = (bits_of(number, element) for number in (float(limits.max), math.inf, math.nan))
    return _Format(limits.nmant, 1 - limits.minexp, *codes)


def widened(x: Value) -> Value:
    """The bits move into an f32's fields, and a product mends the bias, also of subnormals."""
    own, bits = _format(x.element), x.bitcast("i8").astype("i32")
    fields = (bits << own.shift) & (_MAGNITUDE << own.shift | 1 << 31)
    value = fields.bitcast("f32") * 2.0 ** (_F32_BIAS - own.bias)
    if own.nan == _SIGN:
        return where(bits.equals(-_SIGN), math.nan, value)
    magnitude = bits & _MAGNITUDE
    if own.overflow == own.nan:
        return where(magnitude.equals(own.nan), math.nan, value)
    value = where(magnitude > own.largest, value * math.inf, value)
    return where(magnitude > own.overflow, math.nan, value)


def narrowed(x: Value, element: str) -> Value:
    """To the nearest, and ties to even. What is too large gives infinity, or else NaN."""
    own, bits = _format(element), x.bitcast("i32")
    magnitude = bits & 0x7FFFFFFF
    odd = magnitude.shift_right_unsigned(own.shift) & 1
    rebiased = magnitude + (((own.bias - _F32_BIAS) << _F32_MANTISSA) + (1 << own.shift - 1) - 1)
    normal = (rebiased + odd).shift_right_unsigned(own.shift)
    # Beside this number, an f32's last bit is worth the least subnormal.
    anchor = np.float32(2.0 ** (own.shift + 1 - own.bias))
    subnormal = (abs(x) + float(anchor)).bitcast("i32") - int(anchor.view(np.int32))
    code = where(abs(x) < 2.0 ** (1 - own.bias), subnormal, normal)
    code = where(x.differs(x), own.nan, where(code > own.largest, own.overflow, code))
    sign = bits.shift_right_unsigned(24) & _SIGN
    if own.nan == _SIGN:
        sign = where(code.equals(0), 0, sign)
    return (code | sign).astype("i8").bitcast(element)
