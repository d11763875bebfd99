"""Hopper's persistent loop, with specialized warps.

One warpgroup only copies, tile after tile, into a ring of LDS stages. Teams of others take the
tiles in turn, so that one runs its epilogue while the next multiplies, and the ring never drains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from mlir.dialects import nvvm

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.memory import LINE_BYTES
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.intrinsics import nvidia
from rockfuse.lowering.emit.lds import Lds
from rockfuse.lowering.emit.mbarriers import Mbarriers
from rockfuse.lowering.emit.values import constant
from rockfuse.lowering.kernels.gemm.main_loop import GemmLoop
from rockfuse.lowering.kernels.gemm.main_loops.wgmma import Wgmma
from rockfuse.lowering.kernels.gemm.warpgroup import (
    Warpgroup,
    has_whole_lines,
    operands,
)
from rockfuse.lowering.kernels.gemm.work import Work
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import Usage
from rockfuse.tiling.persistence import Rings, room_for_rings, stride_of
from rockfuse_dialects import attributes, index, sizes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Size
from rockfuse_dialects.transforms import Coordinates

_WARPGROUP = 128
# A tile's rows and columns, the warpgroups of a team, and the teams.
_SHAPES = (
    *((m, n, 1, 2) for m, n in ((128, 128), (64, 256), (256, 64))),
    *((m, n, 1, 3) for m, n in ((128, 64), (64, 128))),
    *((m, n, 2, 1) for m, n in ((128, 128), (128, 192), (128, 256), (256, 128))),
    *((m, n, 3, 1) for m, n in ((192, 128), (192, 192))),
    (128, 64, 2, 2),
)
# A lane's registers in the producer and in a consumer, by the warpgroups of consumers.
_REGISTERS = {2: (88, 208), 3: (80, 144), 4: (64, 104)}
# For the statistics of each warpgroup of a team.
_SCRATCH_BYTES = 16 << 10


class PingPong(GemmLoop):
    name, min_waves_per_simd = "ping_pong", 1

    def applies(self, instruction: Instruction) -> bool:
        return instruction.reads_lds

    def configs(self, chip: Chip, instruction: Instruction) -> Iterator[GemmConfig]:
        block_k = LINE_BYTES // instruction.element_bytes
        for block_m, block_n, waves_m, teams in _SHAPES:
            stages = room_for_rings(chip) // (block_m + block_n)
            yield GemmConfig(block_m, block_n, block_k, waves_m, 1, stages, teams=teams)

    def threads(self, config: GemmConfig, instruction: Instruction) -> int:
        return config.threads(instruction) * config.teams + _WARPGROUP

    def suits(self, problem: GemmProblem, config: GemmConfig, instruction: Instruction) -> bool:
        is_plain = problem.may_persist and problem.plain_loads
        return is_plain and has_whole_lines(problem, config, instruction)

    def usage(self, config: GemmConfig, chip: Chip, instruction: Instruction) -> Usage:
        waves = self.threads(config, instruction) // chip.wave_size
        registers = chip.registers_per_simd_lane * chip.simds_per_unit // waves
        return replace(
            Wgmma().usage(config, chip, instruction),
            waves=waves,
            registers=registers,
            is_persistent=True,
        )

    def workgroups(self, body: Body, grid: list[Size], chip: Chip) -> list[Size]:
        return [sizes.minimum(sizes.product(grid), _stride(body, grid, chip))]

    def run(self, work: Work) -> None:
        kernel, pipeline = work.kernel, _Pipeline(work)
        kernel.barrier()
        role = nvidia.from_first_lane(kernel.emit(kernel.thread // _WARPGROUP))
        consumers = kernel.threads // _WARPGROUP - 1
        fewer, more = _REGISTERS[consumers]

        def produce() -> None:
            nvvm.SetMaxRegisterOp(fewer, nvvm.SetMaxRegisterAction.decrease)
            pipeline.produce()

        def consume() -> None:
            nvvm.SetMaxRegisterOp(more, nvvm.SetMaxRegisterAction.increase)
            pipeline.consume(kernel.as_index(role, consumers) // work.config.waves_m)

        kernel.branch(role.equals(consumers), produce, consume)


def _stride(body: Body, grid: list[Size], chip: Chip) -> int:
    phases = len(attributes.get(body.gemm, "k_limits", [0]))
    return stride_of(sizes.product(grid), grid[-1], chip.compute_units, phases)


class _Pipeline:
    """The steps of all of a workgroup's tiles are numbered through, and pick the stages."""

    def __init__(self, work: Work) -> None:
        self._work, self._kernel = work, (kernel := work.kernel)
        config, columns = work.config, work.grid[-1]
        self._tiles = sizes.product(work.grid)
        self._stride = _stride(work.body, work.grid, kernel.chip)
        self._turns = (self._tiles - 1 - kernel.workgroup) // self._stride + 1

        self._scratch_bytes = _SCRATCH_BYTES * config.waves_m * bool(work.body.reductions)
        in_one_column = isinstance(columns, int) and self._stride % columns == 0
        in_one_column &= work.plan.order[-1] == 2
        room = room_for_rings(kernel.chip, config.teams * self._scratch_bytes)
        same_b = in_one_column and work.body.space[0] == 1
        self._rings = rings = Rings.of(config, work.most_steps, room, same_b=same_b)
        self._a_bytes, self._b_bytes = config.block_m * LINE_BYTES, config.block_n * LINE_BYTES
        sizes_in_lds = rings.a * self._a_bytes, rings.b * self._b_bytes
        self._starts = tuple(map(kernel.lds.allocate, sizes_in_lds))
        self._scratch = kernel.lds.allocate(config.teams * self._scratch_bytes)

        self._team_threads = config.waves_m * _WARPGROUP
        waves = self._team_threads // kernel.chip.wave_size
        self._full = Mbarriers(kernel, rings.a, _WARPGROUP)
        self._empty = Mbarriers(kernel, rings.a, waves)
        # A team waits for its turn, or it might take a stage of the lap before for its own.
        self._turn = Mbarriers(kernel, config.teams, waves)

    def produce(self) -> None:
        with self._kernel.team(_WARPGROUP, index.ZERO, self._kernel.lds):
            self._for_each_tile(self._copy)
        # A thread's copies must not outlive it.
        nvvm.CpAsyncCommitGroupOp()
        nvvm.CpAsyncWaitGroupOp(0)

    def consume(self, team: Index) -> None:
        kernel, teams = self._kernel, self._work.config.teams

        def take(turn: Index, first: Index, origin: Coordinates) -> None:
            with kernel.when(kernel.test([turn % teams - team, team - turn % teams])):
                self._compute(turn, first, origin, team)

        with kernel.team(self._team_threads, team, kernel.lds):
            self._for_each_tile(take)

    def _for_each_tile(self, visit: Callable[[Index, Index, Coordinates], None]) -> None:
        """With its turn, the number of its first step, and its origin."""
        kernel = self._kernel
        with kernel.loop(self._turns, [constant(0, "i32")]) as loop:
            origin, (passed,) = self._origin(loop.step), loop.carried
            visit(loop.step, kernel.as_index(passed, 1 << 30), origin)
            # Two laps make one period of the barriers.
            steps = kernel.emit(self._work.product(origin).steps, "i32")
            period = 2 * self._rings.a
            loop.carried = [kernel.emit(kernel.as_index(passed + steps, 1 << 31) % period)]

    def _origin(self, turn: Index) -> Coordinates:
        place = turn * self._stride + self._kernel.workgroup
        number = self._kernel.emit(
            self._tiles - 1 - place if self._work.body.descends else place, "i32"
        )
        return self._work.origin(self._kernel.as_index(number, self._tiles))

    def _stages(self, use: Index, step: Index) -> tuple[Index, Index]:
        of_b = step if self._rings.resident else use % self._rings.b
        return use % self._rings.a * self._a_bytes, of_b * self._b_bytes

    def _copy(self, turn: Index, first: Index, origin: Coordinates) -> None:
        kernel, product = self._kernel, self._work.product(origin)
        a, b = operands(product, *self._starts)
        with kernel.loop(product.steps) as loop:
            step, use = loop.step, first + loop.step
            stage_a, stage_b = self._stages(use, step)
            needs_b = kernel.test([0 - turn]) if self._rings.resident else None
            self._empty.wait(use - self._rings.a)
            a.copy(step, stage_a)
            with kernel.when(needs_b):
                b.copy(step, stage_b)
            if a.lands_ready and b.lands_ready:
                self._full.arrive_after_copies(use)
            else:
                nvvm.CpAsyncCommitGroupOp()
                nvvm.CpAsyncWaitGroupOp(0)
                a.run_prologue(step, stage_a)
                with kernel.when(needs_b):
                    b.run_prologue(step, stage_b)
                self._full.arrive(use)

    def _compute(self, turn: Index, first: Index, origin: Coordinates, team: Index) -> None:
        kernel, work, teams = self._kernel, self._work, self._work.config.teams
        product, epilogue = work.product(origin), work.epilogue(origin)
        epilogue.prefetch(work.config)
        warpgroup = Warpgroup(product, *operands(product, *self._starts))
        if teams > 1:
            self._turn.wait(turn - 1)
        with kernel.loop(product.steps, warpgroup.zeros()) as loop:
            use = first + loop.step
            self._full.wait(use)
            nvvm.FenceProxyOp(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
            loop.carried = warpgroup.multiply(*self._stages(use, loop.step), loop.carried)
            nvvm.WgmmaWaitGroupSyncOp(1)
            self._empty.arrive_as_wave(use - 1, loop.step - 1)
        if teams > 1:
            self._turn.arrive_as_wave(turn)
        nvvm.WgmmaWaitGroupSyncOp(0)
        self._empty.arrive_as_wave(first + product.steps - 1, product.steps - 1)
        accumulator = warpgroup.for_epilogue(loop.carried)
        scratch = Lds(kernel, team * self._scratch_bytes + self._scratch)
        with kernel.team(kernel.threads, team, scratch):
            work.finish(product, epilogue, accumulator)
        assert scratch.nbytes <= self._scratch_bytes
