"""Integer index expressions that simplify themselves and know their range.

An `Index` is a constant plus a weighted sum of atoms. Division rounds down. The simplifier's aim is
to pull sums apart: `(64 * step + lane) // 256` becomes `step // 4` once `lane` is known to be under
64, which shows what is constant over a vector, over a loop, or over a wave.

Constants, weights and divisors are sizes, so they may be open. `low` and `high` are numbers that
hold for every call; `ends` gives the range in terms of the call's sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from rockfuse_dialects import sizes
from rockfuse_dialects.expressions import key_of, split_multiple
from rockfuse_dialects.sizes import Size, exact_quotient, highest, known_divisor, lowest

_CACHE_SIZE = 1 << 16


class _Node:
    """Compared and ordered by `key`, a spelling that is the same in every process."""

    __slots__ = ("high", "is_open", "key", "low", "variables")
    key: str
    low: int
    high: int
    variables: frozenset[Variable]
    is_open: bool

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


class Variable(_Node):
    """An unknown in `low..last`, both included."""

    __slots__ = ("last", "name")

    def __init__(self, name: str, low: int, last: Size) -> None:
        self.name, self.low, self.last, self.high = name, low, last, highest(last)
        self.key = f"{name!r}[{low}:{key_of(last)}]"
        self.variables, self.is_open = frozenset([self]), sizes.is_open(last)


class Quotient(_Node):
    __slots__ = ("divisor", "operand")

    def __init__(self, operand: Index, divisor: Size) -> None:
        self.operand, self.divisor, self.variables = operand, divisor, operand.variables
        self.is_open = operand.is_open or sizes.is_open(divisor)
        least, most = max(lowest(divisor), 1), highest(divisor)
        self.low = min(operand.low // least, operand.low // most)
        self.high = max(operand.high // least, operand.high // most)
        self.key = f"({operand.key})//({key_of(divisor)})"


class Remainder(_Node):
    __slots__ = ("divisor", "operand")

    def __init__(self, operand: Index, divisor: Size) -> None:
        self.operand, self.divisor, self.variables = operand, divisor, operand.variables
        self.is_open = operand.is_open or sizes.is_open(divisor)
        self.low, self.high = 0, highest(divisor) - 1
        self.key = f"({operand.key})%({key_of(divisor)})"


class Lookup(_Node):
    """`table[operand]`. The operand's range is exactly the table's."""

    __slots__ = ("operand", "table")

    def __init__(self, operand: Index, table: tuple[int, ...]) -> None:
        self.operand, self.table, self.variables = operand, table, operand.variables
        self.low, self.high, self.is_open = min(table), max(table), operand.is_open
        self.key = f"{table}[{operand.key}]"


class Xor(_Node):
    """Bitwise exclusive or of two non-negative values: what an LDS swizzle is made of."""

    __slots__ = ("left", "right")

    def __init__(self, left: Index, right: Index) -> None:
        self.left, self.right, self.variables = left, right, left.variables | right.variables
        self.low, self.high = 0, (1 << max(left.high, right.high).bit_length()) - 1
        self.is_open = left.is_open or right.is_open
        self.key = f"({left.key})^({right.key})"


class Clamp(_Node):
    """The nearest value in `0..last`: what reflected and replicated edges are made of."""

    __slots__ = ("last", "operand")

    def __init__(self, operand: Index, last: Size) -> None:
        self.operand, self.last, self.variables = operand, last, operand.variables
        self.low = max(min(operand.low, lowest(last)), 0)
        self.high = max(min(operand.high, highest(last)), 0)
        self.is_open = operand.is_open or sizes.is_open(last)
        self.key = f"clamp({operand.key}, {key_of(last)})"


Atom = Variable | Quotient | Remainder | Lookup | Xor | Clamp


class Index(_Node):
    __slots__ = ("constant", "terms")

    def __init__(self, terms: Iterable[tuple[Atom, Size]] = (), constant: Size = 0) -> None:
        kept = sorted((term for term in terms if term[1]), key=lambda term: term[0].key)
        self.terms, self.constant = dict(kept), constant
        self.variables = frozenset().union(*(atom.variables for atom in self.terms))
        self.low, self.high = lowest(constant), highest(constant)
        self.is_open, spelled = not isinstance(constant, int), []
        for atom, weight in kept:
            if isinstance(weight, int):
                corners = [atom.low * weight, atom.high * weight]
                spelled.append(f"{weight}*{atom.key}")
            else:
                weights = (lowest(weight), highest(weight))
                corners = [end * factor for end in (atom.low, atom.high) for factor in weights]
                spelled.append(f"({weight.key})*{atom.key}")
            self.low, self.high = self.low + min(corners), self.high + max(corners)
            self.is_open |= atom.is_open or not isinstance(weight, int)
        self.key = " + ".join([*spelled, key_of(constant)])

    def __add__(self, other: Index | Size) -> Index:
        if isinstance(other, Index):
            return weighted_sum([self, other], [1, 1])
        return Index(self.terms.items(), self.constant + other) if other else self

    def __mul__(self, factor: Size) -> Index:
        return self if factor == 1 else weighted_sum([self], [factor])

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __rsub__(self, other: Size) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: Size) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: Size) -> Index:
        return _divide(self, divisor)[1]

    def __xor__(self, other: Index) -> Index:
        if self.low == self.high and other.low == other.high:
            return constant(self.low ^ other.low)
        return self + other if ZERO in (self, other) else _single(Xor(self, other))

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        if self.variables.isdisjoint(values):
            return self
        atoms = [_substitute(atom, values) for atom in self.terms]
        return weighted_sum(atoms, self.terms.values(), self.constant)

    def evaluate(self, values: Mapping[Variable, int], point: sizes.Point | None = None) -> int:
        """A variable that is left out is at its low end, and without `point` sizes are typical."""

        def read(variable: Variable) -> int:
            return values.get(variable, variable.low)

        def number(size: Size) -> int:
            if isinstance(size, int):
                return size
            return sizes.at_typical(size) if point is None else sizes.resolve(size, point)

        def visit(operand: Index) -> int:
            return operand.evaluate(values, point)

        return number(self.constant) + sum(
            number(weight) * _apply(atom, read, visit, number)
            for atom, weight in self.terms.items()
        )

    def partition(self, belongs: Callable[[Atom, Size], bool]) -> tuple[Index, Index]:
        """The terms that `belongs` accepts, and the rest with the constant."""
        chosen = {atom: weight for atom, weight in self.terms.items() if belongs(atom, weight)}
        rest = (term for term in self.terms.items() if term[0] not in chosen)
        return Index(chosen.items()), Index(rest, self.constant)


ZERO = Index()


def constant(value: Size) -> Index:
    return Index((), value)


def variable(name: str, extent: Size, start: int = 0) -> Index:
    """An unknown that takes `extent` values from `start` on."""
    return _single(Variable(name, start, start + extent - 1))


def weighted_sum(indices: Iterable[Index], weights: Iterable[Size], offset: Size = 0) -> Index:
    return _weighted_sum(tuple(indices), tuple(weights), offset)


@lru_cache(1 << 14)
def _weighted_sum(indices: tuple[Index, ...], weights: tuple[Size, ...], offset: Size) -> Index:
    terms: dict[Atom, Size] = {}
    for index, factor in zip(indices, weights, strict=True):
        offset += index.constant * factor
        for atom, weight in index.terms.items():
            terms[atom] = terms.get(atom, 0) + weight * factor
    return _rejoin(Index(terms.items(), offset))


def delinearize(index: Index, extents: Sequence[Size]) -> tuple[Index, ...]:
    """Row-major digits of `index`. The first is not wrapped, so an overshoot stays visible."""
    digits = []
    for extent in reversed(extents[1:]):
        digits.append(index % extent)
        index = index // extent
    return (index, *reversed(digits))[: len(extents)]


def lookup(table: Sequence[int], index: Index) -> Index:
    """`table[index]`. Outside the table, some entry of it."""
    if index.is_open and not 0 <= index.low <= index.high < len(table):
        index %= len(table)
        if index.low < 0 or index.high >= len(table):  # simplified, to a form with a looser range
            index = _single(Remainder(index, len(table)))
    reach = range(index.low, index.high + 1)
    entries = tuple(table[min(max(position, 0), len(table) - 1)] for position in reach)
    index -= index.low
    slope = entries[1] - entries[0] if len(entries) > 1 else 0
    if all(entry == entries[0] + slope * position for position, entry in enumerate(entries)):
        return index * slope + entries[0]
    factor = math.gcd(*entries)
    return _single(Lookup(index, tuple(entry // factor for entry in entries))) * factor


def clamp(index: Index, last: Size) -> Index:
    """`max(min(index, last), 0)`"""
    if not index.terms:
        return constant(sizes.maximum(sizes.minimum(index.constant, last), 0))
    least, most = ends(index)
    if lowest(least) >= 0 and lowest(last - most) >= 0:
        return index
    return _single(Clamp(index, last))


@lru_cache(_CACHE_SIZE)
def ends(index: Index) -> tuple[Size, Size]:
    """The least and the greatest value, in terms of the call's sizes."""
    least = most = index.constant
    for atom, weight in index.terms.items():
        first, last = (end * weight for end in _atom_ends(atom))
        if lowest(weight) < 0:
            falls = highest(weight) <= 0
            first, last = (last, first) if falls else _ordered(first, last)
        least, most = least + first, most + last
    return least, most


