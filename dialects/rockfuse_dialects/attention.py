"""What an attention computes. The graph and the dialect share this description.

Every tensor is a batch of matrices, (batch, head, group, row, column). The `group` query heads of
a head share its keys and values, whose own group has a size of 1.

| direction | results |
| --- | --- |
| forward | the output, the log-sum-exp of each row's scores, and the remainder of that |
| query | the query's gradient, and with an additive mask that of the scores |
| key_value | the key's gradient, and the value's |

The remainder is what rounding took from the log-sum-exp. That is all of the sum where a mask adds
-1e9 to a whole row.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from rockfuse_dialects.sizes import Shape, Size

T = TypeVar("T")
Direction = Literal["forward", "query", "key_value"]

# Dropout keeps a weight if a hash of `seed + KEY_STEP * key`, a signed 32-bit number, is at least
# `Attention.threshold`. Each round is a shift and a multiplier, of Chris Wellons's lowbias32.
KEY_STEP = 0x9E3779B9 - 2**32
HASH_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32))


@dataclass(frozen=True)
class Attention:
    """If it is `causal`, query i sees the keys up to i + `diagonal`.

    A row that sees no key has a log-sum-exp of -inf. It gives zeros if `safe`, and else NaNs.
    """

    scale: float
    causal: bool = False
    diagonal: Size = 0
    dropout: float = 0.0
    safe: bool = True

    @property
    def threshold(self) -> int:
        return int(self.dropout * 2**32) - 2**31

    @property
    def gain(self) -> float:
        """Of the weights that dropout keeps."""
        return 1 / (1 - self.dropout)


class Operands(NamedTuple, Generic[T]):
    """A boolean `mask` says which scores count, and a float one is added to them.

    From `seeds` on, all but the output's gradient have one column. Only gradients take the last
    four. `delta` is the sum over a row of the output times its gradient.
    """

    query: T
    key: T
    value: T
    mask: T | None = None
    seeds: T | None = None
    output_gradient: T | None = None
    logsumexp: T | None = None
    remainder: T | None = None
    delta: T | None = None

    @property
    def given(self) -> list[T]:
        return [operand for operand in self if operand is not None]

    @property
    def slots(self) -> tuple[bool, ...]:
        """Which are given."""
        return tuple(operand is not None for operand in self)


def in_slots(given: Iterable[T], slots: Iterable[object]) -> Operands[T]:
    remaining = iter(given)
    return Operands._make(next(remaining) if filled else None for filled in slots)


def operand_shapes(query: Shape, value: Shape) -> Operands[Shape]:
    """What each must have, beside a query and a value of these shapes."""
    (*heads, _, _, width), (*_, keys, value_width) = query, value
    rows, shared = query[:-1], (*heads, 1, keys)
    column = (*rows, 1)
    return Operands(
        query,
        (*shared, width),
        (*shared, value_width),
        mask=(*rows, keys),
        seeds=column,
        output_gradient=(*rows, value_width),
        logsumexp=column,
        remainder=column,
        delta=column,
    )


def result_shapes(direction: Direction, query: Shape, value: Shape, additive: bool) -> list[Shape]:
    rows, shapes = query[:-1], operand_shapes(query, value)
    if direction == "forward":
        return [(*rows, value[-1]), (*rows, 1), (*rows, 1)]
    if direction == "query":
        return [query, (*rows, value[-2])][: 1 + additive]
    return [shapes.key, shapes.value]
