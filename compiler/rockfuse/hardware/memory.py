"""LDS banks, and the swizzles that spread a tile over them."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

from rockfuse_dialects.index import Index

# The widest load or store of one lane, in global memory and in LDS.
ACCESS_BYTES = 16
# A wave reads from at most 32 rows at once.
_ROW_BITS = range(5)
_PADDINGS, _SKEWS = (0, ACCESS_BYTES, 2 * ACCESS_BYTES), (ACCESS_BYTES, 3 * ACCESS_BYTES)

Number = TypeVar("Number", int, Index)
# For each bit of a key, lowest first, the bit of the row's number that it is.
Key = tuple[int | None, ...]


@dataclass(frozen=True)
class Banks:
    """`count` banks of 4 bytes. Lanes conflict only within a lane group, which shares a cycle.

    `groups` has the lane group of each four lanes, for 16-byte reads.
    """

    count: int
    groups: tuple[int, ...]

    @property
    def line_bytes(self) -> int:
        return 4 * self.count

    def conflict(self, addresses: list[int]) -> bool:
        """Whether a 16-byte read by each lane takes more than a cycle for some lane group."""
        return self.cycles(addresses) > 1

    def cycles(self, addresses: list[int]) -> int:
        """That the slowest lane group takes for such a read."""
        by_group = defaultdict(set)
        for lane, address in enumerate(addresses):
            by_group[self.groups[lane // 4]].add(address)
        uses = (Counter(at % self.line_bytes for at in group) for group in by_group.values())
        return max(max(counts.values()) for counts in uses)


# AMD's were measured on MI300X, W7900, MI350X and RX 9070 XT: nod-ai/amd-shark-ai, empirical-lds.
IN_ORDER = Banks(32, (0, 0, 1, 1, 2, 2, 3, 3))
CROSSED = Banks(32, (0, 1, 2, 3, 1, 0, 3, 2, 4, 5, 6, 7, 5, 4, 7, 6))
WIDE = Banks(64, (0, 1, 1, 0, 1, 0, 0, 1, 2, 3, 3, 2, 3, 2, 2, 3))


@dataclass(frozen=True)
class Swizzle:
    """Rows of `row_bytes`, in which the number of each 16-byte chunk is XORed with two keys."""

    row_bytes: int
    key: Key
    skew: Key = ()

    def address(self, row: Number, byte: Number) -> Number:
        period, chunk = 1 << len(self.key), byte // ACCESS_BYTES
        key = _gathered(row, self.key) ^ _gathered(row, self.skew)
        turned = chunk // period * period + (chunk % period ^ key)
        return row * self.row_bytes + turned * ACCESS_BYTES + byte % ACCESS_BYTES


@cache
def swizzle_for(
    banks: Banks, row_bytes: int, reads: tuple[tuple[int, int], ...], *, transposed: bool
) -> Swizzle:
    """One under which a wave's `reads`, a row and a byte for each lane, do not conflict.

    A `transposed` copy writes rows that are eight apart together, so those must differ too.
    """
    length = (min(row_bytes, banks.line_bytes) // ACCESS_BYTES).bit_length() - 1
    first = max(banks.line_bytes // row_bytes, 1).bit_length() - 1
    # In this order, the bits also tell apart the rows to which a `ColumnOrder` sends lanes.
    skew = ((3, 5, 4, 6)[:length] if length > 2 else (3, 4)) if transposed else ()
    by_line = Swizzle(row_bytes, tuple(range(first, first + length)), skew)
    keys = itertools.product((*_ROW_BITS, None), repeat=length)
    for swizzle in itertools.chain([by_line], (replace(by_line, key=key) for key in keys)):
        if not banks.conflict([swizzle.address(row, byte) for row, byte in reads]):
            return swizzle
    return by_line


@dataclass(frozen=True)
class Pitch:
    """Rows that start `row_bytes` apart, and `skew` more after each `period` of them.

    It takes more LDS than a swizzle, but suits any width, and all of a lane's reads are one address
    plus constants.
    """

    row_bytes: int
    period: int = 1
    skew: int = 0

    def address(self, row: Number, byte: Number) -> Number:
        return row * self.row_bytes + row // self.period * self.skew + byte

    @staticmethod
    def most_bytes(rows: int, row_bytes: int) -> int:
        """Of a tile with the pitch that `pitch_for` finds."""
        return rows * (row_bytes + max(_PADDINGS)) + rows // 4 * max(_SKEWS)


@cache
def pitch_for(
    banks: Banks, row_bytes: int, reads: tuple[tuple[int, int], ...], *, written_apart: int
) -> Pitch:
    """As `swizzle_for`. A transposing copy writes rows together that are `written_apart`."""
    pitches = [
        Pitch(row_bytes + padding, written_apart or 1, skew)
        for padding in _PADDINGS
        for skew in (_SKEWS if written_apart else [0])
    ]
    return min(pitches, key=lambda pitch: banks.cycles([pitch.address(*read) for read in reads]))


def _gathered(row: Number, key: Key) -> Number:
    """Takes neighbouring bits as one field, which is one operation."""
    total, place = row * 0, 0
    shifts = (None if bit is None else bit - own for own, bit in enumerate(key))
    for shift, field in itertools.groupby(shifts):
        length = len(list(field))
        if shift is not None:
            total += row // (1 << place + shift) % (1 << length) * (1 << place)
        place += length
    return total