def _ordered(first: Size, second: Size) -> tuple[Size, Size]:
    return sizes.minimum(first, second), sizes.maximum(first, second)


def _atom_ends(atom: Atom) -> tuple[Size, Size]:
    match atom:
        case Variable():
            return atom.low, atom.last
        case Quotient(is_open=True):
            least, most = ends(atom.operand)
            return least // atom.divisor, most // atom.divisor
        case Remainder():
            return 0, atom.divisor - 1
        case Clamp(is_open=True):
            return 0, sizes.maximum(atom.last, 0)
    return atom.low, atom.high


def _single(atom: Atom) -> Index:
    return constant(atom.low) if atom.low == atom.high else Index([(atom, 1)])


def _substitute(atom: Atom, values: Mapping[Variable, Index]) -> Index:
    if atom.variables.isdisjoint(values):
        return _single(atom)
    result: Index = _apply(atom, values.__getitem__, lambda operand: operand.substitute(values))
    return result


def _apply(
    atom: Atom,
    read: Callable[[Variable], Any],
    visit: Callable[[Index], Any],
    number: Callable[[Size], int] | None = None,
) -> Any:
    """The atom's operation on visited operands, which are numbers or indices."""

    def divisor_for(divisor: Size) -> Size:
        return max(number(divisor), 1) if number else divisor

    match atom:
        case Variable():
            return read(atom)
        case Quotient():
            return visit(atom.operand) // divisor_for(atom.divisor)
        case Remainder():
            return visit(atom.operand) % divisor_for(atom.divisor)
        case Lookup():
            at = visit(atom.operand)
            return lookup(atom.table, at) if isinstance(at, Index) else atom.table[at]
        case Xor():
            return visit(atom.left) ^ visit(atom.right)
        case Clamp():
            at = visit(atom.operand)
            return max(min(at, number(atom.last)), 0) if number else clamp(at, atom.last)


