"""A tile in LDS."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rockfuse.hardware.layouts import Layout
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, Guards
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles.tile import Place, Tile, places
from rockfuse.lowering.emit.values import Value, concat
from rockfuse_dialects import index
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import row_major_strides


@dataclass(frozen=True)
class SharedTile:
    """`address` takes an element's coordinates to its byte in LDS. Vector widths follow from it."""

    kernel: KernelBuilder
    element: str
    address: Callable[..., Index]

    @staticmethod
    def allocate(kernel: KernelBuilder, element: str, shape: Sequence[int]) -> SharedTile:
        """Row-major, in the present scope."""
        size = element_bytes(element)
        start = kernel.lds.allocate(math.prod(shape) * size)
        strides = [stride * size for stride in row_major_strides(shape)]
        return SharedTile(kernel, element, lambda *at: index.weighted_sum(at, strides, start))

    def window(self, *origin: Index | int) -> SharedTile:
        """The part from `origin` on. A layout with fewer axes than that has the first ones."""

        def address(*at: Index) -> Index:
            own = (*at, *[index.ZERO] * (len(origin) - len(at)))
            return self.address(*(place + start for place, start in zip(own, origin, strict=True)))

        return replace(self, address=address)

    def load(self, layout: Layout, *, widen: bool = False) -> Tile:
        """With `widen`, runs that lie within one aligned vector take one load."""
        fragments, most = [], ACCESS_BYTES if widen else 1
        for place in places(self.kernel, layout):
            runs, positions = access.loaded_runs(self._access(place, ()), place.thread_tile, most)
            loaded = [self.kernel.lds.load(self._byte(run), self.element, n) for run, n in runs]
            fragments.append(concat(loaded)[positions])
        return Tile(self.kernel, layout, fragments)

    def store(
        self, tile: Tile, *, where: Callable[[Place], Guards] = lambda place: place.owned
    ) -> None:
        """By default, only the thread that owns an element writes it."""
        assert tile.element == self.element
        by_guards: defaultdict[Guards, list[tuple[Access, Value]]] = defaultdict(list)
        for place, fragment in tile.pieces():
            target = self._access(place, where(place))
            for run, picks in access.stored_runs(target, place.thread_tile):
                by_guards[run.guards].append((run, fragment[picks]))
        for guards, writes in by_guards.items():
            with self.kernel.when(self.kernel.test(guards)):
                for run, values in writes:
                    self.kernel.lds.store(values, self._byte(run))

    def _access(self, place: Place, guards: Guards) -> Access:
        return Access(self.address(*place.at) // element_bytes(self.element), guards, self.element)

    def _byte(self, run: Access) -> Index:
        return run.offset * element_bytes(self.element)
