"""What a pipelined main loop asks of an operand."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rockfuse.hardware.layouts import Layout
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.hardware.tiled_mma import ColumnOrder
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.tiles import GlobalTile, Place
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.index import Index

# Emits one memory instruction or two, with the arithmetic that they need.
Task = Callable[[], None]


class Load(partial[None]):
    """A task that loads into registers. It may wait until all the step's writes are done."""


@dataclass(frozen=True)
class Operand:
    """a, or else b with the order of its rows. `layout` is that of its fragments."""

    product: BlockProduct
    source: GlobalTile
    layout: Layout
    order: ColumnOrder | None = None

    @property
    def rows(self) -> int:
        return self.layout.shape[0]

    @property
    def is_plain(self) -> bool:
        """Whether 16-byte loads bring it just as the matrix instruction takes it."""
        instruction, tensor = self.product.instruction, self.source.tensor
        is_wide = contiguity(tensor).vector_width * instruction.element_bytes == ACCESS_BYTES
        return is_wide and bool(self.source.buffer) and element_of(tensor) == instruction.element

    def at(self, step: Index) -> GlobalTile:
        return self.source.window(step * self.product.config.block_k)


class Feed(ABC):
    """Step n's tile lies in stage n of LDS, counted around the config's stages.

    A loop fills steps past the last one too. They load nothing, and nothing multiplies them.
    """

    def __init__(self, operand: Operand) -> None:
        self.operand, self.kernel = operand, operand.product.kernel
        # What is on its way to LDS in registers, which the loop has to carry.
        self.in_flight: list[Value] = []

    def start(self) -> None:  # noqa: B027
        """What comes before the first `fill`."""

    @abstractmethod
    def fill(self, step: Index) -> list[Task]:
        """Puts a step's tile in LDS. Steps are filled in order."""

    @abstractmethod
    def read(self, step: Index, k: int, place: Place) -> Value:
        """One fragment of the slab that starts at `k`."""
