"""The elementwise primitives, each with the NumPy function that defines it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Function:
    """`domain`: "real" turns integers into floats, "number" bars booleans, "bits" bars floats."""

    evaluate: Callable[..., Any]
    domain: Literal["real", "number", "bits", "any"] = "any"
    compares: bool = False
    conditions: int = 0


def _erfinv(x: float) -> float:
    if abs(x) < 1e-4:  # the normal quantile would lose these digits in 1 - x
        return x * math.sqrt(math.pi) / 2 * (1 + x * x * math.pi / 12)
    if not abs(x) < 1:
        return math.copysign(math.inf, x) if abs(x) == 1 else math.nan
    return math.copysign(statistics.NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2), x)


def _normal_cdf(x: float) -> float:
    return math.erfc(-x / math.sqrt(2)) / 2


def _ordinal(x: Any) -> Any:
    """An int32 that sorts as the float32 `x` does, with NaN on top."""
    bits = np.where(np.isnan(x), np.nan, x + 0.0).astype(np.float32).view(np.int32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


FUNCTIONS = {
    "add": Function(np.add),
    "sub": Function(np.subtract, "number"),
    "mul": Function(np.multiply),
    "div": Function(np.divide, "real"),
    "fma": Function(lambda a, b, c: a * b + c, "real"),
    "neg": Function(np.negative, "number"),
    "abs": Function(np.abs, "number"),
    "maximum": Function(np.maximum),
    "minimum": Function(np.minimum),
    "relu": Function(lambda x: np.maximum(x, 0), "number"),
    "floor": Function(np.floor, "real"),
    "ceil": Function(np.ceil, "real"),
    "round": Function(np.rint, "real"),
    "sqrt": Function(np.sqrt, "real"),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), "real"),
    "exp": Function(np.exp, "real"),
    "expm1": Function(np.expm1, "real"),
    "log": Function(np.log, "real"),
    "log1p": Function(np.log1p, "real"),
    "log2": Function(np.log2, "real"),
    "log10": Function(np.log10, "real"),
    "sin": Function(np.sin, "real"),
    "cos": Function(np.cos, "real"),
    "tan": Function(np.tan, "real"),
    "asin": Function(np.arcsin, "real"),
    "acos": Function(np.arccos, "real"),
    "atan2": Function(np.arctan2, "real"),
    "sinh": Function(np.sinh, "real"),
    "cosh": Function(np.cosh, "real"),
    "pow": Function(np.power, "real"),
    "tanh": Function(np.tanh, "real"),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), "real"),
    "erf": Function(np.vectorize(math.erf, otypes=[float]), "real"),
    "erfinv": Function(np.vectorize(_erfinv, otypes=[float]), "real"),
    "normal_cdf": Function(np.vectorize(_normal_cdf, otypes=[float]), "real"),
    "ordinal": Function(_ordinal, "real"),
    # The nearest int32 of a float32 whose magnitude is under 2**21, plus an even number.
    "nearest": Function(lambda x, offset: np.rint(x) + offset, "real"),
    "saturate": Function(lambda x: np.fmin(np.fmax(x, 0), 1), "real"),
    "quotient": Function(lambda a, b: (a - np.fmod(a, b)) // b, "bits"),
    "shift_left": Function(np.left_shift, "bits"),
    "shift_right": Function(np.right_shift, "bits"),
    "and": Function(np.bitwise_and, "bits"),
    "or": Function(np.bitwise_or, "bits"),
    "xor": Function(np.bitwise_xor, "bits"),
    "eq": Function(np.equal, compares=True),
    "ne": Function(np.not_equal, compares=True),
    "lt": Function(np.less, compares=True),
    "le": Function(np.less_equal, compares=True),
    "where": Function(np.where, conditions=1),
}


def neutral(combine: str, dtype: np.dtype[Any]) -> float:
    """What a reduction of nothing gives."""
    if combine == "pivot":
        return math.nan
    if combine in ("sum", "prod", "offset", "squared_distance"):
        return int(combine == "prod")
    if dtype.kind == "b":
        return int(combine == "min")
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min
    return math.inf if combine == "min" else -math.inf
