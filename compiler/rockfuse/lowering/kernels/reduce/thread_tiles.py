"""Grows a thread tile one axis at a time, for as long as that saves memory instructions.

That one rule finds 16-byte vectors, and the register block of a transposition.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.kernels.reduce.nest import BUSY_THREADS, Extents, LoopNest
from rockfuse_dialects.sizes import is_open

_MAX_TERMS = 128
# A tile must save this share of the instructions to be worth its registers.
_MIN_GAIN = 0.12
# The results of one vector, which a thread may take even if that leaves the chip few threads.
_ONE_VECTOR = 8
# An axis up to this size may be taken whole, as a filter's row is.
_MAX_WHOLE_AXIS = 7
# Those of a 3x3 window.
_MAX_LOADS_IN_FLIGHT = 9


def grown(nest: LoopNest) -> Extents:
    return _unrolled(nest, _cheapest(nest, _MAX_TERMS))


def one_vector(nest: LoopNest) -> Extents:
    return _cheapest(nest, _ONE_VECTOR)


def _cheapest(nest: LoopNest, max_terms: int) -> Extents:
    def memory_instructions(tile: Extents) -> float:
        in_loop = sum(read.instructions(tile) for read in nest.loop_footprints)
        in_epilogue = sum(touch.instructions(tile) for touch in nest.epilogue_footprints)
        return in_loop * nest.steps(tile) + in_epilogue * nest.epilogues(tile)

    tile = (1,) * len(nest.sizes)
    while True:
        larger = [
            candidate for candidate in _larger(nest, tile) if _fits(nest, candidate, max_terms)
        ]
        # Later axes win a tie: they are the contiguous ones.
        best = min(reversed(larger), key=memory_instructions, default=tile)
        if memory_instructions(best) > memory_instructions(tile) * (1 - _MIN_GAIN):
            return tile
        tile = best


def _larger(nest: LoopNest, tile: Extents) -> Iterator[Extents]:
    for axis, (size, own) in enumerate(zip(nest.sizes, tile, strict=True)):
        whole = [size] if own < size <= _MAX_WHOLE_AXIS else []
        for extent in sorted({2 * own, 4 * own, 8 * own, *whole}):
            if nest.suits(axis, extent) and extent <= _longest_run(nest, axis):
                yield _with(tile, axis, extent)


def _longest_run(nest: LoopNest, axis: int) -> float:
    """Along the results' rows, more than one vector would part the lanes' accesses."""
    along = [touch for touch in nest.epilogue_footprints if touch.strides[axis] == 1]
    if axis != nest.kept - 1 or not along:
        return math.inf
    if math.prod(nest.sizes[nest.kept :]) > _MAX_TERMS:  # the loop's reads outweigh the stores
        along += [read for read in nest.loop_footprints if read.strides[axis] == 1]
    return ACCESS_BYTES // min(touch.element_bytes for touch in along)


def _unrolled(nest: LoopNest, tile: Extents) -> Extents:
    """Takes more of the reduced axes in each step, so that several loads are in flight."""
    for axis in reversed(range(nest.kept, len(tile))):
        for factor in (nest.sizes[axis] // tile[axis], 4, 2):
            fits = nest.suits if is_open(nest.shape[axis]) else nest.divides
            if not 1 < factor <= _MAX_LOADS_IN_FLIGHT or not fits(axis, tile[axis] * factor):
                continue
            wider = _with(tile, axis, tile[axis] * factor)
            loads = sum(read.instructions(wider) for read in nest.loop_footprints)
            if loads <= _MAX_LOADS_IN_FLIGHT and _fits(nest, wider, _MAX_TERMS):
                tile = wider
                break
    return tile


def _fits(nest: LoopNest, tile: Extents, max_terms: int) -> bool:
    fills_the_chip = (
        math.prod(nest.sizes) // math.prod(tile) >= nest.chip.compute_units * BUSY_THREADS
    )
    is_small = nest.results(tile) <= (1 if nest.merges_moments else _ONE_VECTOR)
    return (fills_the_chip or is_small) and nest.has_registers(tile, max_terms)


def _with(tile: Extents, axis: int, extent: int) -> Extents:
    return (*tile[:axis], extent, *tile[axis + 1 :])
