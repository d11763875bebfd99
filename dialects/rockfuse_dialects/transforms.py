"""Coordinate transforms: how the axes of a view (upper) map to those of its source (lower).

Padding, strides, windows, layouts, tiling and broadcasting are all chains of these. No data moves.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import (
    Condition,
    Shape,
    ShapeError,
    Size,
    exact_quotient,
    highest,
    is_open,
    lowest,
    maximum,
    minimum,
    product,
    row_major_strides,
)

Coordinates = tuple[Index, ...]
T = TypeVar("T")


class Transform(ABC):
    """One link of a chain. Every method is given the shape below it.

    `upper_shape` refuses what fits in no call. What fits only in some is among the `conditions`.
    """

    @abstractmethod
    def upper_shape(self, lower: Shape) -> Shape: ...

    @abstractmethod
    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates: ...

    def conditions(self, lower: Shape) -> list[Condition]:
        return []

    def inverse(self, lower: Shape) -> Transform | None:
        """The way back, if every upper element is a different lower element."""
        return None

    def is_identity(self, lower: Shape) -> bool:
        return self.upper_shape(lower) == lower


@dataclass(frozen=True)
class Permute(Transform):
    """Upper axis `i` is lower axis `order[i]`."""

    order: tuple[int, ...]

    def upper_shape(self, lower: Shape) -> Shape:
        if sorted(self.order) != list(range(len(lower))):
            raise ShapeError(f"{self.order} is no order of the axes of {lower}")
        return tuple(lower[axis] for axis in self.order)

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        return tuple(upper[axis] for axis in self.undo().order)

    def undo(self) -> Permute:
        return Permute(tuple(map(self.order.index, range(len(self.order)))))

    def inverse(self, lower: Shape) -> Transform:
        return self.undo()

    def is_identity(self, lower: Shape) -> bool:
        return self.order == tuple(range(len(lower)))


@dataclass(frozen=True)
class Pad(Transform):
    """Surrounds an axis with `fill`."""

    axis: int
    before: Size
    after: Size
    fill: float = 0.0

    def upper_shape(self, lower: Shape) -> Shape:
        if min(highest(self.before), highest(self.after)) < 0:
            raise ShapeError(f"padding {self.before, self.after} is negative")
        return _splice(lower, self.axis, 1, self.before + lower[self.axis] + self.after)

    def conditions(self, lower: Shape) -> list[Condition]:
        sides = (self.before, self.after)
        return [Condition(0, "<=", side, "padding cannot be negative") for side in sides]

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        return _splice(upper, self.axis, 1, upper[self.axis] - self.before)

    def guards(self, upper: Coordinates, lower: Shape) -> tuple[Index, ...]:
        position = upper[self.axis] - self.before
        sides = [position] if self.before else []
        if self.after:
            sides.append(lower[self.axis] - 1 - position)
        return index.undecided(sides)


@dataclass(frozen=True)
class Extend(Transform):
    """Pads an axis with its own elements: a `slope` of 0 repeats each end, and -1 reflects."""

    axis: int
    before: Size
    after: Size
    slope: int

    def upper_shape(self, lower: Shape) -> Shape:
        if self.slope not in (0, -1):
            raise ShapeError(f"the slope must be 0 or -1, not {self.slope}")
        if any(condition.never_holds for condition in self.conditions(lower)):
            raise ShapeError(f"cannot extend {lower[self.axis]} by {self.before, self.after}")
        return _splice(lower, self.axis, 1, self.before + lower[self.axis] + self.after)

    def conditions(self, lower: Shape) -> list[Condition]:
        found = []
        for side in (self.before, self.after):
            needed = side + 1 if self.slope else minimum(side, 1)
            found.append(Condition(0, "<=", side, "padding cannot be negative"))
            found.append(Condition(needed, "<=", lower[self.axis], "the padding is too large"))
        return found

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        position = upper[self.axis] - self.before
        nearest = index.clamp(position, lower[self.axis] - 1)
        return _splice(upper, self.axis, 1, nearest + (position - nearest) * self.slope)


@dataclass(frozen=True)
class Slice(Transform):
    axis: int
    start: Size
    size: Size

    def upper_shape(self, lower: Shape) -> Shape:
        whole = lower[self.axis]
        if highest(self.start) < 0 or lowest(self.start + self.size - whole) > 0:
            raise ShapeError(f"{self.size} elements from {self.start} on do not fit in {whole}")
        return _splice(lower, self.axis, 1, self.size)

    def conditions(self, lower: Shape) -> list[Condition]:
        return _inside(lower[self.axis], self.start, self.start + self.size, self.size)

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        return _splice(upper, self.axis, 1, upper[self.axis] + self.start)

    def inverse(self, lower: Shape) -> Transform:
        return Pad(self.axis, self.start, lower[self.axis] - self.start - self.size)


@dataclass(frozen=True)
class Embed(Transform):
    """Replaces an axis by several, at `offset + sum(stride * coordinate)`: windows and steps."""

    axis: int
    sizes: Shape
    strides: Shape
    offset: Size = 0

    def upper_shape(self, lower: Shape) -> Shape:
        whole, (first, last) = lower[self.axis], self._reach()
        may_be_empty = min(map(lowest, self.sizes), default=1) <= 0
        if not may_be_empty and (highest(first) < 0 or lowest(last - whole) >= 0):
            raise ShapeError(f"positions {first} to {last} do not fit in {whole}")
        return _splice(lower, self.axis, 1, *self.sizes)

    def conditions(self, lower: Shape) -> list[Condition]:
        first, last = self._reach()
        plain = _inside(lower[self.axis], first, last + 1, *self.sizes)
        if all(condition.always_holds for condition in plain[:2]):
            return plain
        # An empty view fits anywhere.
        any_element = product(minimum(size, 1) for size in self.sizes)
        return _inside(lower[self.axis], first * any_element, (last + 1) * any_element, *self.sizes)

    def _reach(self) -> tuple[Size, Size]:
        first = last = self.offset
        for size, step in zip(self.sizes, self.strides, strict=True):
            first, last = (
                first + (size - 1) * minimum(step, 0),
                last + (size - 1) * maximum(step, 0),
            )
        return first, last

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        own = upper[self.axis : self.axis + len(self.sizes)]
        position = index.weighted_sum(own, self.strides, self.offset)
        return _splice(upper, self.axis, len(own), position)

    def is_identity(self, lower: Shape) -> bool:
        return (self.sizes, self.strides) == ((lower[self.axis],), (1,))


@dataclass(frozen=True)
class Merge(Transform):
    """Flattens `count` neighbouring axes. With a count of 0, adds an axis of size 1."""

    axis: int
    count: int

    def upper_shape(self, lower: Shape) -> Shape:
        return _splice(lower, self.axis, self.count, product(self._own(lower)))

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        extents = self._own(lower)
        digits = iter(index.delinearize(upper[self.axis], [e for e in extents if e != 1]))
        own = (index.ZERO if extent == 1 else next(digits) for extent in extents)
        return _splice(upper, self.axis, 1, *own)

    def inverse(self, lower: Shape) -> Transform:
        return Unmerge(self.axis, self._own(lower))

    def _own(self, lower: Shape) -> Shape:
        return lower[self.axis : self.axis + self.count]


@dataclass(frozen=True)
class Unmerge(Transform):
    """Splits an axis. With no sizes, drops an axis of size 1."""

    axis: int
    sizes: Shape

    def upper_shape(self, lower: Shape) -> Shape:
        if product(self.sizes) != lower[self.axis]:
            raise ShapeError(f"cannot split {lower[self.axis]} into {self.sizes}")
        return _splice(lower, self.axis, 1, *self.sizes)

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        own = upper[self.axis : self.axis + len(self.sizes)]
        return _splice(upper, self.axis, len(own), linearize(own, self.sizes))

    def inverse(self, lower: Shape) -> Transform:
        return Merge(self.axis, len(self.sizes))


@dataclass(frozen=True)
class Broadcast(Transform):
    """Repeats an axis of size 1."""

    axis: int
    size: Size

    def upper_shape(self, lower: Shape) -> Shape:
        if lower[self.axis] != 1:
            raise ShapeError(f"cannot broadcast {lower[self.axis]} to {self.size}")
        return _splice(lower, self.axis, 1, self.size)

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        return _splice(upper, self.axis, 1, index.ZERO)


@dataclass(frozen=True)
class Take(Transform):
    """Picks positions from a short table, such as the filter taps of each phase of a stride."""

    axis: int
    positions: tuple[int, ...]

    def upper_shape(self, lower: Shape) -> Shape:
        whole = lower[self.axis]
        if not all(0 <= at < highest(whole) for at in self.positions):
            raise ShapeError(f"positions {self.positions} do not fit in {whole}")
        return _splice(lower, self.axis, 1, len(self.positions))

    def conditions(self, lower: Shape) -> list[Condition]:
        return _inside(lower[self.axis], 0, max(self.positions, default=-1) + 1)

    def lower_coordinates(self, upper: Coordinates, lower: Shape) -> Coordinates:
        return _splice(upper, self.axis, 1, index.lookup(self.positions, upper[self.axis]))

    def inverse(self, lower: Shape) -> Transform | None:
        places = range(len(self.positions))
        if self.upper_shape(lower) != lower or set(self.positions) != set(places):
            return None
        return Take(self.axis, tuple(map(self.positions.index, places)))

    def is_identity(self, lower: Shape) -> bool:
        return self.upper_shape(lower) == lower and self.positions == tuple(
            range(len(self.positions))
        )


TRANSFORMS = {kind.__name__.lower(): kind for kind in Transform.__subclasses__()}


@dataclass(frozen=True)
class Padding:
    """An element is `fill` unless every guard is non-negative."""

    guards: tuple[Index, ...]
    fill: float


@dataclass(frozen=True)
class View:
    """A chain of transforms over a source, listed from the source up."""

    source: Shape
    chain: tuple[Transform, ...] = ()

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        shapes = [self.source]
        for transform in self.chain:
            try:
                shapes.append(transform.upper_shape(shapes[-1]))
            except IndexError:
                raise ShapeError(f"{transform} names an axis that {shapes[-1]} lacks") from None
        return tuple(shapes)

    @property
    def shape(self) -> Shape:
        return self.shapes[-1]

    @property
    def keeps_order(self) -> bool:
        """Whether it only reshapes, so that a copy of it lies in memory as its source does."""
        return all(isinstance(link, Merge | Unmerge) for link in self.chain)

    def links(self) -> list[tuple[Transform, Shape]]:
        """Each transform with the shape below it."""
        return list(zip(self.chain, self.shapes, strict=False))

    @cached_property
    def sizes(self) -> list[Size]:
        """All that its shapes and its transforms hold."""
        fields = (field for link in self.chain for field in vars(link).values())
        items = itertools.chain(*self.shapes, *(f if isinstance(f, tuple) else [f] for f in fields))
        return [item for item in items if not isinstance(item, float)]

    def conditions(self) -> list[Condition]:
        """Those that are not proven."""
        found = (each for link, lower in self.links() for each in link.conditions(lower))
        return [condition for condition in found if not condition.always_holds]

    def then(self, *transforms: Transform) -> View:
        """The longer chain, without the links that do nothing or undo each other."""
        links, shape = self.links(), self.shape
        for transform in transforms:
            lower, shape = shape, View(shape, (transform,)).shape
            if links:
                previous, below = links[-1]
                if isinstance(previous, Permute) and isinstance(transform, Permute):
                    transform = Permute(tuple(previous.order[axis] for axis in transform.order))
                    lower = links.pop()[1]
                elif transform.inverse(lower) == previous and shape == below:
                    links.pop()
                    continue
            if not transform.is_identity(lower):
                links.append((transform, lower))
        return View(self.source, tuple(transform for transform, _ in links))

    def inverse(self) -> View | None:
        """The source as a view of this one. Elements that a slice dropped are padding in it."""
        chain = []
        for transform, lower in reversed(self.links()):
            if (undo := transform.inverse(lower)) is None:
                return None
            chain.append(undo)
        return View(self.shape, tuple(chain))

    def locate(self, coordinates: Coordinates) -> tuple[Coordinates, list[Padding]]:
        """The source's coordinates, and the paddings passed on the way, uppermost first."""
        paddings = []
        for transform, lower in reversed(self.links()):
            if isinstance(transform, Pad) and (guards := transform.guards(coordinates, lower)):
                paddings.append(Padding(guards, transform.fill))
            coordinates = transform.lower_coordinates(coordinates, lower)
        return coordinates, paddings

    def offset(self, coordinates: Coordinates) -> Index:
        """Where an element lies in a row-major source."""
        return linearize(self.locate(coordinates)[0], self.source)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """How far the first step along each axis moves in a row-major source; 0 for no move.

        Open sizes count as typical, so this can guide a choice and prove nothing.
        """
        axes = tuple(index.variable(f"axis{i}", n) for i, n in enumerate(self.shape))
        offset = self.offset(axes)
        origin = offset.evaluate({})
        return tuple(abs(offset.evaluate(dict.fromkeys(a.variables, 1)) - origin) for a in axes)


