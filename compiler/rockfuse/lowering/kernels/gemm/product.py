"""What a main loop is given: the rows of a and b that one workgroup multiplies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mlir import ir

from rockfuse.hardware.chips import Instruction
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Guards, ThreadTile
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.values import Value
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.transforms import Coordinates


@dataclass(frozen=True)
class Operand:
    """The rows of a or b that one workgroup multiplies."""

    kernel: KernelBuilder
    buffers: Mapping[ir.Value, Buffer]
    value: ir.Value
    batch: Index
    first_row: Index
    rows: int
    depth: Index

    def place(self, row: Index, k: Index) -> tuple[Coordinates, Guards, Guards]:
        """Coordinates, the guard past which they are zero, and the one past which none cares."""
        at = (self.batch, self.first_row + row, k)
        ended = [index.simplify_guard(guard) for guard in [self.depth - 1 - k] if guard.low < 0]
        return at, tuple(ended), access.inside(at[:2], shape_of(self.value)[:2])

    def read(self, row: Index, k: Index, thread_tile: ThreadTile) -> Value:
        at, ended, unused = self.place(row, k)
        values = Tensors(self.kernel, self.buffers, thread_tile).read(
            self.value, at, 0.0, ended, unused
        )
        return values.astype(attributes.element_of(self.value))


@dataclass(frozen=True)
class BlockProduct:
    """What a back end's main loop is given. It should deliver runs of `run_length` along n."""

    kernel: KernelBuilder
    a: Operand
    b: Operand
    steps: Index
    config: GemmConfig
    precision: str
    run_length: int

    @property
    def instruction(self) -> Instruction:
        return self.kernel.chip.instructions[self.precision]


@dataclass(frozen=True)
class Sums:
    """Some of a thread's results, with their place in the workgroup's tile."""

    thread_tile: ThreadTile
    m: Index
    n: Index
    values: Value
