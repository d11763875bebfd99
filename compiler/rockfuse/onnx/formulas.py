"""Exact arithmetic on open sizes. What has no exact result for every size raises `NoFormulaError`.

All of the importer's arithmetic on sizes is here. A `Symbol` is only a multiple of one size, so the
steps on the way to it, such as the `n + 1` of a range's limit, are held as polynomials.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from rockfuse.graph.primitives import size_of
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size, Symbol
from rockfuse_runtime import Error

Monomial = tuple[Symbol, ...]


class NoFormulaError(Error):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; give the input a fixed shape")


@dataclass(frozen=True)
class Polynomial:
    """Integer multiples of products of open sizes, in a normal form. It is never constant."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Formula) -> Formula:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Formula) -> Formula:
        return _collect((a + b, i * j) for a, i in self.terms for b, j in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Formula:
        return self * -1

    def __sub__(self, other: Formula) -> Formula:
        return self + -other

    def __rsub__(self, other: Formula) -> Formula:
        return -self + other

    def __repr__(self) -> str:
        def written(monomial: Monomial, factor: int) -> str:
            return "*".join(map(str, monomial if monomial and factor == 1 else (factor, *monomial)))

        return " + ".join(written(*term) for term in reversed(self.terms)).replace("+ -", "- ")


Formula: TypeAlias = int | Polynomial


def of_size(size: Size) -> Formula:
    if isinstance(size, Symbol):
        return _collect([((Symbol(size.name, size.max),), size.scale)])
    return size


def as_size(formula: Formula) -> Size:
    if not isinstance(formula, Polynomial):
        return formula
    (monomial, factor), *others = formula.terms
    if others or len(monomial) != 1 or factor < 0:
        raise NoFormulaError(f"the size {formula} is no multiple of one open size")
    return monomial[0] * factor


def as_value(formula: Formula, beside: Tensor) -> Tensor | int:
    """An int64 scalar that holds the formula's value in each call."""
    total: Tensor | int = 0
    for monomial, factor in _terms(formula):
        total = math.prod((size_of(beside, symbol) for symbol in monomial), start=factor) + total
    return total


def symbols(formula: Formula) -> set[Symbol]:
    return {symbol for monomial, _ in _terms(formula) for symbol in monomial}


def limits(formula: Formula) -> tuple[int, int]:
    """No call gives less than the first or more than the second, for it checks the bounds."""
    ends = [
        (factor, factor * math.prod(symbol.max for symbol in monomial))
        for monomial, factor in _terms(formula)
    ]
    return sum(map(min, ends)), sum(map(max, ends))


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


def minimum(a: Formula, b: Formula) -> Formula:
    low, high = limits(a - b)
    if low < 0 < high:
        raise NoFormulaError(f"which of {a} and {b} is less depends on the size")
    return a if high <= 0 else b


def maximum(a: Formula, b: Formula) -> Formula:
    return a + b - minimum(a, b)


def floor_divide(a: Formula, b: Formula) -> Formula:
    """Takes out the terms that `b` divides. The rest must have one quotient at every size."""
    if b == 0 or len(_terms(b)) > 1:
        raise NoFormulaError(f"cannot divide {a} by {b}")
    ((monomial, divisor),) = _terms(b)
    whole = _collect(
        (tuple((Counter(own) - Counter(monomial)).elements()), factor // divisor)
        for own, factor in _terms(a)
        if Counter(monomial) <= Counter(own) and not factor % divisor
    )
    quotients = {rest // end for rest in limits(a - whole * b) for end in limits(b)}
    if len(quotients) > 1:
        raise NoFormulaError(f"{b} divides {a} at only some sizes")
    return whole + quotients.pop()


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


def _terms(formula: Formula) -> tuple[tuple[Monomial, int], ...]:
    return formula.terms if isinstance(formula, Polynomial) else (((), formula),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Formula:
    factors: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        factors[tuple(sorted(monomial, key=repr))] += factor
    kept = sorted((term for term in factors.items() if term[1]), key=_degree_and_names)
    return Polynomial(tuple(kept)) if any(monomial for monomial, _ in kept) else factors[()]


def _degree_and_names(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [symbol.name for symbol in term[0]]