def linearize(coordinates: Sequence[Index], shape: Shape) -> Index:
    return index.weighted_sum(coordinates, row_major_strides(shape))


def reshape(source: Shape, target: Shape) -> list[Transform]:
    """Merges and splits that touch only the runs of axes whose sizes differ.

    Open shapes may hold as many elements without looking so. The caller must require it.
    """
    chain: list[Transform] = []
    lower, upper, axis = list(source), list(target), 0
    while lower or upper:
        taken, made = _matching_runs(lower, upper)
        parts = tuple(upper[:made])
        chain += [Merge(axis, taken), Slice(axis, 0, product(parts)), Unmerge(axis, parts)]
        lower, upper, axis = lower[taken:], upper[made:], axis + made
    return list(View(source).then(*chain).chain)


def regroup(groups: Iterable[Iterable[int]]) -> list[Transform]:
    """One axis for each group of axes, in the order given."""
    runs = [tuple(group) for group in groups]
    order = Permute(tuple(axis for run in runs for axis in run))
    return [order, *(Merge(axis, len(run)) for axis, run in enumerate(runs))]


def broadcast(source: Shape, target: Shape) -> list[Transform]:
    """NumPy's broadcasting."""
    missing = len(target) - len(source)
    if missing < 0:
        raise ShapeError(f"cannot broadcast {source} to {target}")
    pairs = enumerate(zip((1,) * missing + source, target, strict=True))
    repeats = [Broadcast(axis, wanted) for axis, (size, wanted) in pairs if size != wanted]
    return [*[Merge(0, 0)] * missing, *repeats]


