"""Attention's gradients. Each forms the weights again, from the log-sum-exp of their rows.

One kernel sums over the keys and another over the queries. That takes seven products where float
atomics would allow five, and it repeats bit for bit.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from rockfuse.hardware.instructions import ROW
from rockfuse.hardware.layouts import Layout
from rockfuse.lowering.emit.tiles import SharedTile, Tile, fragments_of, holding
from rockfuse.lowering.kernels.attention.block import Block
from rockfuse.lowering.kernels.attention.products import Stream, products_for
from rockfuse.lowering.kernels.attention.scores import Scores, finite, only
from rockfuse_dialects import index
from rockfuse_dialects.index import Index


class _Statistics(NamedTuple):
    """What is known of each query."""

    levels: Tile
    deltas: Tile
    remainders: Tile | None
    seeds: Tile | None


def emit_query(block: Block) -> None:
    kernel, operands = block.kernel, block.operands
    keys = Stream(operands.key, held=operands.query, summed=True)
    values = Stream(operands.value, held=operands.output_gradient, of_gradient=True)
    products = products_for(block, [keys, values])
    scores = Scores(block, products.scores)
    rows = products.scores.without(1)
    loaded = [block.held(tensor).load(rows) for tensor in _tensors(block)]
    known = _named(block, _with_levels(block, scores, loaded))

    sums = products.zeros(keys)
    with kernel.loop(block.steps, sums.fragments) as loop, products.step(loop.step):
        step = block.step(loop.step)
        compared, d_weights = products.compare(keys), products.compare(values)
        mask = scores.load_mask(step)
        products.prefetch()
        (compared,) = products.wait([compared], pending=1)
        weights = _weights(scores, scores.logits(compared, mask, step), known)
        d_weights, weights = products.wait([d_weights, weights])
        d_scores = _d_scores(block, weights, d_weights, known, scores.kept(known.seeds, step))
        added = products.add(d_scores, keys, sums.holding(loop.carried))
        if block.wants_score_gradient:
            block.store_once(1, d_scores, step.key)
        loop.carried = products.wait([added])[0].fragments
    d_query = sums.holding(loop.carried).map(lambda x: x * block.attention.scale)
    block.store_slice(0, products.for_epilogue(d_query))


def emit_key_value(block: Block) -> None:
    kernel, operands, attention = block.kernel, block.operands, block.attention
    queries = Stream(operands.query, held=operands.key, summed=True)
    gradients = Stream(operands.output_gradient, held=operands.value, summed=True, of_gradient=True)
    products = products_for(block, [queries, gradients])
    scores = Scores(block, products.scores)
    statistics = _StreamedStatistics(block, scores, products.scores)

    sums = [products.zeros(queries), products.zeros(gradients)]
    with kernel.loop(block.steps, fragments_of(sums)) as loop, products.step(loop.step):
        step, (d_key, d_value) = block.step(loop.step), holding(sums, loop.carried)
        compared, d_weights = products.compare(queries), products.compare(gradients)
        upcoming, mask = statistics.fetch(block.after(loop.step)), scores.load_mask(step)
        products.prefetch()
        known = statistics.load(loop.step)
        (compared,) = products.wait([compared], pending=1)
        weights = _weights(scores, scores.logits(compared, mask, step), known)
        kept = scores.kept(known.seeds, step)
        d_value = products.add(only(kept, weights), gradients, d_value)
        (d_weights,) = products.wait([d_weights], pending=1)
        d_scores = _d_scores(block, weights, d_weights, known, kept)
        d_key = products.add(d_scores, queries, d_key)
        statistics.stage(loop.step + 1, upcoming)
        loop.carried = fragments_of(products.wait([d_key, d_value]))
    d_key, d_value = holding(sums, loop.carried)
    block.store_slice(0, products.for_epilogue(d_key.map(lambda x: x * attention.scale)))
    block.store_slice(1, products.for_epilogue(d_value.map(lambda x: x * attention.gain)))


def _weights(scores: Scores, logits: Tile, known: _Statistics) -> Tile:
    return logits.map(scores.weight, *filter(None, [known.levels, known.remainders]))


def _d_scores(
    block: Block, weights: Tile, d_weights: Tile, known: _Statistics, kept: Tile | None
) -> Tile:
    if kept is not None:
        d_weights = only(kept, d_weights.map(lambda x: x * block.attention.gain))
    return weights.map(operator.mul, d_weights.map(operator.sub, known.deltas))


def _tensors(block: Block) -> list[ir.Value]:
    operands = block.operands
    listed = (operands.logsumexp, operands.delta, operands.remainder, operands.seeds)
    return [tensor for tensor in listed if tensor is not None]


def _with_levels(block: Block, scores: Scores, loaded: Sequence[Tile]) -> list[Tile]:
    """In place of the log-sum-exps, which come first."""
    logarithms = loaded[0].map(finite) if block.attention.safe else loaded[0]
    return [logarithms.map(scores.from_logarithm), *loaded[1:]]


def _named(block: Block, tiles: Sequence[Tile]) -> _Statistics:
    remainders = None if block.operands.remainder is None else tiles[2]
    return _Statistics(
        tiles[0], tiles[1], remainders, None if block.operands.seeds is None else tiles[-1]
    )


class _StreamedStatistics:
    """Those of a step's queries. A thread fetches one query's, and LDS shares them a step later.

    A query past the end has zeros, like its output's gradient, so it adds nothing to any sum.
    """

    def __init__(self, block: Block, scores: Scores, layout: Layout) -> None:
        self._block, self._scores, kernel = block, scores, block.kernel
        queries = block.config.columns
        self._fetched_as = Layout((queries, 1), (ROW(queries),), dealt_to=kernel.threads)
        self._read_as = layout.without(0).transposed
        first = self.fetch(index.ZERO)
        self._shared = [SharedTile.allocate(kernel, it.element, (2 * queries, 1)) for it in first]
        self.stage(index.ZERO, first)
        kernel.barrier()

    def fetch(self, step: Index) -> list[Tile]:
        sources = (self._block.streamed(tensor, step) for tensor in _tensors(self._block))
        return [source.load(self._fetched_as) for source in sources]

    def stage(self, step: Index, fetched: Sequence[Tile]) -> None:
        tiles = _with_levels(self._block, self._scores, fetched)
        for shared, tile in zip(self._slot(step), tiles, strict=True):
            shared.store(tile)

    def load(self, step: Index) -> _Statistics:
        return _named(self._block, [it.load(self._read_as).transposed for it in self._slot(step)])

    def _slot(self, step: Index) -> list[SharedTile]:
        return [shared.window(step % 2 * self._block.config.columns, 0) for shared in self._shared]
