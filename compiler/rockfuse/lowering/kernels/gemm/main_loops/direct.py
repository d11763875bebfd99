"""CDNA4's main loop: loads straight to LDS, two buffers, and fragments read ahead.

At a step's one barrier, its own tile has been read and the next one has landed. The one after that
is then loaded in its place. An operand with a prologue or narrow runs goes through registers.
"""

from __future__ import annotations

from collections.abc import Iterator

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.tiled_mma import ColumnOrder
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.intrinsics.amd import AmdIntrinsics
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.kernels.gemm.feeds.direct import DirectFeed
from rockfuse.lowering.kernels.gemm.feeds.through_registers import RegisterFeed
from rockfuse.lowering.kernels.gemm.main_loops.interleaved import (
    Interleaved,
    Pipeline,
    mfma_configs,
    operands,
)
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.tiling.configs import GemmConfig

_SLOTS_PER_LOAD = 2


class Direct(Interleaved):
    # What reading fragments ahead gained on MI355, in AMD's gfx950-gluon-tutorials.
    name, speedup, registers_per_load = "direct", 1.18, 2

    def applies(self, instruction: Instruction) -> bool:
        return instruction.family == "mfma"

    def configs(self, chip: Chip, instruction: Instruction) -> Iterator[GemmConfig]:
        if chip.has_direct_loads:
            yield from mfma_configs(instruction, stages=2)

    def gap(self, loads: int, slots: int, lead: int) -> int:
        return min(_SLOTS_PER_LOAD * loads, slots // 2 - lead)

    def emit(self, product: BlockProduct) -> Tile:
        kernel, amd = product.kernel, AmdIntrinsics(product.kernel.chip)
        table = self.timetable(product.config, kernel.chip, product.instruction)
        # Longer runs of a transposed b would leave each read half of the banks.
        reorders = contiguity(product.b.tensor).k_contiguous
        order = ColumnOrder(product.tiled, product.run_length if reorders else 1)
        feeds = [
            (DirectFeed if DirectFeed.takes(operand) else RegisterFeed)(operand)
            for operand in operands(product, order)
        ]

        def hand_over() -> None:
            amd.await_lds_loads()
            kernel.barrier()

        pipeline = Pipeline(product, table, feeds)
        pipeline.fill_now(0)
        hand_over()
        pipeline.fill_now(1)
        with pipeline.steps() as step:
            step.put(table.release, hand_over)
            step.spread(
                table.release, table.arrival + table.lead // 2, pipeline.fill(step.number + 2)
            )
        amd.await_lds_loads()  # LDS may get another use
        return pipeline.result(order)
