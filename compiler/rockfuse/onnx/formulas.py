"""Exact arithmetic on open sizes. What has no exact result raises `NoFormulaError`."""

from __future__ import annotations

from rockfuse.graph.primitives import size_of
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects import sizes
from rockfuse_dialects.sizes import Expression, Size
from rockfuse_runtime import Error

Formula = Size
Polynomial = Expression


class NoFormulaError(Error):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; give the input a fixed shape")


def of_size(size: Size) -> Formula:
    return size


def as_size(formula: Formula) -> Size:
    return formula


def as_value(formula: Formula, beside: Tensor) -> Tensor | int:
    """An int64 scalar that holds the formula's value in each call."""
    return size_of(beside, formula)


def symbols(formula: Formula) -> set[Expression]:
    return {symbol.size for symbol in sizes.symbols_in([formula])}


def limits(formula: Formula) -> tuple[int, int]:
    return sizes.lowest(formula), sizes.highest(formula)


def less(a: Formula, b: Formula) -> bool:
    low, high = limits(a - b)
    if low < 0 <= high:
        raise NoFormulaError(f"{a} is less than {b} at only some sizes")
    return high < 0


def equal(a: Formula, b: Formula) -> bool:
    low, high = limits(a - b)
    if a != b and low <= 0 <= high:
        raise NoFormulaError(f"{a} may equal {b} at some sizes")
    return a == b


minimum, maximum = sizes.minimum, sizes.maximum


def floor_divide(a: Formula, b: Formula) -> Formula:
    if limits(b)[0] <= 0 <= limits(b)[1]:
        raise NoFormulaError(f"cannot divide {a} by {b}")
    return a // b


def remainder(a: Formula, b: Formula) -> Formula:
    return a - floor_divide(a, b) * b


def exact_divide(a: Formula, b: Formula) -> Formula:
    if remainder(a, b) != 0:
        raise NoFormulaError(f"{b} does not divide {a}")
    return floor_divide(a, b)


def truncating_divide(a: Formula, b: Formula) -> Formula:
    if remainder(a, b) == 0 or less(a, 0) == less(b, 0):
        return floor_divide(a, b)
    return -floor_divide(-a, b)


def range_length(start: Formula, stop: Formula, step: int) -> Formula:
    span = maximum(stop - start if step > 0 else start - stop, 0)
    return floor_divide(span + abs(step) - 1, abs(step))
