"""From a chain of views to memory accesses: where they go, how wide they can be, what masks them.

Nothing here emits code, so schedules can ask before they decide.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from mlir import ir

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse_dialects import index, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.expressions import constant_part
from rockfuse_dialects.index import Index, Remainder, Variable
from rockfuse_dialects.sizes import Shape, Size, bound, known_divisor
from rockfuse_dialects.transforms import Coordinates, View, linearize

Guards = tuple[Index, ...]


@dataclass(frozen=True)
class ThreadTile:
    """A block of elements that one thread holds as one row-major vector.

    Coordinates that mention its `offsets` stand for all its elements at once.
    """

    extents: tuple[int, ...]

    @cached_property
    def offsets(self) -> Coordinates:
        return tuple(index.variable(f"element{i}", size) for i, size in enumerate(self.extents))

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(variable for offset in self.offsets for variable in offset.variables)

    def at(self, point: tuple[int, ...]) -> dict[Variable, Index]:
        return dict(zip(self.variables, map(index.constant, point), strict=True))

    def points(self) -> Iterator[tuple[int, ...]]:
        """Each element's values of `variables`, in order."""
        return itertools.product(*(range(variable.high + 1) for variable in self.variables))


@dataclass(frozen=True)
class Access:
    """Touches the element at `offset` where every guard is non-negative."""

    offset: Index
    guards: Guards
    element: str

    def substitute(self, values: Mapping[Variable, Index]) -> Access:
        guards = index.undecided(guard.substitute(values) for guard in self.guards)
        return Access(self.offset.substitute(values), guards, self.element)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return self.offset.variables.union(*(guard.variables for guard in self.guards))

    def stride(self, along: Index) -> int:
        """How far the first step of the variable in `along` moves, at typical sizes."""
        stepped = self.offset.evaluate(dict.fromkeys(along.variables, 1))
        return abs(stepped - self.offset.evaluate({}))

    def width(self, along: Index | Variable) -> int:
        """How many neighbours along a variable one aligned instruction can move."""
        return max((_width(self, variable) for variable in along.variables), default=1)


