"""Expands transcendental functions into arithmetic, since there is no device math library."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mlir import ir

from rockfuse.lowering.emit.functions import exponential, quick, trigonometric
from rockfuse.lowering.emit.intrinsics import intrinsics_for
from rockfuse.lowering.emit.values import Value, apply, intrinsic
from rockfuse.lowering.rewriting import before, find_all, options_of, replace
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
    "rock.erfinv": exponential.erfinv,
    "math.sin": trigonometric.sin,
    "math.cos": trigonometric.cos,
    "math.tan": trigonometric.tan,
    "math.asin": trigonometric.asin,
    "math.acos": trigonometric.acos,
    "math.atan2": trigonometric.atan2,
    "math.rsqrt": lambda x: 1.0 / apply("math.sqrt", x),
}
# For ops that are marked `afn`.
_APPROXIMATIONS: dict[str, Callable[..., Value]] = {
    "math.exp": quick.exp,
    "math.tanh": quick.tanh,
    "math.erfc": quick.erfc,
    "arith.divf": quick.divide,
}
# Upstream would turn these into calls to the device library, though every chip has them.
_INTRINSICS = {
    "math.absf": "llvm.fabs",
    "math.ceil": "llvm.ceil",
    "math.copysign": "llvm.copysign",
    "math.floor": "llvm.floor",
    "math.roundeven": "llvm.roundeven",
    "math.sqrt": "llvm.sqrt",
}


def expand_math(module: ir.Operation) -> None:
    intrinsics = intrinsics_for(options_of(module).chip)
    for op in find_all(module, _APPROXIMATIONS.__contains__):
        if "afn" in str(op.attributes["fastmath"]):
            with before(op):
                expansion = (
                    quick.coarse_tanh
                    if "coarse" in op.attributes
                    else _APPROXIMATIONS[rock.name_of(op)]
                )
                replace(op, expansion(intrinsics, *map(Value.of, op.operands)).raw)
    expansions = EXPANSIONS | {"math.erf": partial(quick.erf, intrinsics)}
    for op in find_all(module, expansions.__contains__):
        with before(op):
            replace(op, expansions[rock.name_of(op)](*map(Value.of, op.operands)).raw)
    for op in find_all(module, _INTRINSICS.__contains__):
        with before(op):
            operands = list(map(Value.of, op.operands))
            replace(op, intrinsic(_INTRINSICS[rock.name_of(op)], operands[0], *operands).raw)
