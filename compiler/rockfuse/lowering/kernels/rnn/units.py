"""Which samples and units a workgroup has, and which of those each thread has."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from rockfuse.lowering.analysis.access import Guards, ThreadTile
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.tiling.recurrence import RnnConfig, RnnProblem
from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div


@dataclass(frozen=True)
class Run:
    """Neighbouring units of one sample, within the workgroup. Spare threads fail `owned`."""

    thread_tile: ThreadTile
    sample: Index
    unit: Index
    owned: Guards


@dataclass(frozen=True)
class Workgroup:
    kernel: KernelBuilder
    problem: RnnProblem
    config: RnnConfig

    @cached_property
    def _digits(self) -> tuple[Index, ...]:
        blocks = ceil_div(self.problem.batch, self.config.block_b)
        return index.delinearize(
            self.kernel.workgroup, (blocks, self.problem.directions, self.config.slices)
        )

    @property
    def first_sample(self) -> Index:
        return self._digits[0] * self.config.block_b

    @property
    def direction(self) -> Index:
        return self._digits[1]

    @property
    def slice(self) -> Index:
        return self._digits[2]

    def first_unit(self, width: int) -> Index:
        return self.slice * self.config.units(width)

    def runs(self, width: int) -> list[Run]:
        """A thread's vector over a tensor of this width is these, one after another."""
        config, length = self.config, self.config.run(width)
        per_sample = config.units(width) // length
        count, found = config.block_b * per_sample, []
        for turn in range(config.per_thread(width) // length):
            number = self.kernel.thread + turn * config.threads
            sample, place = index.delinearize(number % count, (config.block_b, per_sample))
            owned = tuple(it for it in [count - 1 - number] if it.low < 0)
            found.append(Run(ThreadTile((length,)), sample, place * length, owned))
        return found
