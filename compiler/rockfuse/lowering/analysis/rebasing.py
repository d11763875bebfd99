"""Lets a kernel address a tensor past 2 GiB with 32-bit offsets, by moving the tensor's base.

An offset is split into an anchor, which a whole wave shares and adds to the pointer in 64 bits,
and a rest that is proven to be small in every call.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from rockfuse_dialects import index
from rockfuse_dialects.index import Atom, Index, Quotient, Remainder, Variable
from rockfuse_dialects.sizes import (
    Size,
    ceil_div,
    highest,
    is_at_most,
    is_open,
    known_divisor,
    lowest,
)

# A rest lies under this, with room for the access itself.
REACH = (1 << 31) - 64
# A rest that may be negative gets this margin, the same for all, so that accesses share a base.
_MARGIN = 1 << 30
# A constant up to this stays in the rest, for the same reason.
_SMALL = 1 << 28

Range = tuple[int, int]


@lru_cache(4096)
def anchor_of(offset: Index, *choices: frozenset[Variable]) -> Index | None:
    """An index with `0 <= offset - anchor < REACH`, of the first set of variables that has one."""
    for held in choices:
        for form in (offset, _without_remainders(offset, held)):
            anchor, (low, high) = _split(form, held)
            margin = _MARGIN if low < 0 else 0
            if low + margin >= 0 and high + margin < REACH:
                return anchor - margin
    return None


def _is_mixed(atom: Atom, held: frozenset[Variable]) -> bool:
    return not atom.variables <= held and not atom.variables.isdisjoint(held)


def _without_remainders(offset: Index, held: frozenset[Variable]) -> Index:
    """A remainder jumps back where its quotient steps on. Written as quotients, the two cancel."""
    parts = []
    for atom in offset.terms:
        if isinstance(atom, Quotient | Remainder) and _is_mixed(atom, held):
            operand = _without_remainders(atom.operand, held)
            quotient = operand // atom.divisor
            parts.append(
                quotient if isinstance(atom, Quotient) else operand - quotient * atom.divisor
            )
        else:
            parts.append(Index([(atom, 1)]))
    return index.weighted_sum(parts, offset.terms.values(), offset.constant)


def _split(offset: Index, held: frozenset[Variable]) -> tuple[Index, Range]:
    """The anchor, and the range of the rest."""
    anchor, ranges = index.ZERO, []
    constant = (lowest(offset.constant), highest(offset.constant))
    if max(map(abs, constant)) <= _SMALL:
        ranges.append(constant)
    else:
        anchor += offset.constant
    for atom, weight in offset.terms.items():
        if atom.variables <= held:
            anchor += Index([(atom, weight)])
        elif isinstance(atom, Quotient) and _is_mixed(atom, held):
            inner, moves = _split(atom.operand, held)
            anchor += inner // atom.divisor * weight
            ranges.append(_carries(moves, atom.divisor, weight))
        else:
            ranges.append(_scaled((atom.low, atom.high), weight))
    return anchor, (sum(low for low, _ in ranges), sum(high for _, high in ranges))


def _carries(moves: Range, divisor: Size, weight: Size) -> Range:
    """How far `weight * (x // divisor)` moves when x moves by so much."""
    least = max(lowest(divisor), 1)
    low, high = min(moves[0], 0), max(moves[1], 0)
    found = _scaled((low // least, ceil_div(high, least)), weight)
    if not is_open(divisor):
        return found
    # A long divisor carries seldom, so a weight that grows with it adds only one large step.
    for ratio in (known_divisor(weight) << power for power in range(0, 8, 2)):
        if is_at_most(weight, ratio * divisor) and is_at_most(-weight, ratio * divisor):
            reach = ratio * max(-low, high) + max(-lowest(weight), highest(weight))
            return max(found[0], -reach), min(found[1], reach)
    return found


def _scaled(ends: Iterable[int], weight: Size) -> Range:
    corners = [end * factor for end in ends for factor in (lowest(weight), highest(weight))]
    return min(corners), max(corners)
