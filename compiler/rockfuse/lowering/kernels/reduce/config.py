"""How the threads of a reduction kernel share its work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from rockfuse.hardware.layouts import Digit, Layout
from rockfuse.lowering.analysis import access
from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Shape, Size, ceil_div, product
from rockfuse_dialects.transforms import Coordinates, Transform, View

THREADS = 256


@dataclass(frozen=True)
class ReduceConfig:
    """`kept` and `reduced` regroup the axes; the thread tiles say how much of each one takes.

    `reducers` threads share each thread tile of results. They are neighbours if `lanes_reduce`.
    An `unrolled` loop keeps each thread's terms in registers from one sweep to the next.
    """

    kept: tuple[Transform, ...]
    reduced: tuple[Transform, ...]
    kept_tile: tuple[int, ...]
    reduced_tile: tuple[int, ...]
    reducers: int
    lanes_reduce: bool
    unrolled: bool = False

    @property
    def owners(self) -> int:
        """The thread tiles of results that a workgroup has."""
        return THREADS // self.reducers

    def layout(self, width: int) -> Layout:
        """That of a workgroup's partial results: (reducer, owner, element)."""
        reducers, owners = Digit(0, self.reducers), Digit(1, self.owners)
        threads = (owners, reducers) if self.lanes_reduce else (reducers, owners)
        return Layout((self.reducers, self.owners, width), threads, (Digit(2, width),))

    def tilings(self, space: Shape, reduced: Shape) -> tuple[Tiling, Tiling]:
        kept = Tiling(View(space, self.kept), self.kept_tile)
        return kept, Tiling(View(reduced, self.reduced), self.reduced_tile)


@dataclass(frozen=True)
class Tiling:
    """A space cut into tiles that are numbered in row-major order."""

    view: View
    tile: tuple[int, ...]

    @cached_property
    def counts(self) -> list[Size]:
        return list(map(ceil_div, self.view.shape, self.tile))

    @property
    def count(self) -> Size:
        return product(self.counts)

    def place(self, number: Index, offsets: Coordinates) -> tuple[Coordinates, access.Guards]:
        """The coordinates of a tile's elements, and the guards for what overshoots."""
        digits = index.delinearize(number, self.counts)
        at = tuple(d * n + offset for d, n, offset in zip(digits, self.tile, offsets, strict=True))
        guards = access.inside(at, self.view.shape) if at else access.inside((number,), (1,))
        return self.view.locate(at)[0], guards
