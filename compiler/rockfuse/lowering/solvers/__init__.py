"""The algorithms for a convolution, one a file."""

from __future__ import annotations

from rockfuse.build import solver_names
from rockfuse.lowering.solvers.block_diagonal import BlockDiagonal
from rockfuse.lowering.solvers.direct import Direct, Naive
from rockfuse.lowering.solvers.fft import Fft
from rockfuse.lowering.solvers.implicit_gemm import ImplicitGemm, ImplicitGemmFma
from rockfuse.lowering.solvers.pixel_blocks import PixelBlocks
from rockfuse.lowering.solvers.problem import Convolution, Solver
from rockfuse.lowering.solvers.winograd import Winograd2x3, Winograd3x2, WinogradMultipass
from rockfuse_runtime import Error

_KINDS = (
    ImplicitGemm,
    ImplicitGemmFma,
    Direct,
    PixelBlocks,
    BlockDiagonal,
    Winograd2x3,
    Winograd3x2,
    WinogradMultipass,
    Fft,
    Naive,
)
SOLVERS: dict[str, Solver] = {kind.name: kind() for kind in _KINDS}


def ranked(convolution: Convolution) -> list[Solver]:
    """The solvers that may serve, from the fastest to the slowest."""
    forced = [SOLVERS[name] for name in solver_names.parse(convolution.options.solver)]
    allowed = [
        solver
        for solver in forced or SOLVERS.values()
        if not solver.obstacle(convolution) and (forced or not solver.drawback(convolution))
    ]
    if not allowed:
        reasons = "; ".join(f"{it.name} {it.obstacle(convolution)}" for it in forced)
        raise Error(f"the solver does not apply to {convolution}: {reasons}")
    return sorted(allowed, key=lambda solver: solver.seconds(convolution))
