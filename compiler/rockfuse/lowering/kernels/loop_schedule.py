"""Chooses how threads share the work of a loop kernel, from its accesses alone.

A thread's tile grows, one axis at a time, for as long as that saves memory instructions. That one
rule finds 16-byte vectors, the register block of a transposition, and the reuse in a window.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from rockfuse.chips import Chip
from rockfuse.lowering.kernels import access
from rockfuse.lowering.kernels.access import Access
from rockfuse.lowering.kernels.body import Body
from rockfuse.lowering.kernels.loops import THREADS, LoopConfig
from rockfuse_dialects import attributes
from rockfuse_dialects.attributes import element_bytes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Shape, Symbol, bounds, ceil_div, volume
from rockfuse_dialects.transforms import Transform, View, regroup

_MAX_RESULTS = 64
_MAX_TOTALS = 32
_MAX_TERMS = 128
_MAX_LOADED_BYTES = 384
# A tile must save this share of the instructions to be worth its registers.
_MIN_GAIN = 0.12
# Threads per compute unit that keep its memory pipeline full.
_BUSY_THREADS = 1024


def schedule(body: Body, chip: Chip, restraint: int = 0) -> LoopConfig:
    """Each step of `restraint` halves what a thread may hold."""
    if any(attributes.get(op, "untiled") for op in body.reductions):
        return LoopConfig((), (), (1,) * len(body.space), (1,) * len(body.reduced), 1, False)
    split = len(body.space)
    axes = access.axes(body.space + body.reduced)
    accesses = _accesses(body, axes[:split], axes[split:])
    kept = View(body.space).then(*_coalesce(body.space, axes[:split], accesses))
    reduced = View(body.reduced).then(*_coalesce(body.reduced, axes[split:], accesses))

    split, shape = len(kept.shape), kept.shape + reduced.shape
    axes = access.axes(shape)
    accesses = _accesses(body, kept.locate(axes[:split])[0], reduced.locate(axes[split:])[0])
    inner = accesses[: len(accesses) - len(_accesses(body, kept.locate(axes[:split])[0], None))]
    lanes_reduce = volume(reduced.shape) >= 16 and any(
        it.stride(axes[-1]) == 1 and not (split and it.stride(axes[split - 1]) <= 1) for it in inner
    )
    search = _Search(body, shape, split, axes, inner, accesses[len(inner) :], chip, restraint)
    tile = search.run()

    sizes = bounds(shape)
    owners = math.prod(map(ceil_div, sizes[:split], tile))
    steps = math.prod(map(ceil_div, sizes[split:], tile[split:]))
    reducers = _reducers(owners, steps, lanes_reduce, chip)
    return LoopConfig(kept.chain, reduced.chain, tile[:split], tile[split:], reducers, lanes_reduce)


def _accesses(
    body: Body, kept: tuple[Index, ...], reduced: tuple[Index, ...] | None
) -> list[Access]:
    """What the reductions read, if `reduced` is given, and then what the epilogue touches."""
    sources = (
        [] if reduced is None else [(op.operands[0], kept + reduced) for op in body.reductions]
    )
    inner = dict.fromkeys(read for source in sources for read in access.loads(*source))
    return [*inner, *body.epilogue_reads(kept), *body.writes(kept)]


def _coalesce(shape: Shape, axes: Sequence[Index], accesses: list[Access]) -> list[Transform]:
    """Merges neighbouring axes that every access walks as one. A symbolic axis goes first."""
    masked = {variable for it in accesses for guard in it.guards for variable in guard.variables}
    order = sorted(range(len(shape)), key=lambda axis: not isinstance(shape[axis], Symbol))
    groups: list[list[int]] = []
    for axis in order:
        size = shape[axis]
        major = (
            next((it for it in reversed(groups[-1]) if shape[it] != 1), None) if groups else None
        )
        if (groups and (size == 1 or major is None)) or (
            major is not None
            and not isinstance(size, Symbol)
            and masked.isdisjoint(axes[major].variables | axes[axis].variables)
            and all(it.stride(axes[major]) == it.stride(axes[axis]) * size for it in accesses)
        ):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return regroup(groups)


def _reducers(owners: int, steps: int, lanes_reduce: bool, chip: Chip) -> int:
    """Enough threads on each sum to fill the chip, while a wave still reads whole cache lines."""
    reducers = 1
    most = THREADS if lanes_reduce else THREADS // min(8, 1 << (owners - 1).bit_length())
    while reducers < most and reducers * 2 <= steps:
        starved = owners * reducers < chip.compute_units * _BUSY_THREADS // 2 and steps >= 8
        if not starved and not (lanes_reduce and reducers < chip.wave_size):
            break
        reducers *= 2
    return reducers


class _Search:
    def __init__(
        self,
        body: Body,
        shape: Shape,
        split: int,
        axes: tuple[Index, ...],
        inner: list[Access],
        outer: list[Access],
        chip: Chip,
        restraint: int,
    ) -> None:
        self.shape, self.sizes, self.split, self.restraint = shape, bounds(shape), split, restraint
        self.totals, self.chip, self.inner_count = len(body.reductions), chip, len(inner)
        self.accesses = inner + outer
        self.strides = [[it.stride(axis) for axis in axes] for it in self.accesses]
        self.widths = [[it.width(axis) for axis in axes] for it in self.accesses]

    def run(self) -> tuple[int, ...]:
        tile = (1,) * len(self.sizes)
        while True:
            current = self._instructions(tile)
            grown = [it for it in self._grown(tile) if self._fits(it)]
            # Later axes win a tie: they are the contiguous ones.
            best = min(reversed(grown), key=self._instructions, default=tile)
            if self._instructions(best) > current * (1 - _MIN_GAIN):
                return self._unrolled(tile)
            tile = best

    def _grown(self, tile: tuple[int, ...]) -> list[tuple[int, ...]]:
        grown = []
        for axis, (size, own) in enumerate(zip(self.sizes, tile, strict=True)):
            symbol = self.shape[axis]
            whole = symbol.scale if isinstance(symbol, Symbol) else size
            for extent in sorted({2 * own, 4 * own, 8 * own, *([size] if own < size <= 7 else [])}):
                if whole % extent == 0 or (whole >= 6 * extent and not isinstance(symbol, Symbol)):
                    grown.append((*tile[:axis], extent, *tile[axis + 1 :]))
        return grown

    def _unrolled(self, tile: tuple[int, ...]) -> tuple[int, ...]:
        """Takes more of the reduced axes in each step, so that several loads are in flight."""
        for axis in reversed(range(self.split, len(tile))):
            for factor in (self.sizes[axis] // tile[axis], 4, 2):
                wider = (*tile[:axis], tile[axis] * factor, *tile[axis + 1 :])
                loads = (
                    sum(self._touched(i, wider)[1] for i in range(self.inner_count))
                    if 1 < factor <= 9
                    else 99
                )
                if loads <= 9 and self.sizes[axis] % wider[axis] == 0 and self._fits(wider):
                    tile = wider
                    break
        return tile

    def _touched(self, number: int, tile: tuple[int, ...]) -> tuple[int, float]:
        """The bytes of a tile that an access touches, and the instructions that this takes."""
        offsets = {0}
        for stride, extent in zip(self.strides[number], tile, strict=True):
            offsets = {offset + stride * step for offset in offsets for step in range(extent)}
        width = max(map(math.gcd, self.widths[number], tile), default=1)
        return len(offsets) * element_bytes(self.accesses[number].element), len(offsets) / width

    def _instructions(self, tile: tuple[int, ...]) -> float:
        tiles = list(map(ceil_div, self.sizes, tile))
        repeats = [math.prod(tiles), math.prod(tiles[: self.split])]
        counts = (self._touched(i, tile)[1] for i in range(len(self.accesses)))
        return sum(count * repeats[i >= self.inner_count] for i, count in enumerate(counts))

    def _fits(self, tile: tuple[int, ...]) -> bool:
        results = math.prod(tile[: self.split]) << self.restraint
        terms = math.prod(tile) << self.restraint
        if results > (_MAX_TOTALS if self.totals else _MAX_RESULTS) or terms > _MAX_TERMS:
            return False
        if results * self.totals > _MAX_RESULTS:
            return False
        loaded = [self._touched(i, tile)[0] << self.restraint for i in range(len(self.accesses))]
        if (
            max(sum(loaded[: self.inner_count]), sum(loaded[self.inner_count :]))
            > _MAX_LOADED_BYTES
        ):
            return False
        # Beyond one vector, a larger tile must leave enough threads.
        spare = volume(self.shape) // math.prod(tile) >= self.chip.compute_units * _BUSY_THREADS
        return spare or math.prod(tile[: self.split]) <= 8
