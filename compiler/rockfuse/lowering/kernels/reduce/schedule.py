"""Chooses how threads share the work of a reduction kernel, from its accesses alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rockfuse.build.options import Options
from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.analysis.body import Body, reads_of, write_of
from rockfuse.lowering.kernels.reduce import row_tiles, thread_tiles, window_tiles
from rockfuse.lowering.kernels.reduce.config import THREADS, ReduceConfig
from rockfuse.lowering.kernels.reduce.nest import BUSY_THREADS, LoopNest
from rockfuse.lowering.kernels.reduce.sweeps import sweeps_of
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import (
    Shape,
    bound,
    ceil_div,
    is_open,
    narrowest,
    product,
    shrunk,
    typical,
)
from rockfuse_dialects.transforms import Coordinates, Transform, View, regroup

# A window's loop is unrolled, so each term must take only a few plain ops.
_MAX_WINDOW_OPS = 6
# Fewer results than this in a row, as a filter's taps are, cannot keep lanes side by side.
_MIN_ROW = 8
# Fewer terms than this are not worth sharing among lanes, and fewer steps among any threads.
_MIN_TERMS_FOR_LANES, _MIN_SHARED_STEPS = 16, 8
# So many lanes with 16 bytes each read a whole cache line.
_LANES_PER_LINE = 8
# The terms of a row that a thread should keep in registers, and that it can.
_HELD_TERMS, _MAX_HELD_TERMS = 32, 64


def schedule(body: Body, options: Options, spill_retries: int) -> None:
    attributes.put(body.function, config=_config(body, options.chip, spill_retries))


def _config(body: Body, chip: Chip, spill_retries: int) -> ReduceConfig:
    if any(attributes.get(op, "untiled") for op in body.reductions):
        return ReduceConfig((), (), (1,) * len(body.space), (1,) * len(body.reduced), 1, False)
    kept, reduced = _coalesced_axes(body)
    shape, rank = kept.shape + reduced.shape, len(kept.shape)
    axes = access.axes(shape)
    results, terms = kept.locate(axes[:rank])[0], reduced.locate(axes[rank:])[0]
    in_loop, in_epilogue = _loop_accesses(body, results + terms), _epilogue_accesses(body, results)
    merges = any(len(op.operands) == len(rock.MOMENTS) for op in body.reductions)
    nest = LoopNest(
        shape, rank, in_loop, in_epilogue, len(body.reductions), chip, spill_retries, merges
    )

    if len(sweeps_of(body)) > 1 and (config := _in_registers(nest, kept, reduced)):
        return config
    tile = None
    if not body.term_stores:
        tile = row_tiles.best(nest) or (window_tiles.best(nest) if _has_light_terms(body) else None)
    if tile:
        lanes_reduce = False
    else:
        tile, lanes_reduce = thread_tiles.grown(nest), _lanes_should_reduce(nest)
    counts = list(map(ceil_div, shape, tile))
    owners, steps = product(counts[:rank]), product(counts[rank:])
    modest = shrunk(*shape)
    reducers = _reducers(typical(owners, modest), typical(steps, modest), lanes_reduce, chip)
    if is_open(owners, steps):
        # A call with few, long sums wants more. It gets them as far as a typical one has the room.
        narrow = narrowest(owners, steps)
        wanted = _reducers(typical(owners, narrow), typical(steps, narrow), lanes_reduce, chip)
        while (
            reducers < wanted
            and 2 * reducers * typical(owners) <= chip.compute_units * BUSY_THREADS
        ):
            reducers *= 2
    return ReduceConfig(kept.chain, reduced.chain, tile[:rank], tile[rank:], reducers, lanes_reduce)


def _in_registers(nest: LoopNest, kept: View, reduced: View) -> ReduceConfig | None:
    """With enough threads on each row to hold it, if a workgroup has so many."""
    tile, lanes_reduce, rank = thread_tiles.one_vector(nest), _lanes_should_reduce(nest), nest.kept
    counts = list(map(ceil_div, nest.shape, tile))
    owners, vectors = product(counts[:rank]), bound(product(counts[rank:]))
    if vectors > 2 * typical(product(counts[rank:])):
        return None
    reducers = _reducers(typical(owners, shrunk(*nest.shape)), vectors, lanes_reduce, nest.chip)
    most = THREADS if lanes_reduce else THREADS // _LANES_PER_LINE

    def held() -> int:
        return ceil_div(vectors, reducers) * math.prod(tile) << nest.spill_retries

    while held() > _HELD_TERMS and reducers < most:
        reducers *= 2
    if held() > _MAX_HELD_TERMS:
        return None
    chains = (kept.chain, reduced.chain)
    return ReduceConfig(*chains, tile[:rank], tile[rank:], reducers, lanes_reduce, unrolled=True)


def _loop_accesses(body: Body, at: Coordinates) -> list[Access]:
    operands = (operand for op in body.reductions for operand in op.operands)
    found = [read for operand in operands for read in access.loads(operand, at)]
    for store in body.term_stores:
        found += reads_of(store, at)
    return [*dict.fromkeys(found), *(write_of(store, at) for store in body.term_stores)]


def _epilogue_accesses(body: Body, at: Coordinates) -> list[Access]:
    return [*body.epilogue_reads(at), *body.writes(at)]


def _coalesced_axes(body: Body) -> tuple[View, View]:
    """The kept axes and the reduced ones, each as few as the accesses allow."""
    axes, rank = access.axes(body.space + body.reduced), len(body.space)
    accesses = _loop_accesses(body, axes) + _epilogue_accesses(body, axes[:rank])
    return (
        View(body.space).then(*_coalesce(body.space, axes[:rank], accesses)),
        View(body.reduced).then(*_coalesce(body.reduced, axes[rank:], accesses)),
    )


def _coalesce(shape: Shape, axes: Sequence[Index], accesses: list[Access]) -> list[Transform]:
    """Merges neighbouring axes that every access walks as one."""
    masked = {variable for one in accesses for guard in one.guards for variable in guard.variables}

    def continues(group: list[int], axis: int) -> bool:
        size, major = shape[axis], next((i for i in reversed(group) if shape[i] != 1), None)
        if size == 1 or major is None:
            return True
        return masked.isdisjoint(axes[major].variables | axes[axis].variables) and all(
            one.stride(axes[major]) == one.stride(axes[axis]) * typical(size) for one in accesses
        )

    groups: list[list[int]] = []
    for axis in range(len(shape)):
        if groups and continues(groups[-1], axis):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return regroup(groups)


def _has_light_terms(body: Body) -> bool:
    pending = [op.operands[0] for op in body.reductions]
    names: list[str] = []
    while pending and len(names) <= _MAX_WINDOW_OPS:
        base = rock.split_view(pending.pop())[0]
        if (name := rock.producer(base)) and name != "arith.constant":
            names.append(name)
            pending += base.owner.operands
    plain = all(name.startswith("arith.") and name != "arith.divf" for name in names)
    return plain and len(names) <= _MAX_WINDOW_OPS


def _lanes_should_reduce(nest: LoopNest) -> bool:
    """Whether some read is coalesced only if neighbouring lanes take neighbouring terms."""
    if math.prod(nest.sizes[nest.kept :]) < _MIN_TERMS_FOR_LANES:
        return False
    has_row = nest.kept > 0 and nest.sizes[nest.kept - 1] >= _MIN_ROW
    return any(
        read.strides[-1] == 1 and not (has_row and read.strides[nest.kept - 1] <= 1)
        for read in nest.loop_footprints
    )


def _reducers(owners: int, steps: int, lanes_reduce: bool, chip: Chip) -> int:
    """Enough threads on each sum to fill the chip, while a wave still reads whole cache lines."""
    side_by_side = 1 if lanes_reduce else min(_LANES_PER_LINE, 1 << (owners - 1).bit_length())
    reducers = 1
    while reducers < THREADS // side_by_side and 2 * reducers <= steps:
        chip_is_idle = owners * reducers < chip.compute_units * BUSY_THREADS // 2
        fills_a_wave = lanes_reduce and reducers < chip.wave_size
        if not fills_a_wave and not (chip_is_idle and steps >= _MIN_SHARED_STEPS):
            break
        reducers *= 2
    return reducers
