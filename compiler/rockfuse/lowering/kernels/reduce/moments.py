"""Partial moments: a count, a mean and a squared distance from it, in a form that merges.

The mean is `pivot + offset`. In one f32, its rounding error would spoil the squared distance of
data that lie far from zero. Any pivot near the mean will do, since the offset makes up the rest.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlir import ir

from rockfuse.lowering.emit.values import Value, apply, fma, where


@dataclass(frozen=True)
class Moments:
    """Of a vector of results. `count` is a scalar where they share it. No terms give all zeros."""

    count: Value
    pivot: Value
    offset: Value
    squared_distance: Value

    @property
    def state(self) -> list[Value]:
        return [self.count, self.pivot, self.offset, self.squared_distance]

    def merged(self, other: Moments) -> Moments:
        """The pairwise update of Chan, Golub and LeVeque."""
        a, b, count = self, other, self.count + other.count
        share = _reciprocal(count)
        # Beside an empty side, the other must stay exactly as it is. The test is not against 0:
        # LLVM would fold a shuffle into it, and gfx11 has no DPP comparison with a constant.
        share_a = where(count > a.count, a.count * share, 1)
        share_b = where(count > b.count, b.count * share, 1)

        def weighted(of_a: Value, of_b: Value) -> Value:
            return fma(of_a, share_a, of_b * share_b)

        pivot = where(a.pivot.equals(b.pivot), a.pivot, weighted(a.pivot, b.pivot))
        offset_a, offset_b = (side.pivot - pivot + side.offset for side in (a, b))
        gap, within = offset_b - offset_a, a.squared_distance + b.squared_distance
        squares = fma(gap * (a.count * share_b), gap, within)
        return Moments(count, pivot, weighted(offset_a, offset_b), squares)

    def finished(self) -> Moments:
        return replace(self, count=self.count.splat(self.offset.width))


@dataclass(frozen=True)
class ShiftedSums:
    """What a thread keeps while it takes terms: sums of their distances from a pivot.

    That costs three instructions a term. The pivot follows the mean, so the sums never cancel.
    """

    count: Value
    pivot: Value
    total: Value
    squares: Value

    @property
    def state(self) -> list[Value]:
        return [self.count, self.pivot, self.total, self.squares]

    def added(self, terms: Sequence[Value], counts: Sequence[Value]) -> ShiftedSums:
        """Each count is 0 or 1. The first term of all is the first pivot, which is exact."""
        width, total, squares = self.pivot.width, self.total, self.squares
        pivot = where((self.count > 0).splat(width), self.pivot, _finite(terms[0]))
        for term, own in zip(terms, counts, strict=True):
            distance = where((own > 0).splat(width), term - pivot, 0)
            total, squares = total + distance, fma(distance, distance, squares)
        count = functools.reduce(operator.add, counts, self.count)
        centre = pivot + _finite(total * _reciprocal(count))
        back = pivot - centre
        centred = fma(back, count, total)
        return ShiftedSums(count, centre, centred, fma(back, total + centred, squares))

    @property
    def moments(self) -> Moments:
        offset = self.total * _reciprocal(self.count)
        squares = fma(-self.total, offset, self.squares)
        return Moments(self.count, self.pivot, offset, where(squares < 0, 0, squares))


def _finite(value: Value) -> Value:
    """An infinity must stay in the total. In a pivot it would turn the mean into NaN."""
    return where(abs(value) < float("inf"), value, 0)


def _reciprocal(count: Value) -> Value:
    """One instruction. Its error of an ulp moves the pivot, which the offset makes up for."""
    approximate = ir.Attribute.parse("#arith.fastmath<afn>")
    return apply("arith.divf", count.like(1), where(count > 0, count, 1), fastmath=approximate)
