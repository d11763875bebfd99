"""Each thread loops over its share of the terms. Then threads merge, and one runs the epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.access import ThreadTile
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.tiles import Tile, places, reduce_together
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.lowering.kernels.reduce.combiners import Terms, combiners_of
from rockfuse.lowering.kernels.reduce.config import THREADS, ReduceConfig
from rockfuse_dialects import attributes
from rockfuse_dialects.sizes import ceil_div


def launch(body: Body, chip: Chip) -> Launch:
    config = ReduceConfig(**attributes.get(body.function, "config"))
    kept, _ = config.tilings(body.space, body.reduced)
    shown = {"tile": math.prod(config.kept_tile), "reducers": config.reducers}
    return Launch(
        THREADS, [ceil_div(kept.count, config.owners)], shown, partial(_emit, body, config)
    )


def _emit(body: Body, config: ReduceConfig, kernel: KernelBuilder, buffers: Buffers) -> None:
    kept, _ = config.tilings(body.space, body.reduced)
    totals = _totals(body, config, kernel, buffers) if body.reductions else {}
    (place,) = places(kernel, config.layout(1).without(0))
    number, thread_tile = kernel.workgroup * config.owners + place.at[1], ThreadTile(kept.tile)
    with kernel.when(kernel.test(place.owned)):
        tensors = Tensors(kernel, buffers, thread_tile, totals)
        for write in tensors.results(body.stores, *kept.place(number, thread_tile.offsets)):
            write.commit()


def _totals(
    body: Body, config: ReduceConfig, kernel: KernelBuilder, buffers: Buffers
) -> dict[ir.Value, Value]:
    kept, reduced = config.tilings(body.space, body.reduced)
    reducer, owner, _ = places(kernel, config.layout(1))[0].at
    block, rank = ThreadTile(reduced.tile + kept.tile), len(reduced.tile)
    results, unused = kept.place(kernel.workgroup * config.owners + owner, block.offsets[rank:])

    combiners = combiners_of(body.reductions, results, block)
    starts = [combiner.start(math.prod(kept.tile)) for combiner in combiners]
    steps = ceil_div(reduced.count, config.reducers)
    with kernel.loop(steps, [value for state in starts for value in state]) as loop:
        own, outside = reduced.place(loop.step * config.reducers + reducer, block.offsets[:rank])
        terms = Terms(Tensors(kernel, buffers, block), results + own, outside, unused)
        pairs = zip(combiners, _regrouped(loop.carried, starts), strict=True)
        loop.carried = [value for each, state in pairs for value in each.add(state, terms)]

    totals: dict[ir.Value, Value] = {}
    for combiner, state in zip(combiners, _regrouped(loop.carried, starts), strict=True):
        parts = [
            Tile(kernel, config.layout(value.width), [value]) for value in combiner.mergeable(state)
        ]
        merged = reduce_together(parts, 0, combiner.merge)
        totals |= combiner.results([tile.vector for tile in merged])
    return totals


def _regrouped(values: Sequence[Value], like: list[list[Value]]) -> list[list[Value]]:
    remaining = iter(values)
    return [[next(remaining) for _ in state] for state in like]
