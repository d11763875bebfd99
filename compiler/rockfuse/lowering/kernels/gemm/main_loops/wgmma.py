"""Hopper's main loop: asynchronous copies into a ring of LDS stages, and wgmma out of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from mlir.dialects import nvvm

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.memory import ACCESS_BYTES, LINE_BYTES
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.kernels.gemm.main_loop import MainLoop
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.lowering.kernels.gemm.warpgroup import (
    Warpgroup,
    has_whole_lines,
    operands,
)
from rockfuse.tiling.configs import MAX_SHALLOW_STAGES, GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import Usage
from rockfuse_dialects import index
from rockfuse_dialects.index import Index

# A copy's address, and all else that a lane keeps.
_REGISTERS_PER_COPY, _OTHER_REGISTERS = 2, 16
# With a unit to itself, a small tile has only its own copies in flight to hide their latency.
_DEEP_BYTES, _MAX_STAGES = 200 << 10, 16
# With more to read, memory's bandwidth is the limit, and larger tiles were faster on an H200.
_MAX_DEEP_PROBLEM_BYTES = 12 << 20
# A larger tile spills in an epilogue: badly with a residual, else enough to lose to `ping_pong`.
_MAX_WITH_EPILOGUE = 192 * 192


class Wgmma(MainLoop):
    name, min_waves_per_simd = "wgmma", 1

    def applies(self, instruction: Instruction) -> bool:
        return instruction.reads_lds

    def configs(self, chip: Chip, instruction: Instruction) -> Iterator[GemmConfig]:
        block_k = LINE_BYTES // instruction.element_bytes
        for block_m, waves_m in ((64, 1), (128, 2), (192, 3), (256, 2), (256, 4)):
            for block_n in (16, 32, 64, 128, 192, 256):
                deepest = min(_DEEP_BYTES // ((block_m + block_n) * LINE_BYTES), _MAX_STAGES)
                for stages in (2, 3, 4, 6, *[deepest] * (deepest > MAX_SHALLOW_STAGES)):
                    yield GemmConfig(block_m, block_n, block_k, waves_m, 1, stages)
        for block_n, stages in itertools.product((128, 256), (2, 3, 4)):
            yield GemmConfig(64, block_n, block_k, 1, 2, stages)

    def suits(self, problem: GemmProblem, config: GemmConfig, instruction: Instruction) -> bool:
        epilogue = problem.epilogue
        if config.is_deep and problem.operand_bytes > _MAX_DEEP_PROBLEM_BYTES:
            return False
        is_long = epilogue.read_bytes or (epilogue.operations and problem.may_persist)
        if is_long and config.block_m * config.block_n > _MAX_WITH_EPILOGUE:
            return False
        return has_whole_lines(problem, config, instruction)

    def usage(self, config: GemmConfig, chip: Chip, instruction: Instruction) -> Usage:
        threads, stage_bytes = config.threads(instruction), config.stage_bytes(instruction)
        registers = config.block_m * config.block_n // threads + _OTHER_REGISTERS
        registers += _REGISTERS_PER_COPY * (stage_bytes // threads // ACCESS_BYTES)
        rows = config.block_m * config.waves_n + config.block_n * config.block_m // instruction.m
        return Usage(
            instruction, threads // chip.wave_size, registers, stage_bytes, rows * LINE_BYTES
        )

    def emit(self, product: BlockProduct) -> Tile:
        kernel, config, steps = product.kernel, product.config, product.steps
        stages = min(config.stages, max(steps.high, 1))
        stage_bytes = config.stage_bytes(product.instruction)
        # A kernel that starts early would else put two workgroups on one unit, and none on others.
        reserved = kernel.chip.lds_per_unit // 2 + LINE_BYTES if config.is_deep else 0
        start = kernel.lds.allocate(max(stages * stage_bytes, reserved))
        a, b = operands(product, start, start + config.block_m * LINE_BYTES)
        # With stages to spare, one step's products may still run while the next step begins.
        lag = int(stages > 3)
        ahead = stages if stages >= steps.high else stages - 1 - lag

        def copy(step: Index) -> None:
            with kernel.when(kernel.test([steps - 1 - step])):
                a.copy(step, step % stages * stage_bytes)
                b.copy(step, step % stages * stage_bytes)
            nvvm.CpAsyncCommitGroupOp()

        warpgroup = Warpgroup(product, a, b)
        unrolled = ahead if ahead < MAX_SHALLOW_STAGES else 1
        for step in range(unrolled):
            copy(index.constant(step))
        if ahead > unrolled:
            with kernel.loop(ahead - unrolled) as filling:
                copy(filling.step + unrolled)
        with kernel.loop(steps, warpgroup.zeros()) as loop:
            nvvm.CpAsyncWaitGroupOp(ahead - 1)
            stage = loop.step % stages * stage_bytes
            for operand in (a, b):
                operand.run_prologue(loop.step, stage)
            nvvm.FenceProxyOp(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
            kernel.barrier()
            loop.carried = warpgroup.multiply(stage, stage, loop.carried)
            if ahead < steps.high:
                copy(loop.step + ahead)
            else:
                nvvm.CpAsyncCommitGroupOp()
            nvvm.WgmmaWaitGroupSyncOp(lag)
        nvvm.WgmmaWaitGroupSyncOp(0)
        return warpgroup.for_epilogue(loop.carried)
