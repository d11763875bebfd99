"""Feeds whose loads wait in registers for a whole step, before they are written to LDS."""

from __future__ import annotations

import itertools
from functools import partial

from rockfuse.hardware.instructions import ROW, K
from rockfuse.hardware.layouts import Layout, along, count
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.intrinsics.amd import AmdIntrinsics
from rockfuse.lowering.emit.tiles import GlobalTile, Place, as_operand, places
from rockfuse.lowering.emit.values import Value, concat
from rockfuse.lowering.kernels.gemm.feeds.feed import Feed, Load, Operand, Task
from rockfuse.lowering.kernels.gemm.staging import LdsRows, RegisterCopy, RowOrder, in_order
from rockfuse_dialects import index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index

_REGISTER_BYTES = 4
# The side of the matrix that a transposing load turns, and the lanes that share it.
_TURNED = 8


class RegisterFeed(Feed):
    """It takes any operand, as `RegisterCopy` does.

    Once a fragment is written, its registers take the next step's loads.
    """

    def __init__(self, operand: Operand) -> None:
        super().__init__(operand)
        self._loaded, self._written = self._layouts()
        self._position: RowOrder = operand.order.position if operand.order else in_order
        self._rows = LdsRows.k_contiguous(
            operand.product, operand.layout, self._written, self._position
        )
        # A fragment that is transposed in registers takes a load for each k.
        self._loads = self._loaded.vector[0].extent if len(self._loaded.vector) == 2 else 1

    def start(self) -> None:
        source = self.operand.at(index.ZERO)
        parts = itertools.chain(*map(self._parts, source.prepared(self._loaded)))
        self.in_flight[:] = [self._load(source, part) for part in parts]

    def fill(self, step: Index) -> list[Task]:
        source, tasks = self.operand.at(step + 1), list[Task]()

        def load(number: int, part: Place) -> None:
            self.in_flight[number] = self._load(source, part)

        pairs = zip(source.prepared(self._loaded), places(self.kernel, self._written), strict=True)
        for number, (loaded, written) in enumerate(pairs):
            first = number * self._loads
            tasks += self._writes(step, written, self.in_flight[first : first + self._loads])
            tasks += [Load(load, *part) for part in enumerate(self._parts(loaded), first)]
        return tasks

    def read(self, step: Index, k: int, place: Place) -> Value:
        instruction, (row, own_k) = self.operand.product.instruction, place.first
        size, chunk = instruction.element_bytes, ACCESS_BYTES // instruction.element_bytes
        starts = range(k, k + place.thread_tile.size, chunk)
        offsets = (self._rows.offset(step, row, (own_k + start) * size) for start in starts)
        return concat([self.kernel.lds.load(at, instruction.element, chunk) for at in offsets])

    def _layouts(self) -> tuple[Layout, Layout]:
        """As it is loaded, and as it is written."""
        operand, product = self.operand, self.operand.product
        copy = RegisterCopy(
            operand.source, operand.rows, product.config.block_k, product.instruction
        )
        return copy.loaded, copy.written

    def _load(self, source: GlobalTile, place: Place) -> Value:
        return source.fragment(place)

    def _parts(self, place: Place) -> list[Place]:
        return [place.part(k) for k in range(self._loads)] if self._loads > 1 else [place]

    def _writes(self, step: Index, place: Place, loads: list[Value]) -> list[Task]:
        """Each task takes the rows that share a register, so few transposed values are live."""
        instruction = self.operand.product.instruction
        rows = count(along(self._written.vector, 0))
        together = min(_REGISTER_BYTES // instruction.element_bytes, rows)

        def write(first: int) -> None:
            if rows == 1:
                pieces = [(place, concat(loads))]
            else:
                matrix = concat([load[first : first + together] for load in loads])
                runs = self.kernel.intrinsics.transpose(matrix, together).split(len(loads))
                pieces = [(place.part(row), run) for row, run in enumerate(runs, first)]
            for part, values in pieces:
                row, k = part.first
                at = self._rows.offset(step, self._position(row), k * instruction.element_bytes)
                self.kernel.lds.store(as_operand(values, instruction), at)

        return [partial(write, first) for first in range(0, rows, together)]


class TransposingFeed(RegisterFeed):
    """The loads themselves transpose, which saves the permutes and makes each write 16 bytes."""

    @staticmethod
    def takes(operand: Operand) -> bool:
        """Such a load has no range check, so no element that gets summed may be padding."""
        source, product = operand.source, operand.product
        buffer, (_, _, k) = source.buffer, shape_of(source.tensor)
        return (
            product.kernel.chip.has_transposing_loads
            and product.instruction.element_bytes * _TURNED == ACCESS_BYTES
            and operand.is_plain
            and not contiguity(source.tensor).k_contiguous
            and buffer is not None
            and not buffer.may_be_empty
            and product.k == index.constant(k)
            and product.k % product.config.block_k == index.ZERO
            and not access.stored_access(source.tensor, access.axes(shape_of(source.tensor))).guards
        )

    def _layouts(self) -> tuple[Layout, Layout]:
        shape, threads = (
            (self.operand.rows, self.operand.product.config.block_k),
            self.kernel.threads,
        )
        blocks = (K(shape[1] // _TURNED, _TURNED), ROW(shape[0] // _TURNED, _TURNED))
        return (
            Layout(shape, (*blocks, K(_TURNED)), (ROW(_TURNED),), dealt_to=threads),
            Layout(shape, (*blocks, ROW(_TURNED)), (K(_TURNED),), dealt_to=threads),
        )

    def _load(self, source: GlobalTile, place: Place) -> Value:
        at, past_the_end, unused = source.locate(place.first)
        read, buffer = access.stored_access(source.tensor, at), source.buffer
        assert buffer is not None
        guarded = Access(read.offset, read.guards + past_the_end + unused, read.element)
        return AmdIntrinsics(self.kernel.chip).load_transposed(self.kernel, buffer, guarded)
