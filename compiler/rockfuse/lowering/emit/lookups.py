"""Loops over rows that a thread picks as it goes: a binary search, and the sum of a segment.

Each works on a whole thread tile at once, so that the loads of its elements overlap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from rockfuse.lowering.emit.builder import Builder
from rockfuse.lowering.emit.values import Value, apply, constant, where
from rockfuse_dialects import index
from rockfuse_dialects.sizes import Size, bound

# For each element, what its row holds. The row may be out of range.
Take = Callable[[Value], Value]

_ROWS_IN_FLIGHT = 4
_COMBINE = {"sum": Value.__add__, "prod": Value.__mul__, "max": Value.maximum, "min": Value.minimum}


def search(builder: Builder, take: Take, length: Size, wanted: Value) -> Value:
    """How many of `length` ascending rows are less than `wanted`, found from the top bit down."""
    limit = builder.emit(index.constant(length)).astype("i32")
    bits = 32 - apply("math.ctlz", limit)
    steps = builder.as_index(bits, bound(length).bit_length() + 1)
    with builder.loop(steps, [constant(0, "i32", wanted.width)]) as loop:
        (found,) = loop.carried
        tried = found + (bits.like(1) << bits - 1 - builder.emit(loop.step))
        loop.carried = [where((tried <= limit) & (take(tried - 1) < wanted), tried, found)]
    return loop.carried[0]


def reduce_segments(
    builder: Builder, take: Take, starts: Value, stops: Value, kind: str, neutral: Value
) -> Value:
    """Combines the rows from `starts` up to `stops`, in their order."""
    lengths = stops - starts
    longest = functools.reduce(Value.maximum, lengths.split(1), constant(0, "i32"))
    steps = (longest + (_ROWS_IN_FLIGHT - 1)).divide_unsigned(_ROWS_IN_FLIGHT)
    count = builder.as_index(steps, 2**31 // _ROWS_IN_FLIGHT + 1, per_lane=True)
    with builder.loop(count, [neutral]) as loop:
        terms = []
        for number in range(_ROWS_IN_FLIGHT):
            offset = builder.emit(loop.step * _ROWS_IN_FLIGHT + number)
            term = take(where(inside := lengths > offset, starts + offset, -1))
            terms.append(where(inside, term.astype(neutral.element), neutral))
        loop.carried = [functools.reduce(_COMBINE[kind], terms, loop.carried[0])]
    return loop.carried[0]
