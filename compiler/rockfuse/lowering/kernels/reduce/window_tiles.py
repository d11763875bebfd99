"""The thread tile for windows that overlap, as in pooling and depthwise convolution.

Reuse needs several results and a whole row of taps at once, which growing a tile would not find.
"""

from __future__ import annotations

import itertools
import math

from rockfuse.lowering.kernels.reduce.nest import Extents, Footprint, LoopNest
from rockfuse_dialects.sizes import ceil_div, is_open

_MAX_TERMS = 1024
# A thread's results along one axis.
_MAX_EXTENT = 8
# Threads per compute unit that keep its arithmetic busy.
_COMPUTING_THREADS = 256
# With their addresses and masks; fitted to depthwise convolutions on NVIDIA's Hopper.
_ACCESS_INSTRUCTIONS, _STEP_INSTRUCTIONS, _THREAD_INSTRUCTIONS = 4, 16, 64


def best(nest: LoopNest) -> Extents | None:
    """None if no windows overlap."""
    window = nest.sizes[nest.kept :]
    if is_open(*nest.shape[nest.kept :]) or math.prod(window) > _MAX_TERMS:
        return None
    reads_and_axes = itertools.product(nest.loop_footprints, range(nest.kept))
    slides = [(read, axis) for read, axis in reads_and_axes if _slides(nest, read, axis)]
    if not slides:
        return None
    windowed_reads, sliding_axes = zip(*slides, strict=True)

    def extents(axis: int) -> list[int]:
        if axis in sliding_axes:
            return list(range(1, min(_MAX_EXTENT, nest.sizes[axis]) + 1))
        widest = max(one.widths[axis] for one in nest.loop_footprints + nest.epilogue_footprints)
        # As a group's filters share their pixels.
        shares_reads = not any(read.strides[axis] for read in windowed_reads)
        return [n for n in (1, 2, 4, 8) if (shares_reads or n <= widest) and nest.suits(axis, n)]

    # The whole window, or only its last axes.
    taps = [(1,) * first + window[first:] for first in range(len(window))]
    results = itertools.product(*map(extents, range(nest.kept)))
    tiles = (kept + reduced for kept in results for reduced in taps)
    fitting = (tile for tile in tiles if nest.has_registers(tile, _MAX_TERMS))
    return min(fitting, key=lambda tile: _instructions(nest, tile), default=None)


def _slides(nest: LoopNest, read: Footprint, axis: int) -> bool:
    """Whether neighbouring results along the axis read some of the same elements."""
    for taps in range(nest.kept, len(nest.sizes)):
        extents = {axis: min(nest.sizes[axis], _MAX_EXTENT), taps: nest.sizes[taps]}
        tile = tuple(extents.get(own, 1) for own in range(len(nest.sizes)))
        if read.strides[axis] and read.strides[taps] and read.elements(tile) < math.prod(tile):
            return True
    return False


def _instructions(nest: LoopNest, tile: Extents) -> float:
    """Of the whole chip, which takes no less time when it has too few threads."""

    def moving(footprint: Footprint) -> float:
        # Where a thread's run takes several accesses, each of a wave's spans more cache lines.
        pairs = zip(tile[: nest.kept], footprint.strides, strict=False)
        run = max((extent * stride for extent, stride in pairs if stride in (1, 2)), default=1)
        cache_lines = ceil_div(run, footprint.vector_width(tile))
        conversions = footprint.elements(tile) * (footprint.element_bytes < 4)
        return footprint.instructions(tile) * cache_lines * _ACCESS_INSTRUCTIONS + conversions

    threads = nest.epilogues(tile)
    step = math.prod(tile) * nest.totals + sum(map(moving, nest.loop_footprints))
    loop = nest.steps(tile) // threads * (step + _STEP_INSTRUCTIONS)
    thread = loop + sum(map(moving, nest.epilogue_footprints)) + _THREAD_INSTRUCTIONS
    return thread * max(threads, nest.chip.compute_units * _COMPUTING_THREADS)
