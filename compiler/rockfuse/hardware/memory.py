"""LDS banks, and the swizzles that spread a tile over them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from rockfuse_dialects.index import Index

# The widest load or store of one lane, in global memory and in LDS.
ACCESS_BYTES = 16
# A row of one of wgmma's operands in LDS.
LINE_BYTES = 128
_PADDINGS, _SKEWS = (
    (0, ACCESS_BYTES, 2 * ACCESS_BYTES),
    (ACCESS_BYTES, 3 * ACCESS_BYTES, 2 * ACCESS_BYTES),
)
_SKEW_PERIOD = 8
_BANK_BYTES = 4

Number = TypeVar("Number", int, Index)
# For each bit of a key, lowest first, the bit of the row's number that it is.
Key = tuple[int | None, ...]
# A row, and a 16-byte chunk in it. Or the bits in which two such places differ.
_Chunk = tuple[int, int]


class WaveAccess(NamedTuple):
    """One LDS instruction, with a row and a byte for each lane."""

    places: tuple[tuple[int, int], ...]
    nbytes: int = ACCESS_BYTES
    is_write: bool = False


@dataclass(frozen=True)
class Banks:
    """`count` banks of 4 bytes. Lanes conflict only within a lane group, which shares a cycle.

    `groups` has the lane group of each four lanes, for 16-byte reads. Others go in lanes' order.
    """

    count: int
    groups: tuple[int, ...]

    @property
    def line_bytes(self) -> int:
        return _BANK_BYTES * self.count

    def cycles(self, addresses: list[int]) -> int:
        """That the slowest lane group takes, where each lane reads 16 bytes."""
        by_group = defaultdict(set)
        for lane, address in enumerate(addresses):
            by_group[self.groups[lane // 4]].add(address)
        uses = (Counter(at % self.line_bytes for at in group) for group in by_group.values())
        return max(max(counts.values()) for counts in uses)

    def rivals(self, access: WaveAccess) -> Iterator[tuple[_Chunk, _Chunk]]:
        """The pairs of chunks that must not share banks. More than a line holds are left out."""
        met: defaultdict[tuple[int, int], dict[_Chunk, None]] = defaultdict(dict)
        # Lanes that read the same bytes can be merged, so that several groups share a cycle.
        fits_a_line = len(set(access.places)) * access.nbytes <= self.line_bytes
        for lane, (row, byte) in enumerate(access.places):
            group = lane * max(access.nbytes, _BANK_BYTES) // self.line_bytes
            if access.nbytes == ACCESS_BYTES and not access.is_write:
                group = 0 if fits_a_line else self.groups[lane // 4]
            met[group, byte % ACCESS_BYTES // _BANK_BYTES][row, byte // ACCESS_BYTES] = None
        for chunks in met.values():
            yield from itertools.combinations(list(chunks)[: self.line_bytes // ACCESS_BYTES], 2)


# AMD's were measured on MI300X, W7900, MI350X and RX 9070 XT: nod-ai/amd-shark-ai, empirical-lds.
IN_ORDER = Banks(32, (0, 0, 1, 1, 2, 2, 3, 3))
CROSSED = Banks(32, (0, 1, 2, 3, 1, 0, 3, 2, 4, 5, 6, 7, 5, 4, 7, 6))
WIDE = Banks(64, (0, 1, 1, 0, 1, 0, 0, 1, 2, 3, 3, 2, 3, 2, 2, 3))


@dataclass(frozen=True)
class Swizzle:
    """Rows of `row_bytes`, in which the number of each 16-byte chunk is XORed with two keys.

    A key may move a chunk to another row of its line, so it takes only bits that number lines.
    That makes a swizzle its own inverse.
    """

    row_bytes: int
    key: Key
    skew: Key = ()

    def address(self, row: Number, byte: Number) -> Number:
        period, chunk = 1 << len(self.key), byte // ACCESS_BYTES
        key = _gathered(row, self.key) ^ _gathered(row, self.skew)
        chunk += row * (self.row_bytes // ACCESS_BYTES)
        turned = chunk // period * period + (chunk % period ^ key)
        return turned * ACCESS_BYTES + byte % ACCESS_BYTES


@functools.cache
def swizzle_for(banks: Banks, row_bytes: int, *accesses: WaveAccess) -> Swizzle:
    """One under which the accesses do not conflict, or as many of the first ones as can be.

    A swizzle is linear in the bits of an address. So whether two chunks share banks depends only on
    the bits in which they differ, and each bit of the row can get its XOR mask in turn.
    """
    slots, row_chunks = banks.line_bytes // ACCESS_BYTES, row_bytes // ACCESS_BYTES
    first = max(slots // row_chunks, 1).bit_length() - 1
    pairs = (pair for access in accesses for pair in banks.rivals(access))
    differences = {(a[0] ^ b[0], a[1] ^ b[1]) for a, b in pairs}
    rows = functools.reduce(operator.or_, (row for row, _ in differences), 0)

    def slot(row: int, chunk: int, masks: tuple[int, ...]) -> int:
        chosen = (mask for bit, mask in enumerate(masks) if row >> bit & 1)
        return functools.reduce(operator.xor, chosen, (row * row_chunks + chunk) % slots)

    def completions(masks: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        bit = len(masks)
        if not rows >> bit:
            yield masks
            return
        taken = {slot(row, chunk, masks) for row, chunk in differences if row >> bit == 1}
        for mask in sorted(range(slots), key=int.bit_count) if rows >> bit & 1 else [0]:
            if mask not in taken and sum(mask & other > 0 for other in masks) < 2:
                yield from completions((*masks, mask))

    if (masks := next(completions((0,) * first), None)) is None:
        return swizzle_for(banks, row_bytes, *accesses[:-1])
    sources = [
        [*(bit for bit, mask in enumerate(masks) if mask >> place & 1), None, None]
        for place in range(max(masks, default=0).bit_length())
    ]
    return Swizzle(row_bytes, *(tuple(bits[layer] for bits in sources) for layer in (0, 1)))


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


@functools.cache
def pitch_for(
    banks: Banks, row_bytes: int, reads: tuple[tuple[int, int], ...], *, written_apart: int
) -> Pitch:
    """The best for a wave's `reads`. A transposing copy writes rows `written_apart` together."""
    pitches = [
        Pitch(row_bytes + padding, written_apart or _SKEW_PERIOD, skew)
        for skew in (_SKEWS if written_apart else (0, *_SKEWS))
        for padding in _PADDINGS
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
