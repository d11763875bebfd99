"""How a product's vector gets from the threads that compute it to the waves that multiply it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from mlir import ir

from rockfuse.hardware.layouts import Digit, Layout
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, Guards
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.ring import Ring, Slots
from rockfuse.lowering.emit.tensors import Tensors, Write
from rockfuse.lowering.emit.tiles import GlobalTile, Place, SharedTile, Tile, as_operand
from rockfuse.lowering.emit.values import Value, where
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.tiling.recurrence import VECTOR_UNITS, Share
from rockfuse_dialects import index
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div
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

    def _interleaved(self, sample: Index, k: Index) -> tuple[Index, Index]:
        """A row, and a place in it. The samples of one lane share a row, and take turns by words.

        A load then gives an operand's registers in their order. Otherwise half of a step's
        instructions would be moves.
        """
        together, m = self._share.samples_together, self._share.instruction.m
        if together == 1:
            return sample, k
        apart, word = m // together, 4 // self._share.element_bytes
        within = (k // word * together + sample % m // apart) * word + k % word
        return sample // m * apart + sample % apart, within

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
        start, operand = kernel.lds.allocate(share.vector_bytes), share.instruction.element

        def address(sample: Index, k: Index) -> Index:
            row, within = self._interleaved(sample, k)
            return start + row * share.vector_stride + within * size

        self._shared = SharedTile(kernel, operand, address)
        if share.padded_k > share.product.k:
            count, run = share.vector_bytes // size, ACCESS_BYTES // size
            runs = (Digit(0, count // run, run),)
            whole = Layout((count,), runs, (Digit(0, run),), dealt_to=kernel.threads)
            flat = SharedTile(kernel, operand, lambda at: start + at * size)
            flat.store(Tile.full(kernel, whole, 0, operand))
            kernel.barrier()

    def publish(self, step: Index, gates: list[Value]) -> None:
        for tile, k in self._tiles(gates):
            operands = tile.map(lambda values: as_operand(values, self._share.instruction))
            self._shared.window(0, k).store(operands, where=self._written)

    def load(self, step: Index, sample: int, k: Index, layout: Layout) -> Tile:
        return self._shared.window(sample, k).load(layout, widen=True)


class InMemory(_Vector):
    """For a launch each step. They take turns at two copies, so that none writes what it reads."""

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


class InSlabs(_Vector):
    """For a grid. It lies in the order of the loads, so that each takes whole cache lines."""

    def __init__(self, group: Workgroup, share: Share, slots: Slots) -> None:
        super().__init__(group, share, slots.element)
        self._slots = slots

    def publish(self, step: Index, gates: list[Value]) -> None:
        for tile, k in self._tiles(gates):
            self._slots.write(step, tile, partial(self._target, k))

    def load(self, step: Index, sample: int, k: Index, layout: Layout) -> Tile:
        return self._slots.read(
            step, layout, lambda place: self._source(sample + place.at[0], k + place.at[1])
        )

    def _source(self, sample: Index, k: Index) -> tuple[Index, Guards]:
        k += self._group.part_of_k * self._share.padded_k
        # All the loads of a lane's fragment get one guard, which lets them be joined.
        first = k // VECTOR_UNITS * VECTOR_UNITS
        return self._offset(sample, k), access.inside([first], [self._share.product.k])

    def _target(self, k: Index, place: Place) -> tuple[Index, Guards]:
        return self._offset(place.at[0], k + place.at[1]), self._written(place)

    def _offset(self, sample: Index, k: Index) -> Index:
        share, together = self._share, self._share.samples_together
        slab_k, fragment_k = share.instruction.slab_k, share.instruction.fragment_k
        run = ACCESS_BYTES // share.element_bytes
        row, within = self._interleaved(sample, k % fragment_k)
        load = k // slab_k * (fragment_k * together // run) + within // run
        row += load * (share.config.block_b // together)
        return (row * (slab_k // fragment_k) + k % slab_k // fragment_k) * run + within % run


class InRing(InSlabs):
    """For a grid that polls. What `load` gives may not have arrived."""

    def __init__(self, group: Workgroup, share: Share, ring: Ring) -> None:
        super().__init__(group, share, ring)
        self.ring = ring
        for gate in range(share.product.vector_gates):
            k = self._first_unit + gate * self._padded
            ring.clear(group.layout(self._units), partial(self._target, k))

    def probe(self, step: Index) -> Tile:
        """An element of each slice that the wave's part of K comes from."""
        group, share = self._group, self._share
        wave_size, part_k = group.kernel.chip.wave_size, share.padded_k // share.waves_k
        apart = group.config.units(self._units)
        count = ceil_div(part_k - 1, apart) + 1
        waves = (Digit(0, share.waves_k), Digit(None, share.waves_n))
        turns = (Digit(1, ceil_div(count, wave_size), wave_size),)
        layout = Layout((share.waves_k, count), (*waves, Digit(1, wave_size)), fragments=turns)

        def locate(place: Place) -> tuple[Index, Guards]:
            part, number = place.at
            k = part * part_k + index.clamp(number * apart, part_k - 1)
            return self._source(index.constant(group.config.block_b - 1), k)

        return self.ring.read(step, layout, locate)
