"""The elementwise primitives, each with the NumPy function that defines it."""

from __future__ import annotations

import math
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


FUNCTIONS = {
    "add": Function(np.add),
    "sub": Function(np.subtract, "number"),
    "mul": Function(np.multiply),
    "div": Function(np.divide, "real"),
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
    "pow": Function(np.power, "real"),
    "tanh": Function(np.tanh, "real"),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), "real"),
    "erf": Function(np.vectorize(math.erf, otypes=[float]), "real"),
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
    if combine in ("sum", "prod"):
        return int(combine == "prod")
    if dtype.kind == "b":
        return int(combine == "min")
    if dtype.kind == "i":
        return np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min
    return math.inf if combine == "min" else -math.inf
