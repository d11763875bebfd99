"""Expands transcendental functions into arithmetic, since there is no device math library."""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.kernels.functions import EXPANSIONS
from rockfuse.lowering.kernels.values import Value
from rockfuse.lowering.rewriting import before, find_all, replace
from rockfuse_dialects import rock


def expand_math(module: ir.Operation) -> None:
    for op in find_all(module, lambda name: name in EXPANSIONS):
        with before(op):
            replace(op, EXPANSIONS[rock.name_of(op)](*map(Value.of, op.operands)).raw)
