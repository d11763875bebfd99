"""What a main loop is given."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.tiled_mma import TiledMma
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles import GlobalTile
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects.index import Index


@dataclass(frozen=True)
class BlockProduct:
    """The rows of a and b that one workgroup multiplies, over `k` values.

    The epilogue can store `run_length` neighbours along n at once.
    """

    kernel: KernelBuilder
    a: GlobalTile
    b: GlobalTile
    k: Index
    config: GemmConfig
    precision: str
    run_length: int

    @property
    def instruction(self) -> Instruction:
        return self.config.instruction(self.kernel.chip, self.precision)

    @property
    def steps(self) -> Index:
        return (self.k + (self.config.block_k - 1)) // self.config.block_k

    @cached_property
    def tiled(self) -> TiledMma:
        config = self.config
        return TiledMma(
            self.instruction, config.block_m, config.block_n, config.waves_m, config.waves_n
        )
