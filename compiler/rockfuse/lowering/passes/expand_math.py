"""Expands transcendental functions into arithmetic, since there is no device math library."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mlir import ir

from rockfuse.lowering.functions import exponential, trigonometric
from rockfuse.lowering.kernels.values import Value, apply, intrinsic
from rockfuse.lowering.rewriting import before, find_all, replace
from rockfuse_dialects import rock

EXPANSIONS: dict[str, Callable[..., Value]] = {
    "math.exp": exponential.exp,
    "math.expm1": exponential.expm1,
    "math.log": exponential.log,
    "math.log1p": exponential.log1p,
    "math.log2": partial(exponential.log_to_base, 2),
    "math.log10": partial(exponential.log_to_base, 10),
    "math.powf": exponential.power,
    "math.sinh": exponential.sinh,
    "math.cosh": exponential.cosh,
    "math.tanh": exponential.tanh,
    "math.erf": exponential.erf,
    "rock.erfinv": exponential.erfinv,
    "math.sin": trigonometric.sin,
    "math.cos": trigonometric.cos,
    "math.tan": trigonometric.tan,
    "math.asin": trigonometric.asin,
    "math.acos": trigonometric.acos,
    "math.atan2": trigonometric.atan2,
    "math.rsqrt": lambda x: 1.0 / apply("math.sqrt", x),
    # Upstream would make calls to the device library of these.
    "math.floor": lambda x: intrinsic("llvm.floor", x, x),
    "math.ceil": lambda x: intrinsic("llvm.ceil", x, x),
    "math.roundeven": lambda x: intrinsic("llvm.roundeven", x, x),
}


def expand_math(module: ir.Operation) -> None:
    for op in find_all(module, lambda name: name in EXPANSIONS):
        with before(op):
            replace(op, EXPANSIONS[rock.name_of(op)](*map(Value.of, op.operands)).raw)
