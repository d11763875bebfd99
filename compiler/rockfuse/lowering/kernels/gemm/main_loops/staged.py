"""The main loop that stages tiles through registers into one LDS buffer, and prefetches one step.

It serves every instruction whose operands lie in registers, from one FMA to an MFMA.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction, M, N
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.hardware.tiled_mma import ColumnOrder
from rockfuse.lowering.emit.tiles import Accumulator, SharedTile, Tile, mma, to_layout
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.gemm.main_loop import MainLoop
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.gemm.staging import LdsRows, RegisterCopy
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import Usage
from rockfuse_dialects import index
from rockfuse_dialects.index import Index

_BLOCK_SIDES, _ROW_BYTES = (16, 32, 64, 128, 256), (64, 128, 256)
# Rows that one pass of the epilogue takes, and that share its loads of a bias.
_EPILOGUE_ROWS = 4
# Barriers, the branch, and the scalar arithmetic of a step.
_LOOP_INSTRUCTIONS = 16
# A load in flight with its offset and its mask, and all else that a lane keeps.
_REGISTERS_PER_LOAD, _OTHER_REGISTERS = 6, 16


class Staged(MainLoop):
    name, min_waves_per_simd = "staged", 2

    def applies(self, instruction: Instruction) -> bool:
        return not instruction.reads_lds

    def configs(self, chip: Chip, instruction: Instruction) -> Iterator[GemmConfig]:
        for block_m, block_n in itertools.product(_BLOCK_SIDES, repeat=2):
            for row_bytes, grid in itertools.product(
                _ROW_BYTES, _wave_grids(block_m, block_n, chip, instruction)
            ):
                yield GemmConfig(block_m, block_n, row_bytes // instruction.element_bytes, *grid)

    def usage(self, config: GemmConfig, chip: Chip, instruction: Instruction) -> Usage:
        threads, stage_bytes = config.threads(instruction), config.stage_bytes(instruction)
        fragments = config.block_m // config.waves_m // instruction.m
        fragments += config.block_n // config.waves_n // instruction.n

        accumulators = config.block_m * config.block_n // threads
        others = fragments * instruction.fragment_k * instruction.element_bytes // 4
        others += _REGISTERS_PER_LOAD * (stage_bytes // threads // ACCESS_BYTES) + _OTHER_REGISTERS
        apart = chip.separate_accumulators and instruction.is_matrix
        registers = max(accumulators, others) if apart else accumulators + others

        # A lane reads its share of K from each of its rows. On the vector unit, two share a read.
        lane_bytes = config.block_k * instruction.element_bytes * instruction.lane_k / instruction.k
        read_bytes = fragments * lane_bytes * threads / (1 if instruction.is_matrix else 2)
        return Usage(instruction, threads // chip.wave_size, registers, stage_bytes, read_bytes)

    def competing_instructions(
        self, problem: GemmProblem, config: GemmConfig, usage: Usage
    ) -> float:
        if not usage.instruction.is_matrix:
            return 0
        size, threads = usage.instruction.element_bytes, config.threads(usage.instruction)
        count = _LOOP_INSTRUCTIONS + usage.lds_read_bytes / threads / ACCESS_BYTES
        sides = ((config.block_m, problem.a_k_contiguous), (config.block_n, problem.b_k_contiguous))
        for rows, k_contiguous in sides:
            loads = max(rows * config.block_k * size / threads / ACCESS_BYTES, 1)
            # A transposition shuffles each register, and writes a row at a time.
            staging = loads if k_contiguous else 4 * loads + max(ACCESS_BYTES / size - loads, 0)
            count += 2 * loads + staging
        return count

    def emit(self, product: BlockProduct) -> Tile:
        kernel, config, tiled = product.kernel, product.config, product.tiled
        order = ColumnOrder(tiled, product.run_length)
        copy_a = RegisterCopy(product.a, config.block_m, config.block_k, product.instruction)
        copy_b = RegisterCopy(product.b, config.block_n, config.block_k, product.instruction)
        rows_a = LdsRows.k_contiguous(product, tiled.a, copy_a.written)
        rows_b = LdsRows.k_contiguous(product, tiled.b, copy_b.written, order.position)
        shared_a, shared_b = rows_a.tile(), rows_b.tile()

        def fetch(step: Index) -> tuple[Tile, Tile]:
            return copy_a.fetch(step), copy_b.fetch(step)

        def stage(a: Tile, b: Tile) -> None:
            copy_a.stage(a, shared_a)
            copy_b.stage(b, rows_b.tile(order.position))
            kernel.barrier()

        stage(*fetch(index.ZERO))
        accumulator = Accumulator.zeros(kernel, tiled)
        if product.steps.high > 1:
            with kernel.loop(product.steps - 1, accumulator.fragments) as loop:
                upcoming = fetch(loop.step + 1)
                kernel.intrinsics.keep_order()
                carried = accumulator.holding(loop.carried)
                loop.carried = _multiply(product, shared_a, shared_b, carried).fragments
                kernel.barrier()
                stage(*upcoming)
            accumulator = accumulator.holding(loop.carried)
        accumulator = _multiply(product, shared_a, shared_b, accumulator)
        return for_epilogue(product, order, accumulator.fragments)


def for_epilogue(product: BlockProduct, order: ColumnOrder, fragments: Sequence[Value]) -> Tile:
    rows = M(math.gcd(product.tiled.tiles_m, _EPILOGUE_ROWS), product.instruction.m)
    layout = order.c.with_vector(rows, N(order.run_length))
    return to_layout(Tile(product.kernel, order.c, fragments), layout)


def _wave_grids(
    block_m: int, block_n: int, chip: Chip, instruction: Instruction
) -> list[tuple[int, int]]:
    """The most waves up to 256 threads, and for a large tile on the matrix unit both 4 and 8."""
    grids = [
        (waves_m, waves_n)
        for waves_m, waves_n in itertools.product((1, 2, 4, 8), repeat=2)
        if block_m % (waves_m * instruction.m) == block_n % (waves_n * instruction.n) == 0
    ]
    counts = sorted({m * n for m, n in grids if 64 <= m * n * chip.wave_size <= 256})[-1:]
    if instruction.is_matrix and block_m * block_n >= 128 * 128:
        counts += [waves for waves in (4, 8) if waves not in counts]

    def lds_reads(grid: tuple[int, int]) -> tuple[int, int]:
        """The fewest where each wave's tile is square."""
        return block_m // grid[0] + block_n // grid[1], -grid[0]

    return [min(((m, n) for m, n in grids if m * n == waves), key=lds_reads) for waves in counts]


def _multiply(
    product: BlockProduct, a: SharedTile, b: SharedTile, accumulator: Accumulator
) -> Accumulator:
    """Over one step's tiles."""
    tiled, slab_k = product.tiled, product.instruction.slab_k

    def add_slab(number: Index | int, sums: Accumulator) -> Accumulator:
        origin = (0, number * slab_k)
        return mma(a.window(*origin).load(tiled.a), b.window(*origin).load(tiled.b), sums)

    slabs = product.config.block_k // slab_k
    if product.instruction.is_matrix:
        for number in range(slabs):
            accumulator = add_slab(number, accumulator)
        return accumulator
    # One slab is already hundreds of scalar instructions.
    with product.kernel.loop(slabs, accumulator.fragments) as loop:
        loop.carried = add_slab(loop.step, accumulator.holding(loop.carried)).fragments
    return accumulator.holding(loop.carried)
