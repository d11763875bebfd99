"""Hands floats from workgroup to workgroup at each step. Readers poll the values themselves.

Steps take turns at a ring of slots. An element that is all ones, which is a NaN, has not arrived
yet, and a value with those bits is sent as another NaN. Each element stands for itself, so no wide
access has to be atomic, and no fence lies between a write and its reader.

Whoever writes step `s` must know that all have read step `s - 2`, and clears its own part of that
slot. A reader must not find the old values when the slot's next turn comes. So all threads fence
every `p` steps: within `p` steps the writer has fenced, and then written something that the reader
waits for, and within `p` more the reader has fenced too. That takes `2 * p + 2` slots.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from rockfuse.hardware.layouts import Layout
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, Guards
from rockfuse.lowering.emit.grid_barrier import GridBarrier
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.memory import Buffer, advance
from rockfuse.lowering.emit.tensors import Write
from rockfuse.lowering.emit.tiles import Place, Tile, fragments_of, holding, places
from rockfuse.lowering.emit.values import Value, apply, concat, constant
from rockfuse.tiling.recurrence import PLAIN_SLOTS, RING_SLOTS
from rockfuse_dialects import index
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index

_STEPS_PER_FENCE = RING_SLOTS // 2 - 1
_ABSENT = -1
# Gives a place's offset in a slot, and the guards of the access.
Locate = Callable[[Place], tuple[Index, Guards]]


class Slots:
    """Steps take turns at them. This plain form needs a grid barrier between a write and a read.

    `buffer` has several such sets, with `size` elements in a slot.
    """

    count, _is_coherent = PLAIN_SLOTS, False

    def __init__(self, kernel: KernelBuilder, buffer: Buffer, number: Index, size: int) -> None:
        self._kernel, self._size = kernel, size
        self.element, self._bits = buffer.element, f"i{8 * element_bytes(buffer.element)}"
        nbytes = self.count * size * element_bytes(buffer.element)
        start = advance(buffer.pointer, kernel.emit(number * nbytes, "i64"))
        self._buffer = Buffer(start, self._bits, nbytes, coherent=self._is_coherent)

    def write(self, step: Index, tile: Tile, locate: Locate) -> None:
        for place, values in tile.pieces():
            target, bits = self._access(step, place, locate), values.bitcast(self._bits)
            Write(self._kernel, self._buffer, target, place.thread_tile, bits).commit()

    def read(self, step: Index, layout: Layout, locate: Locate) -> Tile:
        """Whatever is there, or zeros where a guard fails."""
        fragments = []
        for place in places(self._kernel, layout):
            source = self._access(step, place, locate)
            runs, order = access.loaded_runs(source, place.thread_tile, self._size)
            loaded = concat([self._kernel.load(self._buffer, *run) for run in runs])
            fragments.append(loaded[order].bitcast(self.element))
        return Tile(self._kernel, layout, fragments)

    def _access(self, step: Index, place: Place, locate: Locate) -> Access:
        offset, guards = locate(place)
        return Access(step % self.count * self._size + offset, guards, self._bits)


class Ring(Slots):
    """Its writers `clear` it, and all meet at the `barrier` before the first read."""

    count, _is_coherent = RING_SLOTS, True

    def __init__(
        self, kernel: KernelBuilder, buffer: Buffer, number: Index, size: int, barrier: GridBarrier
    ) -> None:
        super().__init__(kernel, buffer, number, size)
        self._barrier = barrier

    def clear(self, layout: Layout, locate: Locate) -> None:
        for slot in range(self.count):
            super().write(index.constant(slot), self._absent(layout), locate)

    def write(self, step: Index, tile: Tile, locate: Locate) -> None:
        def present(values: Value) -> Value:
            bits = values.bitcast(self._bits)
            return apply("arith.minui", bits, bits.like(_ABSENT - 1))

        super().write(step, tile.map(present), locate)
        super().write(step + self.count - 2, self._absent(tile.layout), locate)

    def wait_for(self, read: Callable[[], Sequence[Tile]], like: Sequence[Tile]) -> list[Tile]:
        """Reads these tiles until they have arrived."""

        def attempt() -> tuple[list[Value], Value]:
            arrival, tiles = Arrival(), read()
            for tile in tiles:
                arrival.note(tile)
            return fragments_of(tiles), arrival.is_incomplete

        return holding(like, self.retry(attempt, fragments_of(like)))

    def retry(
        self, attempt: Callable[[], tuple[Sequence[Value], Value]], like: Sequence[Value]
    ) -> list[Value]:
        """A wave repeats an attempt while any lane says that it failed, unless it gives up."""
        kernel = self._kernel

        def step(_: Value, polls: Value, *earlier: Value) -> list[Value]:
            values, failed = attempt()

            def goes_on() -> Value:
                kernel.intrinsics.sleep()
                return self._barrier.is_given_up(polls) ^ 1

            again = kernel.choose(kernel.intrinsics.in_any_lane(failed), goes_on, constant(0, "i1"))
            return [again, polls + 1, *values]

        start = [constant(1, "i1"), constant(1, "i32"), *like]
        return kernel.repeat(start, lambda again, *_: again, step)[2:]

    def _absent(self, layout: Layout) -> Tile:
        return Tile.full(self._kernel, layout, _ABSENT, self._bits)


class Arrival:
    """Whether all that a thread has read was there: the largest of its bits tell."""

    def __init__(self) -> None:
        self._largest: Value | None = None

    def note(self, tile: Tile) -> None:
        for fragment in tile.fragments:
            bits = fragment.bitcast(f"i{8 * element_bytes(fragment.element)}")
            parts = bits.split(min(bits.width, 4 // element_bytes(bits.element)))
            self._largest = _largest([*parts, *filter(None, [self._largest])])

    @property
    def is_incomplete(self) -> Value:
        assert self._largest is not None
        return _largest(self._largest.split(1)).equals(_ABSENT)


def fence_rings(kernel: KernelBuilder, step: Index) -> None:
    """Every thread calls this once in each step."""
    if step == index.ZERO:
        return
    with kernel.when(kernel.emit(step % _STEPS_PER_FENCE).equals(0)):
        kernel.intrinsics.fence_coherent()


def _largest(values: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(apply, "arith.maxui"), values)
