"""The ways to tile a GEMM that a chip has room for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from rockfuse.hardware.chips import ON_VECTOR_UNIT, Chip, Instruction

PRECISION_BYTES = {"f32": 4, "tf32": 4, "f16": 2, "bf16": 2, "i8": 1}
PRECISION_BYTES |= {key + ON_VECTOR_UNIT: size for key, size in PRECISION_BYTES.items()}
ACCESS_BYTES = 16
MAX_REGISTERS = 256

# wgmma: the waves that issue one together, and the width of a swizzled row of LDS.
WARPGROUP_WAVES = 4
SWIZZLE_BYTES = 128


@dataclass(frozen=True)
class GemmProblem:
    """c[g, m, n] = sum over k of a[g, m, k] * b[g, n, k], with c contiguous along n.

    An operand that is not K-contiguous is contiguous along m or n.
    `operand_bytes` is what both take in memory, which for a convolution is less than their size.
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


@dataclass(frozen=True, order=True)
class GemmConfig:
    """A workgroup's tile, and its grid of waves (or of warpgroups, where those multiply)."""

    block_m: int
    block_n: int
    block_k: int
    waves_m: int
    waves_n: int
    stages: int = 1
    split_k: int = 1

    def threads(self, chip: Chip, precision: str) -> int:
        together = WARPGROUP_WAVES if chip.instructions[precision].family == "wgmma" else 1
        return self.waves_m * self.waves_n * together * chip.wave_size

    def stage_bytes(self, precision: str) -> int:
        return (self.block_m + self.block_n) * self.block_k * PRECISION_BYTES[precision]

    def registers(self, chip: Chip, precision: str) -> int:
        """An estimate per lane: sums, operands on their way to LDS and from it, and addresses."""
        threads, instruction = self.threads(chip, precision), chip.instructions[precision]
        sums = self.block_m * self.block_n // threads
        loads = self.stage_bytes(precision) // threads // ACCESS_BYTES
        if instruction.family == "wgmma":
            return sums + 2 * loads + 16
        lanes = instruction.lanes
        fragments = self.block_m // self.waves_m // lanes.rows
        fragments += self.block_n // self.waves_n // lanes.columns
        fragment = max(ACCESS_BYTES, instruction.lane_depth * PRECISION_BYTES[precision]) // 4
        others = fragments * fragment + 6 * loads + 16
        apart = chip.separate_accumulators and instruction.is_matrix
        return max(sums, others) if apart else sums + others

    def occupancy(self, chip: Chip, precision: str) -> int:
        """How many such workgroups fit on a compute unit at once."""
        waves = self.threads(chip, precision) // chip.wave_size
        per_simd = min(chip.registers_per_simd_lane // self.registers(chip, precision), 8)
        by_lds = chip.lds_per_unit // (self.stages * self.stage_bytes(precision))
        return min(per_simd * chip.simds_per_unit // waves, by_lds)

    def waves_per_simd(self, chip: Chip, precision: str) -> int:
        """With one, nothing would run while a wave waits at a barrier or for LDS."""
        waves = self.threads(chip, precision) // chip.wave_size
        return self.occupancy(chip, precision) * waves // chip.simds_per_unit


def candidates(problem: GemmProblem, chip: Chip) -> list[GemmConfig]:
    """The unsplit configs that suit the problem."""
    configs = fitting(chip, problem.precision)
    if chip.instructions[problem.precision].family != "wgmma":
        return configs
    # A tile that lies across is made of whole swizzled rows.
    unit = (
        SWIZZLE_BYTES // 2
        if not problem.b_k_contiguous and PRECISION_BYTES[problem.precision] == 2
        else 1
    )
    return [config for config in configs if config.block_n // config.waves_n % unit == 0]


@cache
def fitting(chip: Chip, precision: str) -> list[GemmConfig]:
    instruction = chip.instructions[precision]
    shapes = _asynchronous if instruction.family == "wgmma" else _staged
    return [
        config
        for config in shapes(chip, instruction, PRECISION_BYTES[precision])
        if config.stages * config.stage_bytes(precision) <= chip.lds_per_workgroup
        and config.registers(chip, precision) <= MAX_REGISTERS - 16
        and config.waves_per_simd(chip, precision) >= (1 if instruction.family == "wgmma" else 2)
    ]


def _staged(chip: Chip, instruction: Instruction, element_bytes: int) -> Iterator[GemmConfig]:
    sizes, lanes = (16, 32, 64, 128, 256), instruction.lanes
    for block_m, block_n, row_bytes in itertools.product(sizes, sizes, (64, 128, 256)):
        grids = [
            (waves_m, waves_n)
            for waves_m, waves_n in itertools.product((1, 2, 4, 8), repeat=2)
            if block_m % (waves_m * lanes.rows) == block_n % (waves_n * lanes.columns) == 0
        ]
        counts = sorted({m * n for m, n in grids if 64 <= m * n * chip.wave_size <= 256})[-1:]
        if instruction.is_matrix and block_m * block_n >= 128 * 128:
            counts += [it for it in (4, 8) if it not in counts]
        for count in counts:
            # Each wave's tile is as square as it can be, which takes the fewest LDS reads.
            own = (it for it in grids if it[0] * it[1] == count)
            grid = min(own, key=lambda it: (block_m // it[0] + block_n // it[1], -it[0]))
            yield GemmConfig(block_m, block_n, row_bytes // element_bytes, *grid)


def _asynchronous(chip: Chip, instruction: Instruction, element_bytes: int) -> Iterator[GemmConfig]:
    block_k = SWIZZLE_BYTES // element_bytes
    for block_m, waves_m in ((64, 1), (128, 2), (192, 3), (256, 2), (256, 4)):
        for block_n, stages in itertools.product((16, 32, 64, 128, 192, 256), (2, 3, 4, 6)):
            yield GemmConfig(block_m, block_n, block_k, waves_m, 1, stages)
    for block_n, stages in itertools.product((128, 256), (2, 3, 4)):
        yield GemmConfig(64, block_n, block_k, 1, 2, stages)
