"""What AMD's pipelined main loops share: a step as matrix instructions with tasks between them.

The order is ours, and LLVM's scheduler is kept from changing it. Left alone, it gathers the memory
instructions into blocks during which the matrix unit idles, and reads a fragment only at its use.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.hardware.tiled_mma import ColumnOrder, TiledMma
from rockfuse.lowering.emit.tiles import Accumulator, Tile, places
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.gemm.feeds.feed import Feed, Operand, Task
from rockfuse.lowering.kernels.gemm.main_loops.staged import Staged, for_epilogue
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import Usage
from rockfuse.tiling.timetable import Fragment, Multiply, Timetable
from rockfuse_dialects import index
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div

# A read's latency was measured at 50 to 70 on CDNA4. Other waves' accesses add to that.
_LDS_CYCLES = 96
# With fewer, filling the pipeline costs more than it saves.
_MIN_STEPS = 4
# Addresses in LDS, and all else that a lane keeps.
_OTHER_REGISTERS = 12


class Interleaved(Staged):
    """It moves what the plain loop moves, so the cost model prices both alike but for `speedup`."""

    # For each load of a step: its data, if that passes through registers, and its offset.
    registers_per_load = 5

    def gap(self, loads: int, slots: int, lead: int) -> int:
        """That of the timetable, for a step with so many loads and matrix instructions."""
        return 0

    def timetable(self, config: GemmConfig, chip: Chip, instruction: Instruction) -> Timetable:
        return _timetable(self, config, chip, instruction)

    def usage(self, config: GemmConfig, chip: Chip, instruction: Instruction) -> Usage:
        plain, live = (
            super().usage(config, chip, instruction),
            self.timetable(config, chip, instruction).live_fragments,
        )
        others = live * instruction.fragment_k * instruction.element_bytes // 4 + _OTHER_REGISTERS
        others += self.registers_per_load * _loads(config, instruction)
        accumulators = config.accumulators(instruction)
        registers = (
            max(accumulators, others) if chip.separate_accumulators else accumulators + others
        )
        return Usage(instruction, plain.waves, registers, plain.stage_bytes, plain.lds_read_bytes)

    def suits(self, problem: GemmProblem, config: GemmConfig, instruction: Instruction) -> bool:
        """A load whose value is needed at once would stall the step, each time in its turn."""
        sides = ((config.block_m, problem.a_k_contiguous), (config.block_n, problem.b_k_contiguous))
        return (
            problem.plain_loads
            and problem.k >= _MIN_STEPS * config.block_k
            and all(k_contiguous or rows.bit_count() == 1 for rows, k_contiguous in sides)
        )


def operands(product: BlockProduct, order: ColumnOrder) -> tuple[Operand, Operand]:
    tiled = product.tiled
    return Operand(product, product.a, tiled.a), Operand(product, product.b, tiled.b, order)


class Step:
    """The tasks in each slot of one turn of the loop."""

    def __init__(self, number: Index) -> None:
        self.number = number
        self.slots: defaultdict[int, list[Task]] = defaultdict(list)

    def put(self, slot: int, task: Task) -> None:
        self.slots[slot].append(task)

    def spread(self, start: int, end: int, tasks: Sequence[Task]) -> None:
        for number, task in enumerate(tasks):
            self.put(start + number * max(end - start, 0) // len(tasks), task)


class Pipeline:
    """Reads the fragments and multiplies them. The loop says when LDS is filled and handed over."""

    def __init__(self, product: BlockProduct, table: Timetable, feeds: Sequence[Feed]) -> None:
        self._product, self._table, self._feeds = product, table, feeds
        self._places = [places(product.kernel, feed.operand.layout) for feed in feeds]
        self._sums = list(Accumulator.zeros(product.kernel, product.tiled).fragments)
        for feed in feeds:
            feed.start()

    def fill(self, step: Index) -> list[Task]:
        return [task for feed in self._feeds for task in feed.fill(step)]

    def fill_now(self, step: int) -> None:
        """In the loop's order too: its waits have to suit the loads from before it."""
        for task in self.fill(index.constant(step)):
            self._run(task)

    @contextmanager
    def steps(self) -> Iterator[Step]:
        """The first step's tile must be in LDS."""
        table, kernel = self._table, self._product.kernel
        ahead = [self._read(index.ZERO, fragment) for fragment in table.next_reads]
        state = [self._sums, ahead, *(feed.in_flight for feed in self._feeds)]
        with kernel.loop(self._product.steps, _packed(state)) as loop:
            _unpack(loop.carried, state)
            yield (step := Step(loop.step))
            current, upcoming = (
                dict(zip(table.next_reads, ahead, strict=True)),
                dict[Fragment, Value](),
            )

            def read(into: dict[Fragment, Value], number: Index, fragment: Fragment) -> None:
                into[fragment] = self._read(number, fragment)

            for fragment, slot in table.reads.items():
                step.slots[slot].insert(0, partial(read, current, step.number, fragment))
            for fragment, slot in table.next_reads.items():
                step.put(slot, partial(read, upcoming, step.number + 1, fragment))
            for slot, multiply in enumerate(table.multiplies):
                step.put(slot, partial(self._multiply, multiply, current))
                for task in step.slots[slot]:
                    self._run(task)
            ahead[:] = [upcoming[fragment] for fragment in table.next_reads]
            loop.carried = _packed(state)
        self._sums = list(loop.carried[: len(self._sums)])

    def result(self, order: ColumnOrder) -> Tile:
        return for_epilogue(self._product, order, self._sums)

    def _run(self, task: Task) -> None:
        self._product.kernel.intrinsics.keep_order()
        task()

    def _read(self, step: Index, fragment: Fragment) -> Value:
        k = fragment.slab * self._product.instruction.slab_k
        return self._feeds[fragment.operand].read(
            step, k, self._places[fragment.operand][fragment.number]
        )

    def _multiply(self, multiply: Multiply, fragments: dict[Fragment, Value]) -> None:
        product, (a, b, part) = self._product, multiply
        instruction, at = product.instruction, a.number * product.tiled.tiles_n + b.number
        own = slice(part * instruction.lane_k, (part + 1) * instruction.lane_k)
        self._sums[at] = product.kernel.intrinsics.multiply(
            instruction, fragments[a][own], fragments[b][own], self._sums[at]
        )


