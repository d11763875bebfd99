"""Keeps a NaN or an infinity to its own block, where the weights are block-diagonal.

The zeros between the blocks turn either into a NaN in the other blocks' sums, and have no other
effect. So a thread that finds a NaN among its sums forms those again, over their own blocks alone.
"""

from __future__ import annotations

import functools
import operator

from rockfuse.lowering.analysis.access import ThreadTile
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles import GlobalTile, Place, Tile
from rockfuse.lowering.emit.values import Value, concat, constant, fma, where
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse_dialects import index
from rockfuse_dialects.index import Index


def keep_blocks_apart(
    product: BlockProduct, accumulator: Tile, blocks: tuple[int, int, int], *, swapped: bool
) -> Tile:
    """`blocks` is the GEMM's attribute. If `swapped`, the weights are the product's a."""
    kernel, (count, rows, terms) = product.kernel, blocks

    def own_sum(m: Index, n: Index) -> Value:
        row = product.a.origin[1] + m if swapped else product.b.origin[1] + n
        first = row // rows % count * terms
        with kernel.loop(product.k // count, [constant(0, "f32")]) as loop:
            step = _per_lane(kernel, loop.step)
            k = first + step // terms * (count * terms) + step % terms
            a, b = _element(product.a, m, k), _element(product.b, n, k)
            loop.carried = [fma(a, b, loop.carried[0])]
        return loop.carried[0]

    def repaired(place: Place, sums: Value) -> Value:
        variables = place.thread_tile.variables
        numbers = concat([constant(number, "i32") for number in range(sums.width)])
        with kernel.loop(sums.width, [sums]) as loop:
            digits = index.delinearize(
                _per_lane(kernel, loop.step), [it.high + 1 for it in variables]
            )
            point, (old,) = dict(zip(variables, digits, strict=True)), loop.carried
            new = own_sum(*(coordinate.substitute(point) for coordinate in place.at[:2]))
            is_due = numbers.equals(kernel.emit(loop.step)) & old.differs(old)
            loop.carried = [where(is_due, new.splat(old.width), old)]
        return loop.carried[0]

    def checked(place: Place, sums: Value) -> Value:
        total = functools.reduce(operator.add, sums.split(1))
        return kernel.choose(total.differs(total), lambda: repaired(place, sums), sums)

    return accumulator.holding([checked(*piece) for piece in accumulator.pieces()])


def _element(operand: GlobalTile, row: Index, k: Index) -> Value:
    return operand.fragment(Place(ThreadTile(()), (row, k), ())).astype("f32")


def _per_lane(kernel: KernelBuilder, step: Index) -> Index:
    """Only some lanes take these loops. In a load's scalar offset, a step needs a waterfall."""
    return kernel.as_index(kernel.emit(step), index.ends(step)[1] + 1, per_lane=True)
