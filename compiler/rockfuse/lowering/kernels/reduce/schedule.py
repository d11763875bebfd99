"""Chooses how threads share the work of a loop kernel, from its accesses alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.kernels.reduce import thread_tiles
from rockfuse.lowering.kernels.reduce.kernel import THREADS, ReduceConfig
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Shape, Symbol, bounds, ceil_div, volume
from rockfuse_dialects.transforms import Transform, View, regroup

# A window's loop is unrolled, so each term must take only a few plain ops.
_MAX_WINDOW_OPS = 6
# Fewer results than this in a row, as a filter's taps are, cannot keep lanes side by side.
_MIN_ROW = 8


def schedule(body: Body, chip: Chip, spill_retries: int = 0) -> ReduceConfig:
    """Each step of `spill_retries` halves what a thread may hold."""
    if any(attributes.get(op, "untiled") for op in body.reductions):
        return ReduceConfig((), (), (1,) * len(body.space), (1,) * len(body.reduced), 1, False)
    split = len(body.space)
    axes = access.axes(body.space + body.reduced)
    accesses = _accesses(body, axes[:split], axes[split:])
    kept = View(body.space).then(*_coalesce(body.space, axes[:split], accesses))
    reduced = View(body.reduced).then(*_coalesce(body.reduced, axes[split:], accesses))

    split, shape = len(kept.shape), kept.shape + reduced.shape
    axes = access.axes(shape)
    accesses = _accesses(body, kept.locate(axes[:split])[0], reduced.locate(axes[split:])[0])
    inner = accesses[: len(accesses) - len(_accesses(body, kept.locate(axes[:split])[0], None))]
    has_row = split > 0 and bounds(shape)[split - 1] >= _MIN_ROW
    lanes_reduce = volume(reduced.shape) >= 16 and any(
        it.stride(axes[-1]) == 1 and not (has_row and it.stride(axes[split - 1]) <= 1)
        for it in inner
    )
    outer = accesses[len(inner) :]
    nest = thread_tiles.Nest(shape, split, inner, outer, len(body.reductions), chip, spill_retries)
    if _has_light_terms(body) and (tile := thread_tiles.for_windows(nest)):
        lanes_reduce = False
    else:
        tile = thread_tiles.grown(nest)

    sizes = bounds(shape)
    owners = math.prod(map(ceil_div, sizes[:split], tile))
    steps = math.prod(map(ceil_div, sizes[split:], tile[split:]))
    reducers = _reducers(owners, steps, lanes_reduce, chip)
    return ReduceConfig(
        kept.chain, reduced.chain, tile[:split], tile[split:], reducers, lanes_reduce
    )


def _accesses(
    body: Body, kept: tuple[Index, ...], reduced: tuple[Index, ...] | None
) -> list[Access]:
    """What the reductions read, if `reduced` is given, and then what the epilogue touches."""
    sources = (
        [] if reduced is None else [(op.operands[0], kept + reduced) for op in body.reductions]
    )
    inner = dict.fromkeys(read for source in sources for read in access.loads(*source))
    return [*inner, *body.epilogue_reads(kept), *body.writes(kept)]


def _has_light_terms(body: Body) -> bool:
    pending = [op.operands[0] for op in body.reductions]
    names: list[str] = []
    while pending and len(names) <= _MAX_WINDOW_OPS:
        base = rock.split_view(pending.pop())[0]
        if (name := rock.producer(base)) and name != "arith.constant":
            names.append(name)
            pending += base.owner.operands
    plain = all(it.startswith("arith.") and it != "arith.divf" for it in names)
    return plain and len(names) <= _MAX_WINDOW_OPS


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
        starved = (
            owners * reducers < chip.compute_units * thread_tiles.BUSY_THREADS // 2 and steps >= 8
        )
        if not starved and not (lanes_reduce and reducers < chip.wave_size):
            break
        reducers *= 2
    return reducers