@cache
def _timetable(
    loop: Interleaved, config: GemmConfig, chip: Chip, instruction: Instruction
) -> Timetable:
    tiled = TiledMma(instruction, config.block_m, config.block_n, config.waves_m, config.waves_n)
    slots = tiled.tiles_m * tiled.tiles_n * config.block_k // instruction.k
    cycles = instruction.m * instruction.n * instruction.k * chip.simds_per_unit // instruction.rate
    lead = min(ceil_div(_LDS_CYCLES, cycles), slots // 4)
    gap = loop.gap(_loads(config, instruction), slots, lead)
    return Timetable(tiled, config.block_k // instruction.slab_k, lead, gap)


def _loads(config: GemmConfig, instruction: Instruction) -> int:
    """Of one lane in one step."""
    return ceil_div(config.stage_bytes(instruction), config.threads(instruction) * ACCESS_BYTES)


def _packed(state: Sequence[list[Value]]) -> list[Value]:
    """As whole registers. LLVM would take vectors of narrow elements apart at the loop's head."""

    def in_words(value: Value) -> Value:
        size = element_bytes(value.element)
        return value.bitcast("i32") if size < 4 and value.width * size % 4 == 0 else value

    return list(map(in_words, itertools.chain(*state)))


def _unpack(carried: Sequence[Value], state: Sequence[list[Value]]) -> None:
    values = iter(carried)
    for group in state:
        group[:] = [next(values).bitcast(old.element) for old in group]


def mfma_configs(instruction: Instruction, stages: int) -> Iterator[GemmConfig]:
    """Rows of 128 bytes, and the sides of hipBLASLt's and MIOpen's winners on MI300X.

    Those that are no power of two let a grid come closer to a multiple of 304 compute units.
    """
    even, odd = (64, 128, 256), (160, 192, 224)
    for m, n in [*itertools.product(even, even + odd), *itertools.product(odd, even)]:
        for waves in (4, 8) if m * n >= 128 * 256 else (4,):
            grids = [
                (waves_m, waves // waves_m)
                for waves_m in (4, 2, 1)
                if m % (waves_m * instruction.m) == n % (waves // waves_m * instruction.n) == 0
            ]
            for grid in sorted(grids, key=lambda grid: m // grid[0] + n // grid[1])[:1]:
                yield GemmConfig(m, n, 128 // instruction.element_bytes, *grid, stages)
