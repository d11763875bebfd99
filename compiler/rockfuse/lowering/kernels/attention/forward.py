"""Attention's output, by the online softmax: a sum is scaled down whenever its maximum grows."""

from __future__ import annotations

import math
import operator

from mlir import ir

from rockfuse.lowering.emit.tiles import Tile, fragments_of, holding, reduce, reduce_in_registers
from rockfuse.lowering.emit.values import Value, apply, fma, where
from rockfuse.lowering.kernels.attention.block import Block
from rockfuse.lowering.kernels.attention.products import Stream, products_for
from rockfuse.lowering.kernels.attention.scores import Scores, finite, only


def emit(block: Block) -> None:
    kernel, operands, attention = block.kernel, block.operands, block.attention
    keys, values = Stream(operands.key, held=operands.query), Stream(operands.value, summed=True)
    products = products_for(block, [keys, values])
    scores, rows = Scores(block, products.scores), products.scores.without(1)
    seeds = None if operands.seeds is None else block.held(operands.seeds).load(rows)

    # Lanes that share a row add their totals up only at the end.
    state = [
        Tile.full(kernel, rows, -math.inf, "f32"),
        reduce_in_registers(Tile.full(kernel, products.scores, 0, "f32"), 1, operator.add),
        products.zeros(values),
    ]
    with kernel.loop(block.steps, fragments_of(state)) as loop, products.step(loop.step):
        step, (earlier, totals, sums) = block.step(loop.step), holding(state, loop.carried)
        compared, mask = products.compare(keys), scores.load_mask(step)
        products.prefetch()
        logits = scores.logits(products.wait([compared])[0], mask, step)

        peaks = earlier.map(_greater, reduce(logits, 1, _greater).map(scores.level_of))
        levels = peaks.map(finite)
        decay, weights = earlier.map(scores.ratio, levels), logits.map(scores.weight, levels)
        totals = totals.map(fma, decay, reduce_in_registers(weights, 1, operator.add))

        weights = only(scores.kept(seeds, step), weights)
        sums = products.add(weights, values, sums.map(operator.mul, decay))
        loop.carried = fragments_of([peaks, totals, *products.wait([sums])])
    peaks, totals, sums = holding(state, loop.carried)

    totals = reduce(totals, 1, operator.add)
    divisors = totals.map(lambda total: where(total.equals(0.0), 1.0, total))
    factors = (divisors if attention.safe else totals).map(lambda total: attention.gain / total)
    block.store_slice(0, products.for_epilogue(sums.map(operator.mul, factors)))
    _store_logsumexp(block, peaks.map(scores.to_logarithm), divisors)


def _store_logsumexp(block: Block, peaks: Tile, totals: Tile) -> None:
    logarithms = totals.map(lambda total: apply("math.log", total))
    logsumexp = peaks.map(operator.add, logarithms)
    lost = peaks.map(lambda peak, rounded: finite(peak) - finite(rounded), logsumexp)
    block.store_once(1, logsumexp)
    block.store_once(2, lost.map(operator.add, logarithms))


def _greater(a: Value, b: Value) -> Value:
    """Either will do for a NaN, which reaches the result through its own weight."""
    return apply("arith.maxnumf", a, b, fastmath=ir.Attribute.parse("#arith.fastmath<nnan>"))
