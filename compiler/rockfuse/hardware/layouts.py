"""Register layouts: which thread holds which element of a tile, and in which register.

A layout is two coordinate transforms. An Unmerge splits the numbers of the fragment, of the thread
(its wave, then its lane) and of the element into digits. An Embed weighs those into coordinates.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div
from rockfuse_dialects.transforms import Coordinates


class Digit(NamedTuple):
    """Takes `extent` steps of `stride` along an axis. Without an axis, it counts copies."""

    axis: int | None
    extent: int
    stride: int = 1


Digits = tuple[Digit, ...]
Point = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Each thread holds some fragments, and each fragment is a vector. Digits go slowest first.

    Digits may overshoot an axis. Those registers repeat its start, which costs less than a branch.
    """

    shape: tuple[int, ...]
    threads: Digits
    vector: Digits = ()
    fragments: Digits = ()
    # If set, this many threads take turns at what `threads` numbers, with a fragment each turn.
    dealt_to: int | None = None

    def __post_init__(self) -> None:
        for name in ("threads", "vector", "fragments"):
            kept = tuple(digit for digit in getattr(self, name) if digit.extent > 1)
            object.__setattr__(self, name, kept)

    @cached_property
    def thread_count(self) -> int:
        return self.dealt_to or count(self.threads)

    @property
    def fragment_count(self) -> int:
        return ceil_div(count(self.fragments + self.threads), self.thread_count)

    @cached_property
    def width(self) -> int:
        """The elements in a fragment."""
        return count(self.vector)

    @cached_property
    def copies(self) -> int:
        """How many threads hold each element."""
        return count(along(self.threads, None))

    @cached_property
    def registers(self) -> list[Point]:
        """Where each of a thread's elements lies, counted from its first."""
        assert self.dealt_to is None
        return points(self.fragments + self.vector, len(self.shape))

    def locate(
        self, thread: Index, fragment: int, element: Coordinates
    ) -> tuple[Coordinates, tuple[Index, ...]]:
        """The coordinates of an element, given by its digits, and the guards of ownership.

        Of all the registers that hold an element, the guards are non-negative for just one.
        """
        outer = self.fragments + self.threads
        number = thread + fragment * self.thread_count
        extents = [digit.extent for digit in outer]
        values = (*index.delinearize(number % count(outer), extents), *element)
        pairs = list(zip(outer + self.vector, values, strict=True))

        def total(axis: int | None) -> Index:
            return sum((v * digit.stride for digit, v in pairs if digit.axis == axis), index.ZERO)

        sizes = list(zip(map(total, range(len(self.shape))), self.shape, strict=True))
        guards = [count(outer) - 1 - number, 0 - total(None), *(n - 1 - at for at, n in sizes)]
        return tuple(at % size for at, size in sizes), tuple(g for g in guards if g.low < 0)

    def with_vector(self, *vector: Digit) -> Layout:
        """The same elements in each thread, cut into other fragments."""
        taken = bits(vector)
        rest = [bit for bit in bits(self.fragments + self.vector) if bit not in taken]
        fragments = sorted(rest, key=lambda bit: (bit.axis, -bit.stride))
        return replace(self, vector=vector, fragments=tuple(fragments))

    @property
    def transposed(self) -> Layout:
        """The same registers, for the transpose of a matrix."""

        def swapped(digits: Digits) -> Digits:
            return tuple(d if d.axis is None else d._replace(axis=1 - d.axis) for d in digits)

        threads, vector, fragments = map(swapped, (self.threads, self.vector, self.fragments))
        return Layout(self.shape[::-1], threads, vector, fragments, self.dealt_to)

    def without(self, axis: int) -> Layout:
        """That of a reduction along the axis. Threads that shared it hold copies."""

        def others(digits: Digits) -> Digits:
            return tuple(digit for digit in digits if digit.axis != axis)

        threads = (Digit(None, d.extent) if d.axis == axis else d for d in self.threads)
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        return Layout(shape, tuple(threads), others(self.vector), others(self.fragments))


def count(digits: Iterable[Digit]) -> int:
    return math.prod(digit.extent for digit in digits)


def along(digits: Iterable[Digit], axis: int | None) -> Digits:
    return tuple(digit for digit in digits if digit.axis == axis)


def points(digits: Sequence[Digit], rank: int) -> list[Point]:
    """The coordinates that the digits reach, in counting order."""
    found = []
    for values in itertools.product(*(range(digit.extent) for digit in digits)):
        point = [0] * rank
        for digit, value in zip(digits, values, strict=True):
            if digit.axis is not None:
                point[digit.axis] += value * digit.stride
        found.append(tuple(point))
    return found


def bits(digits: Iterable[Digit]) -> list[Digit]:
    """The same numbering in binary digits. An odd factor stays whole, ahead of its digit's bits."""
    found = []
    for axis, extent, stride in digits:
        power = extent & -extent
        parts = [(extent // power, power)] * (extent > power)
        parts += [(2, 1 << shift) for shift in reversed(range(power.bit_length() - 1))]
        found += [Digit(axis, n, 1 if axis is None else stride * step) for n, step in parts]
    return found


def packed(digits: Digits, axis: int, stride: int) -> Digits:
    """The digits along an axis get dense strides, of which the least is `stride`."""
    found = []
    for digit in reversed(digits):
        found.append(digit._replace(stride=stride) if digit.axis == axis else digit)
        stride *= digit.extent if digit.axis == axis else 1
    return tuple(reversed(found))
