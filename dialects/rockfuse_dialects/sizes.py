"""Sizes of axes: a number, or a multiple of a symbol that is known only when the program runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class ShapeError(ValueError):
    """Shapes that do not fit the operation."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """`scale` times the run-time value of `name`, which lies between 1 and `max`."""

    name: str
    max: int
    scale: int = 1

    def __mul__(self, factor: int) -> Size:
        return Symbol(self.name, self.max, self.scale * factor) if factor else 0

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbol) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.max, self.scale))

    def __repr__(self) -> str:
        return self.name if self.scale == 1 else f"{self.scale}*{self.name}"


Size = int | Symbol
Shape = tuple[Size, ...]


def bound(size: Size) -> int:
    """The largest value that `size` can take."""
    return size.max * size.scale if isinstance(size, Symbol) else size


def bounds(shape: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(bound, shape))


def volume(shape: Iterable[Size]) -> int:
    """The number of elements, with every symbol at its bound."""
    return math.prod(map(bound, shape))


def product(shape: Sequence[Size]) -> Size:
    """The size of the one axis that `shape` flattens to."""
    significant = [size for size in shape if size != 1]
    if 0 in significant or not significant:
        return volume(significant)
    major, *minor = significant
    if any(isinstance(size, Symbol) for size in minor):
        raise ShapeError(f"cannot flatten {tuple(shape)}: a symbolic size must come first")
    return major * volume(minor)


def row_major_strides(shape: Sequence[Size]) -> tuple[int, ...]:
    return tuple(volume(shape[axis + 1 :]) for axis in range(len(shape)))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
