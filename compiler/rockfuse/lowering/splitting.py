"""Splits a long sum, or any other reduction, into parts that run side by side.

The caller decides on a `Split`, cuts the operands, reduces each chunk, and merges the partial
results. They are merged in a fixed order, so results repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rockfuse.lowering.named import Named, Names
from rockfuse_dialects import rock
from rockfuse_dialects.sizes import Size, ceil_div, maximum, minimum


@dataclass(frozen=True)
class Split:
    """So many `parts`, each a `chunk` of neighbouring terms. Together they cover the axis."""

    parts: Size
    chunk: Size

    @staticmethod
    def of(terms: Size, max_parts: Size, multiple: int = 1) -> Split:
        """With a chunk that is a `multiple`, and no empty part. Both may follow the call."""
        chunk = maximum(ceil_div(terms, max_parts * multiple), 1) * multiple
        return Split(minimum(ceil_div(terms, chunk), max_parts), chunk)

    def cut(self, value: Named, name: str, part: str = "part", neutral: float = 0.0) -> Named:
        """Turns the axis `name` into `part` and a chunk, which keeps the name."""
        value = value.extend(name, self.parts * self.chunk, neutral)
        return value.split(name, **{part: self.parts, name: self.chunk})


def merge(partials: Named, kept: Names, kind: str, element: str, **settings: Any) -> Named:
    """Combines the partial results along all axes but the `kept` ones."""
    parts = [name for name in partials.names if name not in kept]
    merged = rock.reduce(partials.order(*kept, *parts).value, kind, len(parts), element, **settings)
    return Named.of(merged, kept)


def merge_moments(partials: Mapping[str, Named], kept: Names, kind: str) -> Named:
    """As `merge`, for one moment of the whole from all `rock.MOMENTS` of its parts."""
    parts = [name for name in partials[kind].names if name not in kept]
    order = ("pivot", "count", "offset", "squared_distance")
    operands = [partials[moment].order(*kept, *parts).value for moment in order]
    return Named.of(rock.moment(operands, kind, len(parts)), kept)
