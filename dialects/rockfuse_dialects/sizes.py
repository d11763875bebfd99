"""Shapes, whose sizes are numbers or expressions, and the conditions that a call must meet.

A size has three readings. It is itself wherever it shapes a value. Its `bound` proves a range.
Its `typical` value guides a choice that is right either way.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, overload

from rockfuse_dialects.expressions import (
    Expression,
    ShapeError,
    Size,
    Symbol,
    evaluate,
    exact_quotient,
    highest,
    is_at_most,
    known_divisor,
    lowest,
    maximum,
    minimum,
    symbols_of,
)

__all__ = [
    "Expression",
    "ShapeError",
    "Size",
    "Symbol",
    "exact_quotient",
    "highest",
    "is_at_most",
    "known_divisor",
    "lowest",
    "maximum",
    "minimum",
]

Shape = tuple[Size, ...]
# A value for each symbol, by name.
Point = Mapping[str, int]

_STRETCH = 16


@dataclass(frozen=True)
class Condition:
    """What each call checks because no proof was found. `reason` says who needs it."""

    left: Size
    relation: Literal["<=", "=="]
    right: Size
    reason: str = ""

    @property
    def always_holds(self) -> bool:
        both_ways = self.relation == "<=" or is_at_most(self.right, self.left)
        return both_ways and is_at_most(self.left, self.right)

    @property
    def never_holds(self) -> bool:
        too_small = self.relation == "==" and is_at_most(self.left + 1, self.right)
        return too_small or is_at_most(self.right + 1, self.left)


def is_open(*sizes: Size) -> bool:
    return any(isinstance(size, Expression) for size in sizes)


def symbols_in(sizes: Iterable[Size]) -> list[Symbol]:
    return sorted(frozenset().union(*map(symbols_of, sizes)), key=lambda symbol: symbol.key)


def resolve(size: Size, point: Point) -> int:
    return evaluate(size, lambda symbol: point[symbol.name])


def bound(size: Size) -> int:
    """No call makes an axis of this size longer."""
    return max(highest(size), 0) if isinstance(size, Expression) else size


def bounds(shape: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(bound, shape))


def volume(shape: Iterable[Size]) -> int:
    """No call makes a tensor of this shape have more elements."""
    return math.prod(map(bound, shape))


@lru_cache(1 << 14)
def at_typical(size: Size) -> int:
    return evaluate(size, lambda symbol: symbol.typical)


def typical(size: Size, point: Point | None = None) -> int:
    """The length of an axis, with the symbols that `point` lacks typical. Never 0 if open."""
    if not isinstance(size, Expression):
        return size
    if not point:
        return max(at_typical(size), 1)
    return max(evaluate(size, lambda symbol: point.get(symbol.name, symbol.typical)), 1)


def stretched(*sizes: Size) -> Point:
    """The symbols in `sizes` at values far past the typical ones, which calls may still have."""
    return {symbol.name: min(symbol.max, _STRETCH * symbol.typical) for symbol in symbols_in(sizes)}


def shrunk(*sizes: Size) -> Point:
    """A call with about a quarter of the typical work."""
    symbols = symbols_in(sizes)
    return {
        symbol.name: max(round(symbol.typical * 4 ** (-1 / len(symbols))), symbol.min)
        for symbol in symbols
    }


def narrowest(results: Size, terms: Size) -> Point:
    """A call in which a reduction has few results, and many terms for each."""
    return {symbol.name: symbol.min for symbol in symbols_in([results])} | {**stretched(terms)}


def typical_shape(shape: Iterable[Size], point: Point | None = None) -> tuple[int, ...]:
    return tuple(typical(size, point) for size in shape)


def typical_volume(shape: Iterable[Size], point: Point | None = None) -> int:
    return math.prod(typical_shape(shape, point))


def product(shape: Iterable[Size]) -> Size:
    """The size of the one axis that `shape` flattens to."""
    factors: Iterable[Any] = shape
    return math.prod(factors)


def row_major_strides(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@overload
def ceil_div(numerator: int, denominator: int) -> int: ...
@overload
def ceil_div(numerator: Size, denominator: Size) -> Size: ...
def ceil_div(numerator: Size, denominator: Size) -> Size:
    return (numerator + denominator - 1) // denominator


@overload
def round_up(value: int, multiple: int) -> int: ...
@overload
def round_up(value: Size, multiple: Size) -> Size: ...
def round_up(value: Size, multiple: Size) -> Size:
    return ceil_div(value, multiple) * multiple
