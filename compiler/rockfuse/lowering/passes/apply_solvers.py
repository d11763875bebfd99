"""Replaces each convolution by what its solver makes of it: GEMMs or reductions over views."""

from __future__ import annotations

import dataclasses

from mlir import ir

from rockfuse.lowering import solvers
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace,
)
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of


def apply_solvers(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    ops = ops_named(main, *rock.CONVOLUTIONS)
    for op in ops:
        convolution = dataclasses.replace(Convolution.of(op, options), in_program=len(ops))
        allowed = solvers.ranked(convolution)
        solver = next((it for it in allowed if it.name == attributes.get(op, "solver")), allowed[0])
        with before(op):
            replace(op, solver.rewrite(convolution))
    for op in ops_named(main, "rock.gemm"):
        if "precision" not in op.attributes:
            attributes.put(op, precision=options.precision(element_of(op.operands[0])))
    canonicalize(main)