def fit(axis: int, size: Size, before: Size, length: Size, fill: float = 0.0) -> list[Transform]:
    """Pads or crops an axis of `size` to `length` elements that start `before` ahead of it."""
    pad = Pad(axis, maximum(before, 0), maximum(length - before - size, 0), fill)
    return [pad, Slice(axis, maximum(-before, 0), length)]


def _inside(whole: Size, start: Size, end: Size, *lengths: Size) -> list[Condition]:
    return [
        Condition(0, "<=", start, "a range cannot start ahead of its axis"),
        Condition(end, "<=", whole, "a range cannot pass the end of its axis"),
        *(Condition(0, "<=", length, "a length cannot be negative") for length in lengths),
    ]


def _matching_runs(lower: list[Size], upper: list[Size]) -> tuple[int, int]:
    """The shortest leading runs of two shapes that hold the same number of elements."""
    if lower[:1] == upper[:1]:
        return 1, 1
    if lower[:1] == [1] or upper[:1] == [1]:
        return (1, 0) if lower[:1] == [1] else (0, 1)
    taken = made = 1
    while taken <= len(lower) and made <= len(upper):
        have, want = product(lower[:taken]), product(upper[:made])
        if have == want:
            return taken, made
        needs_more = exact_quotient(have, want) is None if is_open(have, want) else have < want
        taken, made = (taken + 1, made) if needs_more else (taken, made + 1)
    if is_open(*lower, *upper):
        # Keep the axes that agree at the far end out of it.
        pairs = zip(reversed(lower[1:]), reversed(upper[1:]), strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return len(lower) - shared, len(upper) - shared
    raise ShapeError(f"cannot reshape {tuple(lower)} to {tuple(upper)}")


def _splice(items: tuple[T, ...], axis: int, count: int, *new: T) -> tuple[T, ...]:
    if axis < 0 or axis + count > len(items):
        raise IndexError(axis)
    return (*items[:axis], *new, *items[axis + count :])
