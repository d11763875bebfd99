"""The algorithms for a convolution, one a file."""

from __future__ import annotations

from rockfuse.lowering.solvers.direct import Direct
from rockfuse.lowering.solvers.implicit_gemm import ImplicitGemm
from rockfuse.lowering.solvers.problem import Convolution, Solver
from rockfuse_runtime.errors import unknown

SOLVERS: dict[str, Solver] = {solver.name: solver for solver in (ImplicitGemm(), Direct())}


def choose(convolution: Convolution) -> Solver:
    forced = convolution.options.solver
    if not forced:
        return min(SOLVERS.values(), key=lambda solver: solver.cost(convolution))
    if forced not in SOLVERS:
        raise unknown("solver", forced, SOLVERS)
    return SOLVERS[forced]
