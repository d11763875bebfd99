"""Size expressions: integer arithmetic over symbols whose values come with each call.

An `Expression` is a polynomial over atoms, in a normal form, so that sizes which are equal mostly
look equal. `lowest` proves what it can from the symbols' ranges. Arithmetic gives a plain `int`
whenever the result is constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from numbers import Integral
from operator import attrgetter
from typing import Any

_CACHE_SIZE = 1 << 16
# A proof splits into cases at a min, a max or an unknown sign. This bounds their nesting.
_MAX_CASE_SPLITS = 5
_NAME = attrgetter("name")


class ShapeError(ValueError):
    """Shapes that do not fit the operation."""


@dataclass(frozen=True)
class Symbol:
    """A size of the call. As an atom it counts whole multiples, so their factor shows."""

    name: str
    min: int
    max: int
    multiple_of: int
    typical: int

    depth = 0

    @cached_property
    def key(self) -> str:
        return f"{self.name!r}[{self.min}:{self.max}:{self.multiple_of},{self.typical}]"

    @property
    def low(self) -> int:
        return self.min // self.multiple_of

    @property
    def high(self) -> int:
        return self.max // self.multiple_of

    @property
    def size(self) -> Expression:
        return Expression({(self,): self.multiple_of})


@dataclass(frozen=True)
class Call:
    """`function` is "//", "min" or "max". A divisor is positive, or else the call is refused."""

    function: str
    left: Size
    right: Size
    low: int = field(compare=False)
    high: int = field(compare=False)

    @cached_property
    def key(self) -> str:
        return f"{self.function}({key_of(self.left)},{key_of(self.right)})"

    @cached_property
    def depth(self) -> int:
        return 1 + max(atom.depth for atom in (*atoms_of(self.left), *atoms_of(self.right)))


Atom = Symbol | Call
# A product of atoms, in the order of their keys. The empty one carries the constant.
Monomial = tuple[Atom, ...]


def _binary(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: Expression, other: object) -> Any:
        if not isinstance(other, (int, Expression, Integral)):  # the last is slow to test
            return NotImplemented
        own = other if isinstance(other, Expression) else int(other)
        return function(own, self) if reflected else function(self, own)

    return method


@lru_cache(_CACHE_SIZE)
def _add(left: Size, right: Size) -> Size:
    terms = dict(terms_of(left))
    for monomial, coefficient in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return polynomial(terms)


@lru_cache(_CACHE_SIZE)
def _multiply(left: Size, right: Size) -> Size:
    terms: dict[Monomial, int] = {}
    for first, factor in terms_of(left).items():
        for second, coefficient in terms_of(right).items():
            monomial = tuple(sorted(first + second, key=lambda atom: atom.key))
            terms[monomial] = terms.get(monomial, 0) + factor * coefficient
    return polynomial(terms)


def _divide(left: Size, right: Size) -> Size:
    return _floor_divide(left, right)


def _decide(lesser: Size, greater: Size) -> bool:
    if not is_at_most(lesser, greater) and not is_at_most(greater + 1, lesser):
        raise ShapeError(f"whether {lesser} <= {greater} is known only when the program runs")
    return is_at_most(lesser, greater)


class Expression:
    """`==` compares normal forms. `<` and its like raise where the answer depends on the call."""

    # Makes NumPy leave `numpy.int64(2) * size` to the reflected operator.
    __array_ufunc__ = None

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _order(term[0]), reverse=True))
        self.key = "+".join(
            "*".join([str(coefficient), *(atom.key for atom in monomial)])
            for monomial, coefficient in self.terms.items()
        )

    Operator = Callable[["Expression", "Size"], "Size"]
    Comparison = Callable[["Expression", "Size"], bool]

    __add__: Operator = _binary(_add)
    __radd__: Operator = _binary(_add)
    __sub__: Operator = _binary(lambda left, right: left + right * -1)
    __rsub__: Operator = _binary(lambda left, right: left + right * -1, reflected=True)
    __mul__: Operator = _binary(_multiply)
    __rmul__: Operator = _binary(_multiply)
    __floordiv__: Operator = _binary(_divide)
    __rfloordiv__: Operator = _binary(_divide, reflected=True)
    __mod__: Operator = _binary(lambda left, right: left - left // right * right)
    __rmod__: Operator = _binary(lambda left, right: left - left // right * right, reflected=True)
    __le__: Comparison = _binary(_decide)
    __ge__: Comparison = _binary(_decide, reflected=True)
    __lt__: Comparison = _binary(lambda left, right: _decide(left + 1, right))
    __gt__: Comparison = _binary(lambda left, right: _decide(right + 1, left))

    def __neg__(self) -> Size:
        return self * -1

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, Expression) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return spell(self, _NAME)


Size = int | Expression


def polynomial(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expression(kept) if any(kept) else kept.get((), 0)


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expression) else {(): size}


def atoms_of(size: Size) -> list[Atom]:
    return [atom for monomial in terms_of(size) for atom in monomial]


@lru_cache(_CACHE_SIZE)
def symbols_of(size: Size) -> frozenset[Symbol]:
    own = (atom for atom in atoms_of(size) if isinstance(atom, Symbol))
    calls = (atom for atom in atoms_of(size) if isinstance(atom, Call))
    inner = (symbols_of(side) for call in calls for side in (call.left, call.right))
    return frozenset(own).union(*inner)


def key_of(size: Size) -> str:
    """A spelling that tells all sizes apart, and is the same in every process."""
    return size.key if isinstance(size, Expression) else str(size)


def constant_part(size: Size) -> int:
    return terms_of(size).get((), 0)


def known_divisor(size: Size) -> int:
    """A number that divides the size in every call."""
    return math.gcd(*size.terms.values()) if isinstance(size, Expression) else abs(size)


def evaluate(size: Size, value_of: Callable[[Symbol], Size]) -> Any:
    """The size with each symbol replaced, by a number or by another size."""

    def value(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return value_of(atom) // atom.multiple_of
        left, right = evaluate(atom.left, value_of), evaluate(atom.right, value_of)
        if atom.function == "//":
            return left // (max(right, 1) if isinstance(right, int) else right)
        return minimum(left, right) if atom.function == "min" else maximum(left, right)

    if not isinstance(size, Expression):
        return size
    terms: Iterable[Any] = size.terms.items()
    return sum(coefficient * math.prod(map(value, monomial)) for monomial, coefficient in terms)


def minimum(left: Size, right: Size) -> Size:
    if is_at_most(left, right) or is_at_most(right, left):
        return left if is_at_most(left, right) else right
    return _extreme(min, left, right)


def maximum(left: Size, right: Size) -> Size:
    if is_at_most(left, right) or is_at_most(right, left):
        return right if is_at_most(left, right) else left
    return _extreme(max, left, right)


def _extreme(pick: Callable[[Iterable[int]], int], *sides: Size) -> Size:
    left, right = sorted(sides, key=lambda side: (isinstance(side, int), key_of(side)))
    return _single(
        Call(pick.__name__, left, right, pick(map(lowest, sides)), pick(map(highest, sides)))
    )


def _single(atom: Atom) -> Size:
    return atom.low if atom.low == atom.high else Expression({(atom,): 1})


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    """By degree and then by keys, which multiplication preserves, as long division needs."""
    return len(monomial), [atom.key for atom in reversed(monomial)]


# Division


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless the divisor is a factor of the polynomial."""
    quotient, remainder = split_multiple(dividend, divisor)
    return None if remainder else quotient


