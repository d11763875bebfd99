"""Integer index expressions that simplify themselves and know their range.

An `Index` is a constant plus a weighted sum of atoms. Division rounds down. The simplifier's aim is
to pull sums apart: `(64 * step + lane) // 256` becomes `step // 4` once `lane` is known to be under
64, which shows what is constant over a vector, over a loop, or over a wave.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

_CACHE_SIZE = 1 << 16


class _Node:
    """Compared and ordered by `key`, a spelling that is the same in every process."""

    __slots__ = ("high", "key", "low", "variables")
    key: str
    low: int
    high: int
    variables: frozenset[Variable]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


class Variable(_Node):
    """An unknown in `low..high`, both included."""

    __slots__ = ("name",)

    def __init__(self, name: str, low: int, high: int) -> None:
        self.name, self.low, self.high = name, low, high
        self.key = f"{name!r}[{low}:{high}]"
        self.variables = frozenset([self])


class Quotient(_Node):
    __slots__ = ("divisor", "operand")

    def __init__(self, operand: Index, divisor: int) -> None:
        self.operand, self.divisor, self.variables = operand, divisor, operand.variables
        self.low, self.high = operand.low // divisor, operand.high // divisor
        self.key = f"({operand.key})//{divisor}"


class Remainder(_Node):
    __slots__ = ("divisor", "operand")

    def __init__(self, operand: Index, divisor: int) -> None:
        self.operand, self.divisor, self.variables = operand, divisor, operand.variables
        self.low, self.high = 0, divisor - 1
        self.key = f"({operand.key})%{divisor}"


class Lookup(_Node):
    """`table[operand]`. The operand's range is exactly the table's."""

    __slots__ = ("operand", "table")

    def __init__(self, operand: Index, table: tuple[int, ...]) -> None:
        self.operand, self.table, self.variables = operand, table, operand.variables
        self.low, self.high = min(table), max(table)
        self.key = f"{table}[{operand.key}]"


class Xor(_Node):
    """Bitwise exclusive or of two non-negative values: what an LDS swizzle is made of."""

    __slots__ = ("left", "right")

    def __init__(self, left: Index, right: Index) -> None:
        self.left, self.right, self.variables = left, right, left.variables | right.variables
        self.low, self.high = 0, (1 << max(left.high, right.high).bit_length()) - 1
        self.key = f"({left.key})^({right.key})"


Atom = Variable | Quotient | Remainder | Lookup | Xor


class Index(_Node):
    __slots__ = ("constant", "terms")

    def __init__(self, terms: Iterable[tuple[Atom, int]] = (), constant: int = 0) -> None:
        kept = sorted((term for term in terms if term[1]), key=lambda term: term[0].key)
        self.terms, self.constant = dict(kept), constant
        self.low = constant + sum(min(a.low * weight, a.high * weight) for a, weight in kept)
        self.high = constant + sum(max(a.low * weight, a.high * weight) for a, weight in kept)
        self.variables = frozenset().union(*(atom.variables for atom in self.terms))
        self.key = " + ".join([*(f"{weight}*{atom.key}" for atom, weight in kept), str(constant)])

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms.items(), self.constant + other) if other else self
        return weighted_sum([self, other], [1, 1])

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else weighted_sum([self], [factor])

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(self, divisor)[1]

    def __xor__(self, other: Index) -> Index:
        if not self.terms and not other.terms:
            return constant(self.constant ^ other.constant)
        return self + other if ZERO in (self, other) else _single(Xor(self, other))

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        if self.variables.isdisjoint(values):
            return self
        atoms = [_substitute(atom, values) for atom in self.terms]
        return weighted_sum(atoms, self.terms.values(), self.constant)

    def evaluate(self, values: Mapping[Variable, int]) -> int:
        """The value at a point. A variable that is left out is at the low end of its range."""

        def read(variable: Variable) -> int:
            return values.get(variable, variable.low)

        return self.constant + sum(
            weight * _apply(atom, read, lambda operand: operand.evaluate(values))
            for atom, weight in self.terms.items()
        )

    def partition(self, belongs: Callable[[Atom, int], bool]) -> tuple[Index, Index]:
        """The terms that `belongs` accepts, and the rest with the constant."""
        chosen = {atom: weight for atom, weight in self.terms.items() if belongs(atom, weight)}
        rest = (term for term in self.terms.items() if term[0] not in chosen)
        return Index(chosen.items()), Index(rest, self.constant)


ZERO = Index()


def constant(value: int) -> Index:
    return Index((), value)


def variable(name: str, extent: int, start: int = 0) -> Index:
    """An unknown that takes `extent` values from `start` on."""
    return _single(Variable(name, start, start + extent - 1))


def weighted_sum(indices: Iterable[Index], weights: Iterable[int], offset: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, factor in zip(indices, weights, strict=True):
        offset += index.constant * factor
        for atom, weight in index.terms.items():
            terms[atom] = terms.get(atom, 0) + weight * factor
    return _rejoin(Index(terms.items(), offset))


def delinearize(index: Index, extents: Sequence[int]) -> tuple[Index, ...]:
    """Row-major digits of `index`. The first is not wrapped, so an overshoot stays visible."""
    digits = []
    for extent in reversed(extents[1:]):
        digits.append(index % extent)
        index = index // extent
    return (index, *reversed(digits))[: len(extents)]


def lookup(table: Sequence[int], index: Index) -> Index:
    """`table[index]`. Outside the table, the nearest entry."""
    reach = range(index.low, index.high + 1)
    entries = tuple(table[min(max(position, 0), len(table) - 1)] for position in reach)
    index -= index.low
    slope = entries[1] - entries[0] if len(entries) > 1 else 0
    if all(entry == entries[0] + slope * position for position, entry in enumerate(entries)):
        return index * slope + entries[0]
    factor = math.gcd(*entries)
    return _single(Lookup(index, tuple(entry // factor for entry in entries))) * factor


def _single(atom: Atom) -> Index:
    return constant(atom.low) if atom.low == atom.high else Index([(atom, 1)])


def _substitute(atom: Atom, values: Mapping[Variable, Index]) -> Index:
    if atom.variables.isdisjoint(values):
        return _single(atom)
    result: Index = _apply(atom, values.__getitem__, lambda operand: operand.substitute(values))
    return result


def _apply(atom: Atom, read: Callable[[Variable], Any], visit: Callable[[Index], Any]) -> Any:
    """The atom's operation on visited operands, which are numbers or indices."""
    match atom:
        case Variable():
            return read(atom)
        case Quotient():
            return visit(atom.operand) // atom.divisor
        case Remainder():
            return visit(atom.operand) % atom.divisor
        case Lookup():
            at = visit(atom.operand)
            return lookup(atom.table, at) if isinstance(at, Index) else atom.table[at]
        case Xor():
            return visit(atom.left) ^ visit(atom.right)


