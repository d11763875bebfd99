"""What a main loop must supply."""

from __future__ import annotations

from abc import abstractmethod

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.chiplets import order_for_chiplets
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.gemm.work import Work
from rockfuse.tiling.main_loop import MainLoopModel
from rockfuse_dialects import sizes
from rockfuse_dialects.sizes import Size


class GemmLoop(MainLoopModel):
    """It brings about the whole kernel."""

    def workgroups(self, body: Body, grid: list[Size], chip: Chip) -> list[Size]:
        """Those of a launch, for a grid of tiles."""
        return grid

    @abstractmethod
    def run(self, work: Work) -> None: ...


class MainLoop(GemmLoop):
    """One whose workgroups each take one tile."""

    @abstractmethod
    def emit(self, product: BlockProduct) -> Tile:
        """The accumulator, in fragments that each suit one pass of the epilogue."""

    def run(self, work: Work) -> None:
        kernel = work.kernel
        order_for_chiplets(kernel, sizes.product(work.grid), work.grid[-1])
        origin = work.origin(kernel.workgroup)
        product, epilogue = work.product(origin), work.epilogue(origin)
        if epilogue.is_heavy:
            epilogue.prefetch(work.config)
        with kernel.lds.scope():
            accumulator = self.emit(product)
        work.finish(product, epilogue, accumulator)
