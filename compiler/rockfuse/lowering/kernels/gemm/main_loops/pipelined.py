"""CDNA's main loop: one LDS buffer, loads two steps ahead, and fragments read ahead.

A step reads its last fragments early. Between two barriers, and among the multiplications that
remain, it then writes the next tile over its own, and loads the one after that. Where a barrier
would wait for those loads, they follow the second one.
"""

from __future__ import annotations

from collections.abc import Iterator

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.tiled_mma import ColumnOrder
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.kernels.gemm.feeds.feed import Load
from rockfuse.lowering.kernels.gemm.feeds.through_registers import RegisterFeed
from rockfuse.lowering.kernels.gemm.main_loops.interleaved import (
    Interleaved,
    Pipeline,
    mfma_configs,
    operands,
)
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.tiling.configs import GemmConfig

# MFMAs for each write and the load that follows it. Four waves' loads keep the cache busy so long.
_SLOTS_PER_LOAD = 4


class Pipelined(Interleaved):
    # Composable Kernel's loop of this structure beside its plain one, in MIOpen's times on MI300X.
    name, speedup = "pipelined", 1.09

    def applies(self, instruction: Instruction) -> bool:
        return instruction.family == "mfma"

    def configs(self, chip: Chip, instruction: Instruction) -> Iterator[GemmConfig]:
        if not chip.has_direct_loads:
            yield from mfma_configs(instruction, stages=1)

    def gap(self, loads: int, slots: int, lead: int) -> int:
        return min(_SLOTS_PER_LOAD * loads + lead // 2, slots * 3 // 8)

    def emit(self, product: BlockProduct) -> Tile:
        kernel, order = product.kernel, ColumnOrder(product.tiled, product.run_length)
        table = self.timetable(product.config, kernel.chip, product.instruction)
        pipeline = Pipeline(product, table, list(map(RegisterFeed, operands(product, order))))
        pipeline.fill_now(0)
        kernel.barrier()
        with pipeline.steps() as step:
            tasks = pipeline.fill(step.number + 1)
            late = [
                one for one in tasks if isinstance(one, Load) and kernel.chip.barrier_awaits_loads
            ]
            step.put(table.release, kernel.barrier)
            step.spread(
                table.release,
                table.arrival - table.lead // 4,
                [one for one in tasks if one not in late],
            )
            step.put(table.arrival, kernel.barrier)
            step.spread(table.arrival, len(table.multiplies), late)
        return pipeline.result(order)