@lru_cache(_CACHE_SIZE)
def _divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """Quotient and remainder, found together so that `_rejoin` recognises them as a pair."""
    whole, rest = _split_multiples(index, divisor)
    if rest.low // divisor == rest.high // divisor:
        carry = rest.low // divisor
        return whole + carry, rest - carry * divisor

    factors = {math.gcd(weight, divisor) for weight in rest.terms.values()} - {1}
    for factor in sorted(factors, reverse=True):
        coarse, fine = _split_multiples(rest, factor)
        carry = fine.low // factor
        if carry == fine.high // factor:
            quotient, remainder = _divide(coarse + carry, divisor // factor)
            return whole + quotient, remainder * factor + fine - carry * factor

    quotient, remainder = _single(Quotient(rest, divisor)), _single(Remainder(rest, divisor))
    match list(rest.terms.items()):
        case [(Lookup() as atom, weight)]:
            entries = [entry * weight + rest.constant for entry in atom.table]
            quotient = lookup([entry // divisor for entry in entries], atom.operand)
            remainder = lookup([entry % divisor for entry in entries], atom.operand)
        case [(Quotient() as atom, 1)]:
            quotient = (atom.operand + rest.constant * atom.divisor) // (atom.divisor * divisor)
        case [(Remainder() as atom, 1)] if atom.divisor % divisor == 0 and not rest.constant:
            quotient = atom.operand // divisor % (atom.divisor // divisor)
            remainder = atom.operand % divisor
    return whole + quotient, remainder


def _split_multiples(index: Index, divisor: int) -> tuple[Index, Index]:
    """`(whole, rest)` with `index == divisor * whole + rest`."""
    terms = index.terms.items()
    whole = ((atom, weight // divisor) for atom, weight in terms if weight % divisor == 0)
    rest = (term for term in terms if term[1] % divisor)
    return Index(whole, index.constant // divisor), Index(rest, index.constant % divisor)


def _rejoin(index: Index) -> Index:
    """Undoes a split: `x // 7 * 7 + x % 7` is `x`, and `x // 7 % 3 * 7 + x % 7` is `x % 21`."""
    if len(index.terms) < 2:
        return index
    for atom, weight in index.terms.items():
        if not isinstance(atom, Remainder):
            continue
        quotient, upper_weight = atom.operand // atom.divisor, weight * atom.divisor
        candidates = [(quotient, atom.operand)]
        for other, other_weight in index.terms.items():
            if isinstance(other, Remainder) and other_weight == upper_weight:
                joined = _single(Remainder(atom.operand, atom.divisor * other.divisor))
                if other.operand == quotient:
                    candidates.append((_single(other), joined))
        for upper, joined in candidates:
            if all(index.terms.get(a) == w * upper_weight for a, w in upper.terms.items()):
                parts = [index, upper, _single(atom), joined]
                return weighted_sum(parts, [1, -upper_weight, -weight, weight])
    return index


def simplify_guard(guard: Index) -> Index:
    """An index that is non-negative exactly where `guard` is, with fewer divisions and terms."""
    match list(guard.terms.items()):
        case [(Quotient() as atom, 1)]:
            return simplify_guard(atom.operand + guard.constant * atom.divisor)
        case [(Quotient() as atom, -1)]:
            return simplify_guard((guard.constant + 1) * atom.divisor - 1 - atom.operand)
    for factor in sorted({abs(weight) for weight in guard.terms.values()} - {1}, reverse=True):
        coarse, fine = _split_multiples(guard, factor)
        if fine.low // factor == fine.high // factor:
            return simplify_guard(coarse + fine.low // factor)
    return guard
