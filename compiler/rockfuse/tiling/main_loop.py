"""What a GEMM's main loop tells the cost model about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse_dialects.sizes import ceil_div

# More waves on a SIMD than this hide no more latency.
_USEFUL_WAVES = 8


@dataclass(frozen=True)
class Usage:
    """What a workgroup takes. `registers` is an estimate for one lane; the rest is for one step."""

    instruction: Instruction
    waves: int
    registers: int
    stage_bytes: int
    lds_read_bytes: float
    # Whether it has a compute unit to itself, and takes one tile after another.
    is_persistent: bool = False

    def occupancy(self, chip: Chip, stages: int) -> int:
        """How many such workgroups fit on a compute unit at once."""
        per_simd = min(chip.registers_per_simd_lane // self.registers, _USEFUL_WAVES)
        by_lds = chip.lds_per_unit // (stages * self.stage_bytes)
        return min(per_simd * chip.simds_per_unit // self.waves, by_lds)


class MainLoopModel(ABC):
    name: str
    # With one, nothing runs while a wave waits, unless its instructions are asynchronous.
    min_waves_per_simd: int
    # How many times as fast a step is as the plain loop's. At most what somebody has measured.
    speedup = 1.0

    @abstractmethod
    def applies(self, instruction: Instruction) -> bool: ...

    @abstractmethod
    def configs(self, chip: Chip, instruction: Instruction) -> Iterator[GemmConfig]:
        """All that it can emit. Those that the chip has no room for are dropped later."""

    @abstractmethod
    def usage(self, config: GemmConfig, chip: Chip, instruction: Instruction) -> Usage: ...

    def threads(self, config: GemmConfig, instruction: Instruction) -> int:
        return config.threads(instruction)

    def suits(self, problem: GemmProblem, config: GemmConfig, instruction: Instruction) -> bool:
        return True

    def competing_instructions(
        self, problem: GemmProblem, config: GemmConfig, usage: Usage
    ) -> float:
        """Those of one wave's step whose issue takes time from the matrix unit."""
        return 0


def tile_count(problem: GemmProblem, config: GemmConfig) -> int:
    blocks = ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)
    return problem.batches * blocks
