"""RDNA's main loop: waves of 64x64, two LDS buffers, and fragments read ahead.

All through a step, the next tile is written to the other buffer, and the one after it is loaded.
So one barrier is enough.
"""

from __future__ import annotations

from collections.abc import Iterator

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.tiled_mma import ColumnOrder
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.kernels.gemm.feeds.through_registers import RegisterFeed, TransposingFeed
from rockfuse.lowering.kernels.gemm.main_loops.interleaved import Interleaved, Pipeline, operands
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.tiling.configs import GemmConfig

# That of rocBLAS's large winners. A smaller one reads LDS more often than gfx11 multiplies.
_WAVE_SIDE = 64
_WAVE_GRIDS = ((2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4))


class DoubleBuffered(Interleaved):
    # Nobody has timed both loops on WMMA. In f32 on an RX 7900 XTX, rocBLAS's is 1.19 times as fast
    # as a plain one; this is the smaller gain of CDNA's.
    name, speedup = "double_buffered", 1.09

    def applies(self, instruction: Instruction) -> bool:
        return instruction.family == "wmma"

    def configs(self, chip: Chip, instruction: Instruction) -> Iterator[GemmConfig]:
        for waves_m, waves_n in _WAVE_GRIDS:
            for row_bytes in (64, 128):
                tile = (waves_m * _WAVE_SIDE, waves_n * _WAVE_SIDE)
                yield GemmConfig(*tile, row_bytes // instruction.element_bytes, waves_m, waves_n, 2)

    def emit(self, product: BlockProduct) -> Tile:
        kernel, order = product.kernel, ColumnOrder(product.tiled, product.run_length)
        table = self.timetable(product.config, kernel.chip, product.instruction)
        feeds = [
            (TransposingFeed if TransposingFeed.takes(operand) else RegisterFeed)(operand)
            for operand in operands(product, order)
        ]
        pipeline = Pipeline(product, table, feeds)
        pipeline.fill_now(0)
        kernel.barrier()
        with pipeline.steps() as step:
            step.spread(1, table.arrival - table.lead // 2, pipeline.fill(step.number + 1))
            step.put(table.arrival, kernel.barrier)
        return pipeline.result(order)