@lru_cache(4096)
def _width(access: Access, along: Variable) -> int:
    width = ACCESS_BYTES // element_bytes(access.element)
    while width > 1:
        inner = index.variable("inner", width)
        if known_divisor(along.last + 1) % width:
            width //= 2
            continue
        outer = index.variable("outer", (along.last + 1) // width)
        split = access.substitute({along: outer * width + inner})
        start = Access(split.offset - inner, split.guards, access.element)
        aligned = start.offset % width == index.ZERO
        if aligned and inner.variables.isdisjoint(start.variables):
            break
        width //= 2
    return width


def runs(access: Access, thread_tile: ThreadTile) -> tuple[list[Access], int, list[int]]:
    """The distinct instructions that cover a thread tile, their width, and each element's place.

    Elements that coincide, through a broadcast or overlapping windows, are touched once.
    """
    variables = thread_tile.variables
    along = max(reversed(variables), key=access.width, default=None)
    width = 1 if along is None else access.width(along)
    steps = [(width if it == along else 1) if it in access.variables else 0 for it in variables]
    numbers: dict[tuple[int, ...], int] = {}
    distinct: dict[Access, int] = {}
    places = []
    for point in thread_tile.points():
        first = tuple(at - at % step if step else 0 for at, step in zip(point, steps, strict=True))
        if first not in numbers:
            run = access.substitute(thread_tile.at(first))
            numbers[first] = distinct.setdefault(run, len(distinct))
        within = point[variables.index(along)] % width if along else 0
        places.append(numbers[first] * width + within)
    return list(distinct), width, places


def loaded_runs(
    access: Access, thread_tile: ThreadTile, multiple: int
) -> tuple[list[tuple[Access, int]], list[int]]:
    """As `runs`, each with its own width: narrow ones within an aligned vector become one load.

    That may read elements which nobody asked for, but none outside a buffer whose length is a
    `multiple` of the vector's.
    """
    found, width, places = runs(access, thread_tile)
    widest = math.gcd(ACCESS_BYTES // element_bytes(access.element), multiple)
    if width >= widest or len(found) == 1:
        return [(run, width) for run in found], places
    vectors: defaultdict[tuple[Access, int], dict[int, int]] = defaultdict(dict)
    for number, run in enumerate(found):
        shift = constant_part(run.offset.constant)
        base = Access(run.offset - shift, run.guards, run.element)
        vectors[base, shift // _alignment(base.offset, widest)][number] = shift
    firsts: dict[int, int] = {}
    loads, total = [], 0
    for (base, _), shifts in vectors.items():
        for size, members in _covering(shifts, width):
            start = min(members.values()) // size * size
            loads.append((Access(base.offset + start, base.guards, base.element), size))
            firsts |= {number: total + shift - start for number, shift in members.items()}
            total += size
    return loads, [firsts[place // width] + place % width for place in places]


@lru_cache(4096)
def _alignment(offset: Index, most: int) -> int:
    while most > 1 and offset % most != index.ZERO:
        most //= 2
    return most


def _covering(shifts: dict[int, int], width: int) -> list[tuple[int, dict[int, int]]]:
    """The least aligned vector that holds all runs, unless they are a quarter of it or less."""
    size = max(1 << (min(shifts.values()) ^ max(shifts.values())).bit_length(), width)
    if 4 * width * len(shifts) > size:
        return [(size, shifts)]
    return [(width, {number: shift}) for number, shift in shifts.items()]


def stored_runs(access: Access, thread_tile: ThreadTile) -> Iterator[tuple[Access, list[int]]]:
    """The instructions that may write a thread tile, each with the elements that it takes."""
    found, width, places = runs(access, thread_tile)
    elements = {place: element for element, place in enumerate(places)}
    for number, run in enumerate(found):
        if all(guard.high >= 0 for guard in run.guards):
            yield run, [elements[number * width + lane] for lane in range(width)]


def inside(coordinates: Iterable[Index], shape: Iterable[Size]) -> Guards:
    """The guards for coordinates that may overshoot, as the last tile's do."""
    return below(coordinates, map(index.constant, shape))


def below(coordinates: Iterable[Index], limits: Iterable[Index]) -> Guards:
    return index.undecided(limit - 1 - at for at, limit in zip(coordinates, limits, strict=True))


def needed(guards: Guards, coordinates: Coordinates, shape: Shape) -> Guards:
    """Those that keep a read inside its tensor. Without the others, rows share one bias load."""
    own = inside(coordinates, shape)
    enough = set(own) <= set(guards) and all(at.low >= 0 for at in coordinates)
    of_sizes = (guard for guard in guards if not guard.variables)  # as that an axis is not empty
    return tuple(dict.fromkeys((*own, *of_sizes))) if enough else guards


def locate(view: View, coordinates: Coordinates, guards: Guards) -> tuple[Coordinates, Guards]:
    """The coordinates under a view, with the guards of its paddings added."""
    coordinates, paddings = view.locate(coordinates)
    return coordinates, guards + tuple(guard for padding in paddings for guard in padding.guards)


def axes(shape: Shape) -> Coordinates:
    """An unknown for each axis."""
    return tuple(index.variable(f"axis{i}", size) for i, size in enumerate(shape))


def stored_access(value: ir.Value, coordinates: Coordinates) -> Access:
    """The access to `value`, were the tensor under its views in memory."""
    return through(rock.split_view(value)[1], coordinates, element_of(value))


def through(view: View, coordinates: Coordinates, element: str) -> Access:
    """The access to a row-major tensor under a view."""
    lower, guards = locate(view, coordinates, ())
    return Access(linearize(lower, view.source), guards, element)


def loads(value: ir.Value, coordinates: Coordinates, only: ir.Value | None = None) -> list[Access]:
    """The reads of arguments, or of `only` one, that go into `value` after products and sums."""
    found, seen = [], set()
    pending: list[tuple[ir.Value, Coordinates, Guards]] = [(value, coordinates, ())]
    while pending:
        value, coordinates, guards = pending.pop()
        base, view = rock.split_view(value)
        coordinates, guards = locate(view, coordinates, guards)
        if (base, coordinates) in seen:
            continue
        seen.add((base, coordinates))
        if not rock.producer(base):
            if only is None or base == only:
                offset = linearize(coordinates, shape_of(base))
                found.append(Access(offset, guards, element_of(base)))
        elif rock.producer(base) == "rock.search":
            pending += [(base.owner.operands[1], coordinates, guards)]
        elif rock.producer(base) in rock.LOOKUPS:
            source, *rows = base.owner.operands[:3]
            # Any row will do here, so long as it is seen to change with the row's index.
            row = Index([(Remainder(coordinates[1] * -1, bound(shape_of(source)[1]) + 1), 1)])
            pending += [(source, (coordinates[0], row, coordinates[2]), guards)]
            pending += [(picking, coordinates[:2], guards) for picking in rows]
        elif rock.is_elementwise(base.owner):
            pending += [(operand, coordinates, guards) for operand in base.owner.operands]
    return found
