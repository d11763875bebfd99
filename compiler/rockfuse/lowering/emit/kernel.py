"""A kernel that is being emitted."""

from __future__ import annotations

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.emit.builder import Builder
from rockfuse.lowering.emit.intrinsics import intrinsics_for
from rockfuse.lowering.emit.lds import Lds
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.values import Value
from rockfuse_dialects.index import Index


class KernelBuilder(Builder):
    """A builder that also knows the chip, the workgroup's threads and its LDS."""

    thread: Index
    workgroup: Index
    # The number of the launch, for a kernel that is launched once for each step.
    round: Index

    def __init__(self, chip: Chip, threads: int) -> None:
        super().__init__()
        self.chip, self.threads = chip, threads
        self.intrinsics, self.lds = intrinsics_for(chip), Lds(self)

    def load(self, buffer: Buffer, access: Access, width: int) -> Value:
        """One instruction's worth of global memory, or zeros where a guard fails."""
        return self.intrinsics.load(self, buffer, access, width)

    def store(self, buffer: Buffer, access: Access, value: Value) -> None:
        self.intrinsics.store(self, buffer, access, value)

    def barrier(self, *, lds_only: bool = True) -> None:
        """Orders the workgroup's accesses."""
        self.intrinsics.barrier(lds_only)
