"""A GEMM's tiles by their numbers: the operands that each multiplies, and its epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles import GlobalTile, Tile
from rockfuse.lowering.kernels.gemm.blocks import keep_blocks_apart
from rockfuse.lowering.kernels.gemm.epilogue import Epilogue
from rockfuse.lowering.kernels.gemm.plan import GemmPlan
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.launch import Buffers
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Size, ceil_div
from rockfuse_dialects.transforms import Coordinates


@dataclass(frozen=True)
class Work:
    body: Body
    config: GemmConfig
    plan: GemmPlan
    kernel: KernelBuilder
    buffers: Buffers

    @property
    def grid(self) -> list[Size]:
        return self.plan.grid(self.body.space, self.config)

    @property
    def most_steps(self) -> Size:
        assert self.body.gemm is not None
        return ceil_div(shape_of(self.body.gemm.operands[0])[2], self.config.block_k)

    def origin(self, number: Index) -> Coordinates:
        """Where the first result of a tile lies."""
        digits = self.kernel.digits_of(number, self.grid)
        batch, tile_m, tile_n = (digits[self.plan.order.index(axis)] for axis in range(3))
        return batch, tile_m * self.config.block_m, tile_n * self.config.block_n

    def product(self, origin: Coordinates) -> BlockProduct:
        op, (batch, first_m, first_n) = self.body.gemm, origin
        assert op is not None
        k_limits, whole = attributes.get(op, "k_limits"), shape_of(op.operands[0])[2]
        k = index.lookup(k_limits, batch) if k_limits else index.constant(whole)
        a, b = list(op.operands)[:: -1 if self.plan.swapped else 1]
        at = access.axes(self.body.space)
        along_n = at[1 if self.plan.swapped else 2]
        return BlockProduct(
            self.kernel,
            GlobalTile(self.kernel, self.buffers, a, (batch, first_m, index.ZERO), k),
            GlobalTile(self.kernel, self.buffers, b, (batch, first_n, index.ZERO), k),
            k,
            self.config,
            precision=attributes.get(op, "precision"),
            run_length=max(write.width(along_n) for write in self.body.writes(at)),
        )

    def epilogue(self, origin: Coordinates) -> Epilogue:
        return Epilogue(self.body, self.kernel, self.buffers, origin, swapped=self.plan.swapped)

    def finish(self, product: BlockProduct, epilogue: Epilogue, accumulator: Tile) -> None:
        if blocks := attributes.get(self.body.gemm, "blocks"):
            accumulator = keep_blocks_apart(product, accumulator, blocks, swapped=self.plan.swapped)
        epilogue.run(accumulator)
