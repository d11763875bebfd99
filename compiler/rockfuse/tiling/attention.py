"""The tiles of an attention kernel: which fit a chip, and which a cost model expects most of.

All three directions have one form. A workgroup holds a block of rows, and streams the other side's
past them. Each step compares the two over the heads' widths, which gives a tile of scores, and then
adds the streamed rows up with weights that follow from the scores.

| direction | holds | streams | adds up |
| --- | --- | --- | --- |
| forward | queries | keys, values | values |
| query | queries, output gradients | keys, values | keys |
| key_value | keys, values | queries, output gradients | both |
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, get_args

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.layouts import count
from rockfuse.hardware.memory import ACCESS_BYTES, Pitch
from rockfuse_dialects.attention import Direction
from rockfuse_dialects.hints import Positive
from rockfuse_dialects.sizes import ceil_div, round_up

Place = Literal["registers", "lds", "global"]

# wgmma reads panels of so many columns, each row a line of its 128-byte swizzle.
PANEL = 64
# Slabs of K in one turn of a loop over them.
UNROLLED_SLABS = 4

_MAX_REGISTERS, _MAX_COLUMNS = 256, 256
# What a lane keeps beside its tiles: addresses, row statistics and operands on their way.
_OTHER_REGISTERS = {True: 30, False: 36}
# How many times as long the cache takes for fragments, whose lanes each read another line.
_SCATTERED = 4
# AMD's loads return in order, so a wait for such fragments ends the prefetch too. An estimate.
_DRAINED = 1.1
# The rest were fitted to 100 configs on an H100, and rounded.
# Bytes per clock and compute unit.
_LDS_RATE, _CACHE_RATE = 128, 48
# Issue slots of the vector unit: for a score, and for all else in a thread's step.
_SLOTS_PER_SCORE, _SLOTS_PER_STEP = 16, 100
# Clocks in which a workgroup only waits: in each step, and for its first loads and last stores.
_STEP_LATENCY, _END_LATENCY = 400, 3500
# How far a workgroup's own waves fall out of step, and the norm that stands for a maximum.
_WAVES_OVERLAP, _SHARPNESS = 0.25, 2.5


@dataclass(frozen=True)
class AttentionProblem:
    """`heads` matrices of `rows` are held, and past each of them go `streamed` rows."""

    direction: Direction
    precision: str
    heads: int
    rows: int
    streamed: int
    width: int
    value_width: int
    # No call streams more.
    longest: int
    causal: bool = False
    # Whether each score reads a mask or hashes one.
    masked: bool = False

    @property
    def compared(self) -> tuple[int, ...]:
        """The widths over which held and streamed rows are multiplied."""
        return (self.width,) if self.direction == "forward" else (self.width, self.value_width)

    @property
    def summed(self) -> tuple[int, ...]:
        """The widths of the results."""
        if self.direction == "key_value":
            return self.width, self.value_width
        return (self.value_width if self.direction == "forward" else self.width,)


@dataclass(frozen=True)
class AttentionConfig:
    """A step's scores are `rows` by `columns`. Each of the `waves` has rows of its own.

    With wgmma, a wave here is a warpgroup.
    """

    rows: Positive
    columns: Positive
    waves: Positive
    # So many workgroups form the same scores, and each a slice of the results' width.
    slices: Positive = 1
    # Where the held rows stay. From global memory, each step loads them again.
    held: Place = "registers"
    # Whether streamed rows are compared out of LDS, or straight from global memory.
    staged: bool = True
    stages: Positive = 1

    def threads(self, instruction: Instruction) -> int:
        return self.waves * instruction.c.thread_count

    def slice_width(self, width: int, instruction: Instruction) -> int:
        whole_panels = instruction.reads_lds and self.slices > 1
        return round_up(ceil_div(width, self.slices), PANEL if whole_panels else instruction.n)


@dataclass(frozen=True)
class Usage:
    """Of one workgroup. `registers` is an estimate for one lane, and `lds_bytes` a bound."""

    registers: int
    lds_bytes: int


def slab_width(width: int, instruction: Instruction) -> int:
    """What a comparison runs over, with its padding of zeros."""
    return round_up(width, instruction.slab_k)


@cache
def ranked(problem: AttentionProblem, chip: Chip) -> list[AttentionConfig]:
    """The configs that fit, the fastest first."""
    fitting = [config for config in _configs(problem, chip) if occupancy(problem, config, chip)]
    return sorted(fitting, key=lambda config: _clocks(problem, config, chip))


def workgroups(problem: AttentionProblem, config: AttentionConfig) -> int:
    return problem.heads * ceil_div(problem.rows, config.rows) * config.slices


def occupancy(problem: AttentionProblem, config: AttentionConfig, chip: Chip) -> int:
    """How many workgroups fit on a compute unit at once."""
    used, instruction = usage(problem, config, chip), chip.instructions[problem.precision]
    if used.registers > _MAX_REGISTERS or used.lds_bytes > chip.lds_per_workgroup:
        return 0
    registers = round_up(used.registers, chip.register_granule)
    per_simd = min(chip.registers_per_simd_lane // registers, chip.max_waves_per_simd)
    waves = config.threads(instruction) // chip.wave_size
    return min(per_simd * chip.simds_per_unit // waves, chip.lds_per_unit // used.lds_bytes)


def usage(problem: AttentionProblem, config: AttentionConfig, chip: Chip) -> Usage:
    one = chip.instructions[problem.precision]
    threads, size = config.threads(one), one.element_bytes
    compared = [slab_width(width, one) for width in problem.compared]
    summed = [config.slice_width(width, one) for width in problem.summed]

    scores = config.rows * config.columns // threads
    registers = config.rows * sum(summed) // threads + _OTHER_REGISTERS[one.reads_lds]
    registers += scores * (len(compared) + problem.masked)
    if problem.direction == "key_value":  # each column's statistics
        registers += config.columns * one.c.width // one.lane_rows // one.n + scores // 2 * (
            scores > 32
        )
    if config.held == "registers":
        copies = one.a.copies if one.a else 1
        registers += config.rows * sum(compared) * size * copies // 4 // threads
    statistics = 2 * 4 * 4 * config.columns * (problem.direction == "key_value")

    if one.reads_lds:
        # Rows that are both compared and added up lie in LDS once.
        sliced = [config.slices * width for width in summed] + [0]
        widths = list(map(max, compared, sliced))
        widths = compared + summed if problem.direction == "forward" else widths
        slots = min(config.stages, ceil_div(problem.longest, config.columns))
        lds = slots * config.columns * sum(round_up(width, PANEL) for width in widths)
        lds += config.rows * sum(round_up(width, PANEL) for width in compared)
        return Usage(registers, lds * size + statistics)

    tiles = [(width, config.columns) for width in summed]
    tiles += [(config.columns, width) for width in compared if config.staged]
    fetched = sum(
        ceil_div(rows * columns * size, threads * ACCESS_BYTES) for rows, columns in tiles
    )
    registers += fetched * ACCESS_BYTES // 4
    fragment = one.fragment_k * (4 if one.family == "fma" else size) // 4
    registers += fragment * (config.rows // config.waves // one.m + 2)
    tiles += [(config.rows, width) for width in compared if config.held == "lds"]
    tiles += [(config.rows, config.columns)] * len(summed) * (not one.is_matrix)
    lds = sum(Pitch.most_bytes(rows, columns * size) for rows, columns in tiles)
    return Usage(registers, lds + statistics)


def _configs(problem: AttentionProblem, chip: Chip) -> Iterator[AttentionConfig]:
    one, widest = chip.instructions[problem.precision], max(problem.summed)
    # Beside powers of two, what covers a short length in one step or in two.
    unit = max(one.slab_k, one.n)
    covering = (round_up(ceil_div(problem.longest, steps), unit) for steps in (1, 2))
    choices = sorted(
        n for n in {8, 16, 32, 64, 128, *covering} if n % unit == 0 and n <= _MAX_COLUMNS
    )
    slicings = [n for n in (1, 2, 4, 8) if n == 1 or widest > 32 * n]
    for slices, columns in itertools.product(slicings, choices):
        if one.reads_lds:
            for groups, stages in itertools.product((1, 2, 3), (3, 2)):
                yield AttentionConfig(groups * one.m, columns, groups, slices, "lds", True, stages)
            continue
        # On the vector unit, eight lanes would each keep the same row.
        places = get_args(Place)[not one.is_matrix :]
        for waves, tiles, held, staged in itertools.product(
            (1, 2, 4, 8), (1, 2) if one.is_matrix else (1, 2, 4), places, (True, False)
        ):
            yield AttentionConfig(waves * tiles * one.m, columns, waves, slices, held, staged)


def _clocks(problem: AttentionProblem, config: AttentionConfig, chip: Chip) -> float:
    """A workgroup uses the units one after another, so only other workgroups keep them busy."""
    one, total = chip.instructions[problem.precision], workgroups(problem, config)
    per_unit = ceil_div(total, chip.compute_units)
    together = min(occupancy(problem, config, chip), per_unit)
    simds = config.threads(one) / chip.wave_size / chip.simds_per_unit
    streamed = problem.streamed
    if problem.causal:
        streamed = min(streamed, (streamed + max(config.rows, config.columns)) // 2)
    steps = (
        max(streamed / config.columns, 1) if problem.causal else ceil_div(streamed, config.columns)
    )

    products, vector, lds, cache = (steps * it for it in _step_clocks(problem, config, chip))
    alone = (max(products, lds) + vector / max(simds, 1) ** _WAVES_OVERLAP) / min(simds, 1)
    # Nothing prefetches the fragments that come straight from global memory.
    is_direct = config.held == "global" or not config.staged
    waits = 1 + is_direct * sum(problem.compared) / one.slab_k / UNROLLED_SLABS
    alone += steps * waits * _STEP_LATENCY + _END_LATENCY
    limits = (products, vector, lds, cache, alone / together)
    stalls = _DRAINED if is_direct and chip.vendor == "amd" else 1
    return stalls * per_unit * float(sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS))


def _step_clocks(problem: AttentionProblem, config: AttentionConfig, chip: Chip) -> list[float]:
    """For one step: of the matrix unit, the vector unit, LDS and the cache."""
    one = chip.instructions[problem.precision]
    compared = sum(slab_width(width, one) for width in problem.compared)
    summed = sum(config.slice_width(width, one) for width in problem.summed)
    scores, size = config.rows * config.columns, one.element_bytes
    products = scores * (compared + summed) / one.rate
    slots = scores * _SLOTS_PER_SCORE * (1 + problem.masked)
    slots += config.rows * summed * (problem.direction == "forward")
    slots += config.threads(one) * _SLOTS_PER_STEP
    vector = slots / chip.vector_lanes

    # Each wave reads all the streamed rows. On the vector unit, two lanes share a read.
    def copies(layout: Literal["a", "b"]) -> float:
        operand = getattr(one, layout)
        return 1 if operand is None else operand.copies / (1 if one.is_matrix else 2)

    column_reads = config.waves * config.columns * copies("b")
    lds = cache = float(config.columns * (compared * config.staged + summed))
    lds += column_reads * (compared * config.staged + summed)
    cache += column_reads * compared * _SCATTERED * (not config.staged)
    lds += config.rows * compared * copies("a") * (config.held == "lds")
    cache += config.rows * compared * _SCATTERED * (config.held == "global")
    if one.reads_lds and problem.direction != "forward":
        cache = config.columns * compared
    if count(one.c.threads) < 64 or not one.is_matrix:  # RDNA's WMMA runs on the vector unit too
        products, vector = products + vector, 0
    return [products, vector, lds * size / _LDS_RATE, cache * size / _CACHE_RATE]