@lru_cache(_CACHE_SIZE)
def _divide(index: Index, divisor: Size) -> tuple[Index, Index]:
    """Quotient and remainder, found together so that `_rejoin` recognises them as a pair."""
    whole, rest = _split_multiples(index, divisor)
    if (carry := _fixed_quotient(rest, divisor)) is not None:
        return whole + carry, rest - carry * divisor
    if not rest.terms:
        return whole + rest.constant // divisor, constant(rest.constant % divisor)

    factors = {_common_factor(weight, divisor) for weight in rest.terms.values()} - {1}
    for factor in sorted(factors, key=lambda size: (-highest(size), key_of(size))):
        coarse, fine = _split_multiples(rest, factor)
        if (carry := _fixed_quotient(fine, factor)) is not None:
            quotient, remainder = _divide(coarse + carry, divisor // factor)
            return whole + quotient, remainder * factor + fine - carry * factor

    if sizes.is_open(divisor) and rest.low < 0:  # a dividend that may be negative costs more
        whole, rest = whole - whole.constant, rest + whole.constant * divisor
    quotient, remainder = _single(Quotient(rest, divisor)), _single(Remainder(rest, divisor))
    match list(rest.terms.items()), rest.constant, divisor:
        case [(Lookup() as atom, int(weight))], int(offset), int(step):
            entries = [entry * weight + offset for entry in atom.table]
            quotient = lookup([entry // step for entry in entries], atom.operand)
            remainder = lookup([entry % step for entry in entries], atom.operand)
        case [(Quotient() as atom, 1)], _, _:
            quotient = (atom.operand + rest.constant * atom.divisor) // (atom.divisor * divisor)
        case [(Remainder() as atom, 1)], 0, _ if times := exact_quotient(atom.divisor, divisor):
            quotient, remainder = atom.operand // divisor % times, atom.operand % divisor
    return whole + quotient, remainder


def _fixed_quotient(index: Index, divisor: Size) -> int | None:
    """`index // divisor`, if that is the same everywhere."""
    if isinstance(divisor, int):
        return index.low // divisor if index.low // divisor == index.high // divisor else None
    if index == ZERO:
        return 0
    least, most = ends(index)
    for carry in (0, -1):
        if lowest(least - carry * divisor) >= 0 > highest(most - (carry + 1) * divisor):
            return carry
    return None


def _common_factor(weight: Size, divisor: Size) -> Size:
    number = math.gcd(known_divisor(weight), known_divisor(divisor))
    if sizes.is_open(weight) and sizes.is_open(divisor):
        symbolic = weight // known_divisor(weight)
        if highest(symbolic) > 0 and exact_quotient(divisor, symbolic) is not None:
            return number * symbolic
    return number


def _split_multiples(index: Index, divisor: Size) -> tuple[Index, Index]:
    """`(whole, rest)` with `index == divisor * whole + rest`."""
    whole, rest = [], []
    for atom, weight in index.terms.items():
        times, left_over = split_multiple(weight, divisor)
        rest.append((atom, weight)) if left_over else whole.append((atom, times))
    times, left_over = split_multiple(index.constant, divisor)
    return Index(whole, times), Index(rest, left_over)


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
    for factor in sorted(set(map(known_divisor, guard.terms.values())) - {1}, reverse=True):
        coarse, fine = _split_multiples(guard, factor)
        if (carry := _fixed_quotient(fine, factor)) is not None:
            return simplify_guard(coarse + carry)
    if guard.is_open and guard.low < 0 <= guard.high:
        least, most = ends(guard)
        return ZERO if lowest(least) >= 0 else constant(-1) if highest(most) < 0 else guard
    return guard


def undecided(guards: Iterable[Index]) -> tuple[Index, ...]:
    """Those of the guards that may fail, simplified."""
    simplified = (simplify_guard(guard) for guard in guards if guard.low < 0)
    return tuple(guard for guard in simplified if guard.low < 0)
