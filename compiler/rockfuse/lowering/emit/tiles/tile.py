"""A tile in the registers of a workgroup, and what needs no other thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from rockfuse.hardware.layouts import Layout, Point
from rockfuse.lowering.analysis.access import Guards, ThreadTile
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.values import Value, concat, constant
from rockfuse_dialects import index
from rockfuse_dialects.transforms import Coordinates

# Each of a thread's elements, as a vector and a position in it.
Registers = Mapping[Point, tuple[Value, int]]


@dataclass(frozen=True)
class Place:
    """Where a fragment lies in its tile. `at` stands for all the elements of `thread_tile`.

    Of the threads that hold an element, only one passes `owned`.
    """

    thread_tile: ThreadTile
    at: Coordinates
    owned: Guards

    @property
    def first(self) -> Coordinates:
        corner = dict.fromkeys(self.thread_tile.variables, index.ZERO)
        return tuple(coordinate.substitute(corner) for coordinate in self.at)

    def part(self, *first: int) -> Place:
        """The elements whose leading digits are these."""
        digits, rest = (
            self.thread_tile.variables,
            ThreadTile(self.thread_tile.extents[len(first) :]),
        )
        values = dict(zip(digits, (*map(index.constant, first), *rest.offsets), strict=True))
        return Place(rest, tuple(at.substitute(values) for at in self.at), self.owned)


def places(kernel: KernelBuilder, layout: Layout) -> list[Place]:
    """This thread's, one for each fragment."""
    assert layout.thread_count == kernel.threads
    thread_tile = ThreadTile(tuple(digit.extent for digit in layout.vector))
    return [
        Place(thread_tile, *layout.locate(kernel.thread, fragment, thread_tile.offsets))
        for fragment in range(layout.fragment_count)
    ]


@dataclass(frozen=True)
class Tile:
    kernel: KernelBuilder
    layout: Layout
    fragments: Sequence[Value]

    @staticmethod
    def full(kernel: KernelBuilder, layout: Layout, number: float, element: str) -> Tile:
        fragment = constant(number, element, layout.width)
        return Tile(kernel, layout, [fragment] * layout.fragment_count)

    @staticmethod
    def of_vector(kernel: KernelBuilder, layout: Layout, vector: Value) -> Tile:
        return Tile(kernel, layout, vector.split(layout.width))

    @property
    def element(self) -> str:
        return self.fragments[0].element

    @property
    def vector(self) -> Value:
        """All that the thread holds."""
        return concat(self.fragments)

    @property
    def registers(self) -> Registers:
        held = ((fragment, at) for fragment in self.fragments for at in range(self.layout.width))
        return dict(zip(self.layout.registers, held, strict=True))

    @property
    def transposed(self) -> Tile:
        return Tile(self.kernel, self.layout.transposed, self.fragments)

    def holding(self, fragments: Sequence[Value]) -> Self:
        """The same tile with other values, such as those that a loop carries."""
        return replace(self, fragments=fragments)

    def pieces(self) -> Iterator[tuple[Place, Value]]:
        return zip(places(self.kernel, self.layout), self.fragments, strict=True)

    def map(self, function: Callable[..., Value], *others: Tile) -> Self:
        """Elementwise. An axis of size 1 in one of the `others` is broadcast."""
        operands = (other.broadcast(self.layout).fragments for other in others)
        return self.holding(list(map(function, self.fragments, *operands)))

    def broadcast(self, layout: Layout) -> Tile:
        """Repeats its axes of size 1. Each thread must hold what it needs, as after a reduction."""
        if layout == self.layout:
            return self
        repeated = [axis for axis, size in enumerate(self.layout.shape) if size == 1]
        narrow = layout
        for axis in repeated:
            narrow = narrow.without(axis)
        assert narrow.threads == self.layout.threads
        wanted = (
            tuple(0 if axis in repeated else at for axis, at in enumerate(point))
            for point in layout.registers
        )
        return from_registers(self.kernel, layout, self.registers, wanted)


def fragments_of(tiles: Iterable[Tile]) -> list[Value]:
    """All their values, as a loop carries them."""
    return [fragment for tile in tiles for fragment in tile.fragments]


def holding(tiles: Iterable[Tile], fragments: Iterable[Value]) -> list[Tile]:
    """Undoes `fragments_of`, with other values."""
    remaining = iter(fragments)
    return [tile.holding([next(remaining) for _ in tile.fragments]) for tile in tiles]


def positions(kernel: KernelBuilder, layout: Layout, axis: int, first: index.Index) -> Tile:
    """Each element's coordinate along an axis, counted from `first`."""
    start = kernel.emit(first + places(kernel, layout)[0].first[axis], "i32")
    own = concat([start + point[axis] for point in layout.registers])
    return Tile.of_vector(kernel, layout, own)


def from_registers(
    kernel: KernelBuilder, layout: Layout, registers: Registers, wanted: Iterable[Point]
) -> Tile:
    """The tile whose elements, in order, are the `wanted` ones."""
    picks = [registers[point] for point in wanted]
    starts = range(0, len(picks), layout.width)
    return Tile(kernel, layout, [gather(picks[start : start + layout.width]) for start in starts])


def gather(picks: Sequence[tuple[Value, int]]) -> Value:
    """One vector, of elements of vectors that are all equally wide."""
    numbers = {vector: n for n, vector in enumerate(dict.fromkeys(vector for vector, _ in picks))}
    return concat(list(numbers))[[numbers[vector] * vector.width + at for vector, at in picks]]
