"""A reduction kernel as a loop nest, and what a thread tile of it would touch and hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Shape, ceil_div, known_divisor, shrunk, typical_shape

# How much of each axis one thread takes.
Extents = tuple[int, ...]

# Threads per compute unit that keep its memory pipeline full.
BUSY_THREADS = 1024
# What a thread has registers for. Each spill retry halves them.
_MAX_RESULTS, _MAX_TOTALS, _MAX_LOADED_BYTES = 64, 32, 384
# An axis that takes this many tiles wastes little in its last.
_MIN_TILES = 6


class Footprint:
    """What one access touches of a thread tile."""

    def __init__(self, touch: Access, axes: Sequence[Index]) -> None:
        self.element_bytes = element_bytes(touch.element)
        self.strides = [touch.stride(axis) for axis in axes]
        self.widths = [touch.width(axis) for axis in axes]
        # Two elements coincide only if their offsets and all their guards do. Each of those is one
        # 64-bit field of an element's identity.
        fields = [touch, *(Access(guard, (), touch.element) for guard in touch.guards)]
        self._identity_strides = [
            sum(field.stride(axis) << 64 * place for place, field in enumerate(fields))
            for axis in axes
        ]

    def elements(self, tile: Extents) -> int:
        """The distinct ones."""
        identities = {0}
        for stride, extent in zip(self._identity_strides, tile, strict=True):
            if stride and extent > 1:
                identities = {one + stride * step for one in identities for step in range(extent)}
        return len(identities)

    def nbytes(self, tile: Extents) -> int:
        return self.elements(tile) * self.element_bytes

    def instructions(self, tile: Extents) -> float:
        return self.elements(tile) / self.vector_width(tile)

    def vector_width(self, tile: Extents) -> int:
        return max(map(math.gcd, self.widths, tile), default=1)


@dataclass(frozen=True)
class LoopNest:
    """The first `kept` axes are the results'. A loop over the others forms so many `totals`.

    If it `merges_moments`, a term takes far longer to add than to load.
    """

    shape: Shape
    kept: int
    loop_accesses: list[Access]
    epilogue_accesses: list[Access]
    totals: int
    chip: Chip
    spill_retries: int
    merges_moments: bool

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Open ones count as modest: a small call needs many threads, and a large one gets them."""
        return typical_shape(self.shape, shrunk(*self.shape))

    @cached_property
    def loop_footprints(self) -> list[Footprint]:
        return [Footprint(read, access.axes(self.shape)) for read in self.loop_accesses]

    @cached_property
    def epilogue_footprints(self) -> list[Footprint]:
        return [Footprint(touch, access.axes(self.shape)) for touch in self.epilogue_accesses]

    def steps(self, tile: Extents) -> int:
        """Of the loop, over all threads."""
        return math.prod(map(ceil_div, self.sizes, tile))

    def epilogues(self, tile: Extents) -> int:
        return math.prod(map(ceil_div, self.sizes[: self.kept], tile))

    def results(self, tile: Extents) -> int:
        return math.prod(tile[: self.kept])

    def suits(self, axis: int, extent: int) -> bool:
        """Whether tiles of this extent waste little of the axis."""
        return self.divides(axis, extent) or self.sizes[axis] >= _MIN_TILES * extent

    def divides(self, axis: int, extent: int) -> bool:
        return known_divisor(self.shape[axis]) % extent == 0

    def has_registers(self, tile: Extents, max_terms: int) -> bool:
        loaded_bytes = max(
            sum(footprint.nbytes(tile) for footprint in footprints)
            for footprints in (self.loop_footprints, self.epilogue_footprints)
        )
        needs_and_limits = (
            (self.results(tile), _MAX_TOTALS if self.totals else _MAX_RESULTS),
            (self.results(tile) * self.totals, _MAX_RESULTS),
            (math.prod(tile), max_terms),
            (loaded_bytes, _MAX_LOADED_BYTES),
        )
        return all(need << self.spill_retries <= limit for need, limit in needs_and_limits)
