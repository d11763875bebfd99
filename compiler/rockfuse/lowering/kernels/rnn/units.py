"""Which samples and units a workgroup has, and which of those each thread has."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from rockfuse.hardware.layouts import Digit, Layout
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.emit.values import Value
from rockfuse.tiling.recurrence import RnnConfig, RnnProblem
from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div


@dataclass(frozen=True)
class Workgroup:
    kernel: KernelBuilder
    problem: RnnProblem
    config: RnnConfig
    # Which of an interleaved workgroup's two blocks of samples is meant.
    half: int = 0

    @cached_property
    def _digits(self) -> tuple[Index, ...]:
        blocks = ceil_div(self.problem.batch, self.config.blocks * self.config.block_b)
        return index.delinearize(
            self.kernel.workgroup, (blocks, self.problem.directions, self.config.slices)
        )

    @property
    def first_sample(self) -> Index:
        return (self._digits[0] * self.config.blocks + self.half) * self.config.block_b

    @property
    def direction(self) -> Index:
        return self._digits[1]

    @property
    def slice(self) -> Index:
        return self._digits[2]

    @property
    def team(self) -> Index:
        return self.slice // self.config.split_k

    @property
    def part_of_k(self) -> Index:
        return self.slice % self.config.split_k

    @property
    def block(self) -> Index:
        """A number for its samples and its direction, which all their slices share."""
        return self.kernel.workgroup // self.config.slices

    def first_unit(self, width: int) -> Index:
        return self.slice * self.config.units(width)

    def layout(self, width: int) -> Layout:
        """(sample, unit), for one gate of a tensor of this width."""
        config, units, run = self.config, self.config.units(width), self.config.run(width)
        runs = (Digit(0, config.block_b), Digit(1, units // run, run))
        return Layout((config.block_b, units), runs, (Digit(1, run),), dealt_to=config.threads)

    def tile(self, gate: Value, width: int) -> Tile:
        """The cell computes on all of a thread's fragments as one vector."""
        return Tile.of_vector(self.kernel, self.layout(width), gate)
