"""Each thread sweeps over its share of the terms. Then threads merge, and one runs the epilogue.

Where more is done with the totals, as in a softmax, the threads sweep over the same terms again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.access import ThreadTile
from rockfuse.lowering.analysis.body import Body, stored_values
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.tiles import Tile, places, reduce_together
from rockfuse.lowering.emit.tiles.reduction import State
from rockfuse.lowering.emit.values import Value, concat
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.lowering.kernels.reduce.combiners import Terms, combiners_of, shares_count
from rockfuse.lowering.kernels.reduce.config import THREADS, ReduceConfig
from rockfuse.lowering.kernels.reduce.sweeps import Sweep, sweeps_of
from rockfuse_dialects import attributes, index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import bound, ceil_div


def launch(body: Body, chip: Chip) -> Launch:
    config = ReduceConfig(**attributes.get(body.function, "config"))
    kept, _ = config.tilings(body.space, body.reduced)
    shown = {"tile": math.prod(config.kept_tile), "reducers": config.reducers}
    return Launch(
        THREADS, [ceil_div(kept.count, config.owners)], shown, partial(_emit, body, config)
    )


def _emit(body: Body, config: ReduceConfig, kernel: KernelBuilder, buffers: Buffers) -> None:
    kept, _ = config.tilings(body.space, body.reduced)
    totals: dict[ir.Value, Value] = {}
    if body.reductions:
        rows = _Rows(body, config, kernel, buffers)
        for sweep in sweeps_of(body):
            totals |= rows.sweep(sweep)
    if not body.result_stores:
        return
    (place,) = places(kernel, config.layout(1).without(0))
    number, thread_tile = kernel.workgroup * config.owners + place.at[1], ThreadTile(kept.tile)
    with kernel.when(kernel.test(place.owned)):
        tensors = Tensors(kernel, buffers, thread_tile, totals)
        for write in tensors.results(body.result_stores, *kept.place(number, thread_tile.offsets)):
            write.commit()


class _Rows:
    """A thread's share of the terms of its results."""

    def __init__(
        self, body: Body, config: ReduceConfig, kernel: KernelBuilder, buffers: Buffers
    ) -> None:
        self._config, self._kernel = config, kernel
        self._kept, self._reduced = config.tilings(body.space, body.reduced)
        self._reducer, owner, _ = places(kernel, config.layout(1))[0].at
        self._block = ThreadTile(self._reduced.tile + self._kept.tile)
        offsets = self._block.offsets[len(self._reduced.tile) :]
        self._results, self._unused = self._kept.place(
            kernel.workgroup * config.owners + owner, offsets
        )
        self._steps = ceil_div(self._reduced.count, config.reducers)
        self._tensors = Tensors(
            kernel, buffers, self._block, rounded=stored_values(body.term_stores)
        )

    def sweep(self, sweep: Sweep) -> dict[ir.Value, Value]:
        """Gives the totals, which every thread of a row then has."""
        combiners = combiners_of(
            sweep.reductions, lambda op: shares_count(op, self._results, self._block)
        )
        states: list[State] = [combiner.start(math.prod(self._kept.tile)) for combiner in combiners]

        def take(step: Index, tensors: Tensors, states: Sequence[State]) -> list[State]:
            terms = self._terms(step, tensors)
            guards = terms.unused + terms.outside
            writes = tensors.results(sweep.stores, terms.at, guards)
            added = [each.add(state, terms) for each, state in zip(combiners, states, strict=True)]
            for write in writes:
                write.commit()
            return added

        if self._config.unrolled:  # so later sweeps find the row in registers
            for step in range(bound(self._steps)):
                states = take(index.constant(step), self._tensors, states)
        else:
            with self._kernel.loop(self._steps, _flat(states)) as loop:
                carried = _regrouped(loop.carried, states)
                loop.carried = _flat(take(loop.step, self._tensors.anew(), carried))
            states = _regrouped(loop.carried, states)

        totals: dict[ir.Value, Value] = {}
        for combiner, state in zip(combiners, states, strict=True):
            values = combiner.mergeable(state)
            parts = [Tile(self._kernel, self._config.layout(v.width), [v]) for v in values]
            merged = reduce_together(parts, 0, combiner.merge)
            totals |= combiner.results([tile.vector for tile in merged])
        if sweep.is_followed:
            repeats = math.prod(self._reduced.tile)
            self._tensors.provide({key: concat([total] * repeats) for key, total in totals.items()})
        return totals

    def _terms(self, step: Index, tensors: Tensors) -> Terms:
        offsets = self._block.offsets[: len(self._reduced.tile)]
        own, outside = self._reduced.place(step * self._config.reducers + self._reducer, offsets)
        return Terms(tensors, self._results + own, outside, self._unused)


def _flat(states: Sequence[State]) -> list[Value]:
    return [value for state in states for value in state]


def _regrouped(values: Sequence[Value], like: Sequence[State]) -> list[State]:
    remaining = iter(values)
    return [[next(remaining) for _ in state] for state in like]
