"""How much of each axis one thread of a loop kernel takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Shape, Symbol, bounds, ceil_div, volume

Tile = tuple[int, ...]

# Threads per compute unit that keep its memory pipeline full, and its arithmetic.
BUSY_THREADS, _COMPUTING_THREADS = 1024, 256
_MAX_RESULTS = 64
_MAX_TOTALS = 32
_MAX_TERMS, _MAX_WINDOW_TERMS = 128, 1024
_MAX_LOADED_BYTES = 384
# A tile must save this share of the instructions to be worth its registers.
_MIN_GAIN = 0.12
# With their addresses and masks; fitted to depthwise convolutions on NVIDIA's Hopper.
_ACCESS_INSTRUCTIONS, _STEP_INSTRUCTIONS, _THREAD_INSTRUCTIONS = 4, 16, 64


class Footprint:
    """What one access touches of a tile."""

    def __init__(self, touch: Access, axes: Sequence[Index]) -> None:
        self.element_bytes = element_bytes(touch.element)
        self.strides = [touch.stride(axis) for axis in axes]
        self.widths = [touch.width(axis) for axis in axes]
        # Two elements coincide only if their masks do too: each mask is a digit of one number.
        digits = [touch, *(Access(guard, (), touch.element) for guard in touch.guards)]
        self._steps = [
            sum(it.stride(axis) << 64 * place for place, it in enumerate(digits)) for axis in axes
        ]

    def elements(self, tile: Tile) -> int:
        places = {0}
        for stride, extent in zip(self._steps, tile, strict=True):
            if stride and extent > 1:
                places = {place + stride * step for place in places for step in range(extent)}
        return len(places)

    def nbytes(self, tile: Tile) -> int:
        return self.elements(tile) * self.element_bytes

    def instructions(self, tile: Tile) -> float:
        return self.elements(tile) / self.width(tile)

    def width(self, tile: Tile) -> int:
        return max(map(math.gcd, self.widths, tile), default=1)


@dataclass(frozen=True)
class Nest:
    """Axes before `split` are kept. The loop over the others has `inner` accesses, for `totals`."""

    shape: Shape
    split: int
    inner: list[Access]
    outer: list[Access]
    totals: int
    chip: Chip
    spill_retries: int

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return bounds(self.shape)

    @cached_property
    def footprints(self) -> tuple[list[Footprint], ...]:
        axes = access.axes(self.shape)
        return tuple([Footprint(it, axes) for it in group] for group in (self.inner, self.outer))

    def repeats(self, tile: Tile) -> tuple[int, int]:
        """How often the inner accesses happen, and how often the outer ones."""
        tiles = list(map(ceil_div, self.sizes, tile))
        return math.prod(tiles), math.prod(tiles[: self.split])

    def suits(self, axis: int, extent: int) -> bool:
        """Whether tiles of this extent waste little of the axis."""
        size = self.shape[axis]
        if isinstance(size, Symbol):
            return size.scale % extent == 0
        return size % extent == 0 or size >= 6 * extent

    def has_registers(self, tile: Tile, max_terms: int) -> bool:
        results = math.prod(tile[: self.split]) << self.spill_retries
        return (
            results <= (_MAX_TOTALS if self.totals else _MAX_RESULTS)
            and results * self.totals <= _MAX_RESULTS
            and math.prod(tile) << self.spill_retries <= max_terms
            and all(
                sum(it.nbytes(tile) for it in group) << self.spill_retries <= _MAX_LOADED_BYTES
                for group in self.footprints
            )
        )


def grown(nest: Nest) -> Tile:
    """Grows one axis at a time, for as long as that saves memory instructions.

    That one rule finds 16-byte vectors, and the register block of a transposition.
    """

    def instructions(tile: Tile) -> float:
        groups = zip(nest.footprints, nest.repeats(tile), strict=True)
        return sum(it.instructions(tile) * repeats for group, repeats in groups for it in group)

    tile = (1,) * len(nest.sizes)
    while True:
        larger = [it for it in _larger(nest, tile) if _fits(nest, it)]
        # Later axes win a tie: they are the contiguous ones.
        best = min(reversed(larger), key=instructions, default=tile)
        if instructions(best) > instructions(tile) * (1 - _MIN_GAIN):
            return _unrolled(nest, tile)
        tile = best


def _larger(nest: Nest, tile: Tile) -> Iterator[Tile]:
    for axis, (size, own) in enumerate(zip(nest.sizes, tile, strict=True)):
        for extent in sorted({2 * own, 4 * own, 8 * own, *([size] if own < size <= 7 else [])}):
            if nest.suits(axis, extent):
                yield (*tile[:axis], extent, *tile[axis + 1 :])


def _unrolled(nest: Nest, tile: Tile) -> Tile:
    """Takes more of the reduced axes in each step, so that several loads are in flight."""
    for axis in reversed(range(nest.split, len(tile))):
        for factor in (nest.sizes[axis] // tile[axis], 4, 2):
            wider = (*tile[:axis], tile[axis] * factor, *tile[axis + 1 :])
            if (
                1 < factor <= 9
                and nest.sizes[axis] % wider[axis] == 0
                and sum(it.instructions(wider) for it in nest.footprints[0]) <= 9
                and _fits(nest, wider)
            ):
                tile = wider
                break
    return tile


def _fits(nest: Nest, tile: Tile) -> bool:
    # Beyond one vector, a larger tile must leave enough threads.
    spare = volume(nest.shape) // math.prod(tile) >= nest.chip.compute_units * BUSY_THREADS
    return (spare or math.prod(tile[: nest.split]) <= 8) and nest.has_registers(tile, _MAX_TERMS)


def for_windows(nest: Nest) -> Tile | None:
    """The best tile for windows that overlap; None if they do not.

    Reuse needs several results and a whole row of taps at once, which growing would not find.
    """
    kept, window = range(nest.split), nest.sizes[nest.split :]
    if math.prod(window) > _MAX_WINDOW_TERMS or any(
        isinstance(it, Symbol) for it in nest.shape[nest.split :]
    ):
        return None
    slides = [(it, axis) for it in nest.footprints[0] for axis in kept if _slides(nest, it, axis)]
    if not slides:
        return None
    windowed, sliding = zip(*slides, strict=True)

    def extents(axis: int) -> list[int]:
        if axis in sliding:
            fixed = not isinstance(nest.shape[axis], Symbol)
            return [it for it in range(1, 9) if fixed or nest.suits(axis, it)][: nest.sizes[axis]]
        widest = max(it.widths[axis] for group in nest.footprints for it in group)
        shared = not any(it.strides[axis] for it in windowed)  # as a group's filters share pixels
        return [it for it in (1, 2, 4, 8) if (shared or it <= widest) and nest.suits(axis, it)]

    rows = [(1,) * first + window[first:] for first in range(len(window))]
    tiles = (it + taps for it in itertools.product(*map(extents, kept)) for taps in rows)
    fitting = (it for it in tiles if nest.has_registers(it, _MAX_WINDOW_TERMS))
    return min(fitting, key=lambda it: _window_instructions(nest, it), default=None)


def _slides(nest: Nest, footprint: Footprint, axis: int) -> bool:
    for taps in range(nest.split, len(nest.sizes)):
        extents = {axis: min(nest.sizes[axis], 8), taps: nest.sizes[taps]}
        tile = tuple(extents.get(it, 1) for it in range(len(nest.sizes)))
        moves = footprint.strides[axis] and footprint.strides[taps]
        if moves and footprint.elements(tile) < math.prod(tile):
            return True
    return False


def _window_instructions(nest: Nest, tile: Tile) -> float:
    """Of the whole chip, which takes no less time when it has too few threads."""

    def moving(footprint: Footprint) -> float:
        # Where a thread's run takes several accesses, each of a wave's spans more cache lines.
        pairs = zip(tile[: nest.split], footprint.strides, strict=False)
        run = max((extent * stride for extent, stride in pairs if stride in (1, 2)), default=1)
        spread = ceil_div(run, footprint.width(tile))
        conversions = footprint.elements(tile) * (footprint.element_bytes < 4)
        return footprint.instructions(tile) * spread * _ACCESS_INSTRUCTIONS + conversions

    (steps, threads), (inner, outer) = nest.repeats(tile), nest.footprints
    step = math.prod(tile) * nest.totals + sum(map(moving, inner)) + _STEP_INSTRUCTIONS
    thread = steps // threads * step + sum(map(moving, outer)) + _THREAD_INSTRUCTIONS
    return thread * max(threads, nest.chip.compute_units * _COMPUTING_THREADS)
