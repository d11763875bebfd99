"""A workgroup's LDS, which is handed out in scopes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import llvm

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.emit import memory
from rockfuse.lowering.emit.builder import Builder
from rockfuse.lowering.emit.values import Value
from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import round_up

# The one array that all blocks lie in.
SYMBOL = "lds"


class Lds:
    """Offsets are in bytes. `nbytes` is the most that was ever in use at once.

    A team of waves counts them from a `start` of its own.
    """

    def __init__(self, builder: Builder, start: Index = index.ZERO) -> None:
        self._builder, self._start, self._top, self.nbytes = builder, start, 0, 0

    def allocate(self, nbytes: int) -> int:
        """The offset of a block that lasts until the enclosing scope ends, or else the kernel."""
        start = round_up(self._top, ACCESS_BYTES)
        self._top = start + nbytes
        self.nbytes = max(self.nbytes, self._top)
        return start

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Frees its blocks at the end. A barrier must part their last use from the next owner's."""
        top = self._top
        yield
        self._top = top

    def pointer(self, offset: Index) -> ir.Value:
        base = llvm.AddressOfOp(memory.pointer_type(memory.LDS), SYMBOL).result
        return memory.advance(base, self._builder.emit(offset + self._start, "i32"))

    def load(self, offset: Index, element: str, width: int) -> Value:
        return memory.load(self.pointer(offset), element, width)

    def store(self, value: Value, offset: Index) -> None:
        memory.store(value, self.pointer(offset))
