"""The configs that a chip has room for, over all main loops, and their order by the cost model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Generic, TypeVar

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.tiling import cost
from rockfuse.tiling.configs import MAX_REGISTERS, GemmConfig, GemmProblem
from rockfuse.tiling.main_loop import MainLoopModel, Usage, tile_count
from rockfuse.tiling.weights import Weights
from rockfuse_dialects.sizes import ceil_div

Loop = TypeVar("Loop", bound=MainLoopModel)

# What the estimate of registers may miss.
_SPARE_REGISTERS = 16
_MAX_PARTIAL_BYTES = 256 << 20
# Of the main loop, in each part of a split.
MIN_STEPS = 2


class ConfigSpace(Generic[Loop]):
    """A compile takes the chip's first instruction for a precision. Tuning adds the others."""

    def __init__(self, chip: Chip, loops: Sequence[Loop]) -> None:
        self.chip, self._loops = chip, loops
        self.usage, self.fitting = cache(self._usage), cache(self._fitting)
        self.loop_of, self._offered = cache(self._loop_of), cache(self._configs)
        self.ranked = lru_cache(1024)(self._ranked)

    def has_room_for(self, config: GemmConfig, precision: str) -> bool:
        """Whether it can run. A stored config may have less occupancy than a search would try."""
        if (whole := replace(config, split_k=1)) not in self._offered(precision, for_tuning=True):
            return False
        return self._fits(whole, precision, min_waves_per_simd=1)

    def candidates(self, problem: GemmProblem, *, for_tuning: bool = False) -> list[GemmConfig]:
        """The unsplit configs that suit the problem."""
        precision = problem.precision
        return [
            config
            for config in self.fitting(precision, for_tuning=for_tuning)
            if self.loop_of(config, precision).suits(
                problem, config, instruction := config.instruction(self.chip, precision)
            )
            and config.accumulators(instruction) <= problem.max_accumulators
        ]

    def splits(self, problem: GemmProblem, *, for_tuning: bool = False) -> list[GemmConfig]:
        """The same with split-K."""
        return [
            replace(config, split_k=splits)
            for config in self.candidates(problem, for_tuning=for_tuning)
            for splits in self._splits(problem, config)
        ]

    def order(self, problem: GemmProblem) -> Callable[[GemmConfig], tuple[float, GemmConfig]]:
        return lambda config: (self.seconds(problem, config), config)

    def seconds(
        self, problem: GemmProblem, config: GemmConfig, weights: Weights | None = None
    ) -> float:
        usage = self.usage(config, problem.precision)
        loop = self.loop_of(config, problem.precision)
        competing = loop.competing_instructions(problem, config, usage)
        weights = weights or cost.weights_for(self.chip, problem.precision)
        return cost.seconds(problem, config, self.chip, usage, competing, loop.speedup, weights)

    def best_seconds(self, problem: GemmProblem, *, split: bool = False) -> float:
        return self.seconds(problem, self.ranked(problem, split=split)[0])

    def _loop_of(self, config: GemmConfig, precision: str) -> Loop:
        loops = self._applying(config.instruction(self.chip, precision))
        return next(loop for loop in loops if config.main_loop in ("", loop.name))

    def _applying(self, instruction: Instruction) -> list[Loop]:
        return [loop for loop in self._loops if loop.applies(instruction)]

    def _usage(self, config: GemmConfig, precision: str) -> Usage:
        instruction = config.instruction(self.chip, precision)
        return self.loop_of(config, precision).usage(config, self.chip, instruction)

    def _configs(self, precision: str, *, for_tuning: bool) -> list[GemmConfig]:
        first, found = self.chip.instructions[precision], []
        for instruction in [first, *(self.chip.other_shapes(precision) if for_tuning else ())]:
            rows = 0 if instruction is first else instruction.m
            for number, loop in enumerate(self._applying(instruction)):
                found += [
                    replace(config, instruction_m=rows, main_loop=loop.name if number else "")
                    for config in loop.configs(self.chip, instruction)
                ]
        return found

    def _fitting(self, precision: str, *, for_tuning: bool) -> list[GemmConfig]:
        return [
            config
            for config in self._offered(precision, for_tuning=for_tuning)
            if self._fits(config, precision, self.loop_of(config, precision).min_waves_per_simd)
        ]

    def _fits(self, config: GemmConfig, precision: str, min_waves_per_simd: int) -> bool:
        chip, usage = self.chip, self.usage(config, precision)
        waves_per_simd = usage.occupancy(chip, config.stages) * usage.waves // chip.simds_per_unit
        return (
            config.stages * usage.stage_bytes <= chip.lds_per_workgroup
            and usage.registers <= MAX_REGISTERS - _SPARE_REGISTERS
            and waves_per_simd >= min_waves_per_simd
        )

    def _ranked(
        self, problem: GemmProblem, *, split: bool = False, for_tuning: bool = False
    ) -> list[GemmConfig]:
        """From the fastest to the slowest; with `split`, those with split-K too."""
        configs = self.candidates(problem, for_tuning=for_tuning)
        configs += self.splits(problem, for_tuning=for_tuning) if split else []
        return sorted(configs, key=self.order(problem))

    def _splits(self, problem: GemmProblem, config: GemmConfig) -> set[int]:
        """The numbers of splits that just fill the chip, each with some steps of its own."""
        steps, results = (
            ceil_div(problem.k, config.block_k),
            problem.batches * problem.m * problem.n,
        )
        limit = min(steps // MIN_STEPS, _MAX_PARTIAL_BYTES // (4 * results))
        fills = {1, 2, self.usage(config, problem.precision).occupancy(self.chip, config.stages)}
        units, tiles = self.chip.compute_units, tile_count(problem, config)
        wanted = {min(units * fill // tiles, limit) for fill in fills}
        return {ceil_div(steps, ceil_div(steps, splits)) for splits in wanted if splits > 1}
