"""Splits a long sum, or any other reduction, into parts that run side by side.

The caller decides on a `Split`, cuts the operands, reduces each chunk, and merges the partial
results. They are merged in a fixed order, so results repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from rockfuse.graph.pointwise import neutral
from rockfuse.lowering.named import Named, Names
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import is_float
from rockfuse_dialects.sizes import Size, ceil_div, maximum, minimum
from rockfuse_runtime.dtypes import BY_MLIR_NAME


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

    def cut(self, value: Named, name: str, part: str = "part", fill: float = 0.0) -> Named:
        """Turns the axis `name` into `part` and a chunk, which keeps the name."""
        value = value.extend(name, self.parts * self.chunk, fill)
        return value.split(name, **{part: self.parts, name: self.chunk})


def merge(partials: Named, kept: Names, kind: str, element: str, **settings: Any) -> Named:
    """Combines the partial results along all axes but the `kept` ones."""
    parts = [name for name in partials.names if name not in kept]
    merged = rock.reduce(partials.order(*kept, *parts).value, kind, len(parts), element, **settings)
    return Named.of(merged, kept)


def _merge_moments(partials: Mapping[str, Named], kept: Names, kind: str) -> Named:
    """As `merge`, for one moment of the whole from all `rock.MOMENTS` of its parts."""
    parts = [name for name in partials[kind].names if name not in kept]
    order = ("pivot", "count", "offset", "squared_distance")
    operands = [partials[moment].order(*kept, *parts).value for moment in order]
    return Named.of(rock.moment(operands, kind, len(parts)), kept)


def in_parts(
    op: ir.OpView,
    cut: Callable[[ir.Value, float], Named],
    arrange: Callable[[Named], Named],
    **settings: Any,
) -> ir.Value:
    """A reduction in two steps.

    `cut` makes the last axis of an operand a part's terms, with padding of the given value.
    `arrange` puts the reduction's own kept axes first among those of the partial results.
    """
    kind, element = attributes.get(op, "kind"), element_of(op.result)

    def partial(chunks: Sequence[Named], kind: str, element: str, **more: Any) -> Named:
        operands, shape = [chunk.value for chunk in chunks], chunks[0].view.shape[:-1]
        value = rock.create("rock.reduce", operands, shape, element, kind=kind, axes=1, **more)
        return arrange(Named.of(value, chunks[0].names[:-1]))

    rank = len(shape_of(op.result))
    if not rock.is_moment(op):
        chunks = [cut(op.operands[0], neutral(kind, BY_MLIR_NAME[element_of(op.operands[0])]))]
        settings |= {key: attributes.get(op, key) for key in ("sparse", "solver")}
        sums = partial(chunks, kind, "f32" if is_float(element) else element, **settings)
        return merge(sums, sums.names[:rank], kind, element).value
    # Each moment needs all the partial ones. CSE then makes its siblings share them.
    counts = [rock.splat(1, shape_of(op.operands[0]), "f32")] * (len(op.operands) == 1)
    chunks = [cut(operand, 0.0) for operand in (*op.operands, *counts)]
    partials = {one: partial(chunks, one, "f32", **settings) for one in rock.MOMENTS}
    return _merge_moments(partials, partials[kind].names[:rank], kind).value
