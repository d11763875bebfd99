"""A GEMM as the cost model sees it, and a way to tile it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction

# The most that a lane can address.
MAX_REGISTERS = 256
# With a workgroup for each tile, a ring of more stages has a compute unit to itself, however few
# of them it uses.
MAX_SHALLOW_STAGES = 6


@dataclass(frozen=True)
class EpilogueCost:
    """For each result. It reads a residual, for one."""

    read_bytes: int = 0
    written_bytes: int = 0
    operations: int = 0
    reductions: int = 0


@dataclass(frozen=True)
class GemmProblem:
    """c[g, m, n] = sum over k of a[g, m, k] * b[g, n, k], with c contiguous along n.

    An operand that is not K-contiguous is contiguous along m or n.
    `operand_bytes` is what both take in memory, which for a convolution is less than their size.
    With `plain_loads`, both come 16 bytes at a time and without a prologue.
    A lane may have `max_accumulators`, where the epilogue needs the other registers.
    If it `may_persist`, persistent workgroups may take its tiles.
    """

    batches: int
    m: int
    n: int
    k: int
    precision: str
    result_bytes: int
    operand_bytes: int
    a_k_contiguous: bool = True
    b_k_contiguous: bool = True
    plain_loads: bool = True
    max_accumulators: int = MAX_REGISTERS
    may_persist: bool = False
    epilogue: EpilogueCost = EpilogueCost()


@dataclass(frozen=True, order=True)
class GemmConfig:
    """A workgroup's tile, and its grid of waves (or of warpgroups, where those multiply).

    Tuning databases store these fields, by name and by position. So a new one goes last, with a
    default that means what the results without it meant.
    """

    block_m: int
    block_n: int
    block_k: int
    waves_m: int
    waves_n: int
    stages: int = 1
    split_k: int = 1
    # The rows of the matrix instruction; 0 takes the chip's first.
    instruction_m: int = 0
    # Empty takes the first main loop that applies to the instruction.
    main_loop: str = ""
    # How many such grids of waves a workgroup has, each with tiles of its own.
    teams: int = 1

    @staticmethod
    def stored(fields: Mapping[str, Any]) -> GemmConfig | None:
        """None if it lacks a field that has no default, or has one of a later release."""
        try:
            return GemmConfig(**fields)
        except TypeError:
            return None

    @property
    def is_deep(self) -> bool:
        return self.stages > MAX_SHALLOW_STAGES

    def instruction(self, chip: Chip, precision: str) -> Instruction:
        if not self.instruction_m:
            return chip.instructions[precision]
        return next(one for one in chip.other_shapes(precision) if one.m == self.instruction_m)

    def threads(self, instruction: Instruction) -> int:
        return self.waves_m * self.waves_n * instruction.c.thread_count

    def accumulators(self, instruction: Instruction) -> int:
        return self.block_m * self.block_n // self.threads(instruction)

    def stage_bytes(self, instruction: Instruction) -> int:
        return (self.block_m + self.block_n) * self.block_k * instruction.element_bytes
