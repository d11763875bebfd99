"""How a product's vector gets from the threads that compute it to the waves that multiply it."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from rockfuse.hardware.layouts import Digit, Layout
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, Guards
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.tensors import Tensors, Write
from rockfuse.lowering.emit.tiles import GlobalTile, Place, SharedTile, Tile, as_operand
from rockfuse.lowering.emit.values import Value, where
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.tiling.recurrence import Share
from rockfuse_dialects import index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.transforms import linearize


class _Vector:
    """Along K, each gate has its units, and then zeros up to a whole number of vectors."""

    def __init__(self, group: Workgroup, share: Share, element: str) -> None:
        self._group, self._share, self._element = group, share, element
        self._units = share.product.vector_units
        self._padded = share.product.k // share.product.vector_gates
        self._first_unit = group.first_unit(self._units)

    def _tiles(self, gates: list[Value]) -> Iterator[tuple[Tile, Index]]:
        """Each gate, with the K of its first unit."""
        for number, gate in enumerate(gates):
            tile = self._group.tile(gate, self._units)
            if self._units < self._padded:
                tile = tile.holding([self._zero_padding(*piece) for piece in tile.pieces()])
            rounded = tile.map(lambda values: values.astype(self._element))
            yield rounded, self._first_unit + number * self._padded

    def _zero_padding(self, place: Place, values: Value) -> Value:
        real = access.inside([self._first_unit + place.at[1]], [self._units])
        return where(Tensors(self._group.kernel, {}, place.thread_tile).mask(real), values, 0.0)

    def _written(self, place: Place) -> Guards:
        return place.owned + access.inside([self._first_unit + place.at[1]], [self._padded])


class InLds(_Vector):
    """For a workgroup that has all units."""

    def __init__(self, group: Workgroup, share: Share, element: str) -> None:
        super().__init__(group, share, element)
        kernel, size = group.kernel, share.element_bytes
        shape = (group.config.block_b, share.vector_stride // size)
        self._shared = SharedTile.allocate(kernel, share.instruction.element, shape)
        if share.padded_k > share.product.k:
            run = ACCESS_BYTES // size
            runs = (Digit(0, shape[0]), Digit(1, shape[1] // run, run))
            whole = Layout(shape, runs, (Digit(1, run),), dealt_to=kernel.threads)
            self._shared.store(Tile.full(kernel, whole, 0, self._shared.element))
            kernel.barrier()

    def publish(self, step: Index, gates: list[Value]) -> None:
        for tile, k in self._tiles(gates):
            operands = tile.map(lambda values: as_operand(values, self._share.instruction))
            self._shared.window(0, k).store(operands, where=self._written)

    def load(self, step: Index, sample: int, k: Index, layout: Layout) -> Tile:
        return self._shared.window(sample, k).load(layout)


class InMemory(_Vector):
    """Steps take turns at two copies, so that nobody writes what another still reads."""

    def __init__(self, group: Workgroup, share: Share, tensor: ir.Value, buffer: Buffer) -> None:
        super().__init__(group, share, buffer.element)
        self._tensor, self._buffer = tensor, buffer

    def at(self, step: Index) -> GlobalTile:
        group = self._group
        copy = step % 2 * group.problem.directions + group.direction
        origin = (copy, group.first_sample, index.ZERO)
        return GlobalTile(group.kernel, {self._tensor: self._buffer}, self._tensor, origin)

    def publish(self, step: Index, gates: list[Value]) -> None:
        for tile, k in self._tiles(gates):
            for place, values in tile.pieces():
                offset = linearize(
                    self.at(step).window(k).locate(place.at)[0], shape_of(self._tensor)
                )
                target = Access(offset, self._written(place), self._element)
                Write(tile.kernel, self._buffer, target, place.thread_tile, values).commit()

    def load(self, step: Index, sample: int, k: Index, layout: Layout) -> Tile:
        loaded = self.at(step).window(sample, k).load(layout)
        return loaded.map(lambda values: as_operand(values, self._share.instruction))