def split_multiple(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`(whole, rest)` with `dividend == whole * divisor + rest`, and no division in either."""
    if not isinstance(divisor, int):
        return _long_division(dividend, divisor)
    if isinstance(dividend, int):
        return divmod(dividend, divisor)
    carry, constant = divmod(constant_part(dividend), divisor)
    whole, varying = _long_division(dividend - constant_part(dividend), divisor)
    return whole + carry, varying + constant


@lru_cache(_CACHE_SIZE)
def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    leading, factor = next(iter(terms_of(divisor).items()))
    quotient: dict[Monomial, int] = {}
    remainder: dict[Monomial, int] = {}
    while dividend:
        monomial, coefficient = next(iter(terms_of(dividend).items()))
        others = _without(monomial, leading)
        if others is None or coefficient % factor:
            remainder[monomial] = coefficient
            dividend -= polynomial({monomial: coefficient})
        else:
            quotient[others] = coefficient // factor
            dividend -= polynomial({others: coefficient // factor}) * divisor
    return polynomial(quotient), polynomial(remainder)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for atom in factors:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


@lru_cache(_CACHE_SIZE)
def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise ShapeError(f"cannot divide {dividend} by zero")
    if highest(divisor) <= 0:
        return -dividend // -divisor
    if isinstance(divisor, int):
        return _divide_by_number(dividend, divisor)
    whole, rest = _long_division(dividend, divisor)
    for carry in (0, -1):
        left_over = rest - carry * divisor
        if not left_over or (lowest(left_over) >= 0 and is_at_most(left_over + 1, divisor)):
            return whole + carry
    if (common := math.gcd(known_divisor(dividend), known_divisor(divisor))) > 1:
        return (dividend // common) // (divisor // common)
    return _quotient(dividend, divisor)


def _divide_by_number(dividend: Size, divisor: int) -> Size:
    whole, rest = split_multiple(dividend, divisor)
    varying, constant = rest - constant_part(rest), constant_part(rest)
    if lowest(rest) // divisor == highest(rest) // divisor:
        return whole + lowest(rest) // divisor
    if (common := math.gcd(divisor, known_divisor(varying))) > 1:
        return whole + (varying // common + constant // common) // (divisor // common)
    if next(iter(terms_of(varying).values())) < 0:
        return whole - (divisor - 1 - rest) // divisor
    for monomial, coefficient in terms_of(varying).items():
        match monomial:
            case [Call("//", inner, int(step))] if coefficient == 1:
                others = rest - polynomial({monomial: 1})
                return whole + (inner + others * step) // (step * divisor)
    return whole + _quotient(rest, divisor)


def _quotient(dividend: Size, divisor: Size) -> Size:
    divisors = (max(lowest(divisor), 1), highest(divisor))
    corners = [end // step for end in (lowest(dividend), highest(dividend)) for step in divisors]
    return _single(Call("//", dividend, divisor, min(corners), max(corners)))


# Proofs


def lowest(size: Size) -> int:
    """No call makes the size smaller than this."""
    return _lowest(size, _MAX_CASE_SPLITS) if isinstance(size, Expression) else size


def highest(size: Size) -> int:
    return -lowest(-size) if isinstance(size, Expression) else size


def is_at_most(lesser: Size, greater: Size) -> bool:
    """Whether that is proven for every call."""
    return lowest(greater - lesser) >= 0


@lru_cache(_CACHE_SIZE)
def _lowest(size: Size, splits: int) -> int:
    """Replaces the outermost atom by what bounds it, which lets related terms cancel."""
    if not isinstance(size, Expression):
        return size
    if constant := constant_part(size):
        return _lowest(size - constant, splits) + constant
    by_intervals = sum(min(_corners(*term)) for term in size.terms.items())
    if len(size.terms) == 1 or not splits:
        return by_intervals
    atom = max(atoms_of(size), key=lambda atom: (atom.depth, atom.key))
    factor, rest = _long_division(size, polynomial({(atom,): 1}))

    def with_atom_at(value: Size, splits: int = splits) -> int:
        return _lowest(factor * value + rest, splits)

    rises = _lowest(factor, splits) >= 0
    if not rises and _lowest(-factor, splits) < 0:
        return max(
            by_intervals, min(with_atom_at(end, splits - 1) for end in (atom.low, atom.high))
        )
    found = [by_intervals, with_atom_at(atom.low if rises else atom.high)]
    match atom:
        case Call("//", dividend, divisor):
            # What `divisor * atom` is at its worst.
            multiple = dividend - divisor + 1 if rises else dividend
            if isinstance(divisor, int):
                found.append(-(-_lowest(factor * multiple + rest * divisor, splits) // divisor))
            elif (share := exact_quotient(factor, divisor)) is not None:
                found.append(_lowest(share * multiple + rest, splits))
        case Call(function, left, right):
            either_serves = rises == (function == "max")
            cases = (with_atom_at(side, splits - 1) for side in (left, right))
            found.append(max(cases) if either_serves else min(cases))
    return max(found)


def _corners(monomial: Monomial, coefficient: int) -> list[int]:
    corners = [coefficient]
    for atom in monomial:
        products = [corner * end for corner in corners for end in (atom.low, atom.high)]
        corners = [min(products), max(products)]
    return corners


# Text


@lru_cache(_CACHE_SIZE)
def spell(size: Size, name_of: Callable[[Symbol], str]) -> str:
    """In Python's syntax."""

    def operand(side: Size) -> str:
        text = spell(side, name_of)
        match list(terms_of(side).items()):
            case [([Symbol() as symbol], coefficient)] if coefficient == symbol.multiple_of:
                return text
        return text if isinstance(side, int) else f"({text})"

    def term(monomial: Monomial, coefficient: int) -> str:
        factors = []
        for atom in monomial:
            if isinstance(atom, Call) and atom.function == "//":
                factors.append((f"{operand(atom.left)} // {operand(atom.right)}", True))
            elif isinstance(atom, Call):
                sides = ", ".join(spell(side, name_of) for side in (atom.left, atom.right))
                factors.append((f"{atom.function}({sides})", False))
            elif coefficient % atom.multiple_of:
                factors.append((f"{name_of(atom)} // {atom.multiple_of}", True))
            else:
                coefficient //= atom.multiple_of
                factors.append((name_of(atom), False))
        if coefficient != 1 or not factors:
            factors.insert(0, (str(coefficient), False))
        return "*".join(
            f"({text})" if divides and len(factors) > 1 else text for text, divides in factors
        )

    terms = sorted(terms_of(size).items(), key=lambda term: term[1] < 0)
    text = "0" if terms[0][1] < 0 and isinstance(size, Expression) else ""
    for monomial, coefficient in terms:
        sign = " - " if coefficient < 0 else " + "
        text += sign + term(monomial, abs(coefficient)) if text else term(monomial, coefficient)
    return text
