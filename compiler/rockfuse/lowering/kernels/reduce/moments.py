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

# Each term of a sum adds at most this relative error.
_EPSILON = 2.0**-23


@dataclass(frozen=True)
class Moments:
    """Of a vector of results. `count` is a scalar where they share it. No terms give all zeros."""

    count: Value
    pivot: Value
    offset: Value
    squared_distance: Value

    @staticmethod
    def of(terms: Sequence[Value], counts: Sequence[Value]) -> Moments:
        """Two passes over registers, with one reciprocal. A term whose count is 0 must be 0."""
        count, width = functools.reduce(operator.add, counts), terms[0].width
        share = _reciprocal(count)
        present = [(own > 0).splat(width) for own in counts]
        mean = sample = zero = terms[0].like(0)
        for term, is_present in zip(terms, present, strict=True):
            mean, sample = fma(term, share, mean), where(is_present, term, sample)
        # The mean of equal terms may be rounded. With one of them as pivot, all distances are 0.
        pivot = where(abs(mean - sample) < abs(sample) * (len(terms) * _EPSILON), sample, mean)
        total = squares = zero
        for term, is_present in zip(terms, present, strict=True):
            distance = where(is_present, term - pivot, 0)
            total, squares = total + distance, fma(distance, distance, squares)
        offset = total * share
        squares = fma(-total, offset, squares)
        return Moments(count, pivot, offset, where(squares < 0, 0, squares))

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
        """An infinite mean stays so in `pivot + offset`. Its squared distance is NaN already."""
        offset = where(abs(self.pivot) < float("inf"), self.offset, 0)
        return replace(self, count=self.count.splat(offset.width), offset=offset)


def _reciprocal(count: Value) -> Value:
    """One instruction. Its error of an ulp moves the pivot, which the offset makes up for."""
    approximate = ir.Attribute.parse("#arith.fastmath<afn>")
    return apply("arith.divf", count.like(1), where(count > 0, count, 1), fastmath=approximate)
