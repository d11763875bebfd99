"""The thread tile for windows that overlap along the axis that is contiguous in memory.

Pooling and its gradient have those in NCHW. A thread takes a run of a row, so that it loads whole
vectors around its windows, and knows the phase of each pixel under a stride. Such accesses are not
linear, so their instructions are counted as they will be emitted.
"""

from __future__ import annotations

import itertools
import math

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access, ThreadTile
from rockfuse.lowering.kernels.reduce.nest import BUSY_THREADS, Extents, LoopNest
from rockfuse_dialects import index
from rockfuse_dialects.index import Index, Variable
from rockfuse_dialects.sizes import ceil_div, is_open

_ROWS, _COLUMNS = (1, 2), (1, 2, 4, 8)
_MAX_WINDOW, _MAX_TERMS = 27, 128
# With their addresses and masks.
_ACCESS_INSTRUCTIONS, _THREAD_INSTRUCTIONS = 8, 48


def best(nest: LoopNest) -> Extents | None:
    """None if the windows are not of this kind."""
    window = nest.sizes[nest.kept :]
    if not nest.kept or is_open(*nest.shape[nest.kept :]) or math.prod(window) > _MAX_WINDOW:
        return None
    if not nest.loop_accesses or not all(
        _overlaps_along_row(nest, it) for it in nest.loop_accesses
    ):
        return None
    ahead = (1,) * nest.kept
    runs = ((*ahead, *run)[-nest.kept :] for run in itertools.product(_ROWS, _COLUMNS))
    tiles = dict.fromkeys(run + window for run in runs)
    fitting = (tile for tile in tiles if _fits(nest, tile))
    return min(fitting, key=lambda tile: _instructions(nest, tile), default=None)


def _overlaps_along_row(nest: LoopNest, read: Access) -> bool:
    """Whether some taps are neighbours in memory, and the results move on by less than those."""
    axes, steps = access.axes(nest.shape), min(nest.sizes[nest.kept - 1] - 1, max(_COLUMNS))
    last = dict.fromkeys(axes[nest.kept - 1].variables, steps)
    moved = read.offset.evaluate(last) - read.offset.evaluate({})
    taps = zip(axes[nest.kept :], nest.sizes[nest.kept :], strict=True)
    return any(read.stride(axis) == 1 and 0 < moved < steps * size for axis, size in taps)


def _fits(nest: LoopNest, tile: Extents) -> bool:
    suits = all(nest.suits(axis, extent) for axis, extent in enumerate(tile[: nest.kept]))
    return suits and math.prod(tile) * nest.totals << nest.spill_retries <= _MAX_TERMS


def _instructions(nest: LoopNest, tile: Extents) -> float:
    """Of the whole chip, which takes no less time when it has too few threads."""
    thread_tile = ThreadTile(tile)
    own: dict[Variable, Index] = {}
    for number, (axis, extent) in enumerate(zip(access.axes(nest.shape), tile, strict=True)):
        first = index.variable(f"tile{number}", ceil_div(nest.shape[number], extent)) * extent
        own |= dict.fromkeys(axis.variables, first + thread_tile.offsets[number])

    def accesses(touch: Access) -> int:
        """Where a thread's run takes several, each of a wave's spans as many more cache lines."""
        loads, _ = access.loaded_runs(touch.substitute(own), thread_tile, multiple=max(_COLUMNS))
        return len(loads) * ceil_div(tile[nest.kept - 1], 2 * max(width for _, width in loads))

    count = sum(map(accesses, nest.loop_accesses + nest.epilogue_accesses))
    thread = count * _ACCESS_INSTRUCTIONS + _THREAD_INSTRUCTIONS
    return thread * max(nest.epilogues(tile), nest.chip.compute_units * BUSY_THREADS // 2)
