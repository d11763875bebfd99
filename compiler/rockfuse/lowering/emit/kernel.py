"""A kernel that is being emitted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.emit.builder import Builder
from rockfuse.lowering.emit.intrinsics import intrinsics_for
from rockfuse.lowering.emit.lds import Lds
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.values import Value
from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Size


class KernelBuilder(Builder):
    """A builder that also knows the chip, the workgroup's threads and its LDS."""

    thread: Index
    workgroup: Index
    # The number of the launch, for a kernel that is launched once for each step.
    round: Index

    def __init__(self, entry: ir.Block, chip: Chip, threads: int) -> None:
        super().__init__(entry)
        self.chip, self.threads = chip, threads
        self.intrinsics, self.lds = intrinsics_for(chip), Lds(self)
        self._team: Index | None = None

    @contextmanager
    def team(self, threads: int, number: Index, lds: Lds) -> Iterator[None]:
        """Each so many threads act as a workgroup of their own, with a barrier of that number."""
        whole = self.threads, self.thread, self.lds, self._team
        thread = self.as_index(self.emit(self.thread % threads), threads, per_lane=True)
        self.threads, self.thread, self.lds, self._team = threads, thread, lds, number
        yield
        self.threads, self.thread, self.lds, self._team = whole

    def digits_of_workgroup(self, grid: Sequence[Size]) -> list[Index]:
        return self.digits_of(self.workgroup, grid)

    def digits_of(self, number: Index, grid: Sequence[Size]) -> list[Index]:
        """An open digit becomes a variable, whose range is tighter than that of a quotient."""
        pairs = zip(index.delinearize(number, grid), grid, strict=True)
        return [
            self.as_index(self.emit(digit, "i32"), count) if digit.is_open else digit
            for digit, count in pairs
        ]

    def load(self, buffer: Buffer, access: Access, width: int) -> Value:
        """One instruction's worth of global memory, or zeros where a guard fails."""
        return self.intrinsics.load(self, buffer, access, width)

    def store(self, buffer: Buffer, access: Access, value: Value) -> None:
        self.intrinsics.store(self, buffer, access, value)

    def barrier(self, *, lds_only: bool = True) -> None:
        """Orders the workgroup's accesses."""
        if self._team is None:
            self.intrinsics.barrier(lds_only)
        else:
            self.intrinsics.team_barrier(self.emit(self._team), self.threads)
