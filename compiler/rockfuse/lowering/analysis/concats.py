"""Where values lie in memory, once `place_concats` has made each concat a tree of copies."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockfuse.lowering.rewriting import ops_named
from rockfuse_dialects import attributes
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.transforms import Slice, Transform


@dataclass(frozen=True)
class Home:
    """A value lies in the buffer of `whole`: in all of it, or in a `part`."""

    whole: ir.Value
    part: Slice | None = None

    @property
    def slices(self) -> list[Transform]:
        """From the whole to the value."""
        return [self.part] if self.part else []

    @property
    def pads(self) -> list[Transform]:
        """From the value to the shape of the whole."""
        return [self.part.inverse(shape_of(self.whole))] if self.part else []


class Homes(dict[ir.Value, Home]):
    """It lists concats and their parts. Any other value is its own home."""

    def __missing__(self, value: ir.Value) -> Home:
        return Home(value)


def homes(block: ir.Block) -> Homes:
    found = Homes()
    for op in reversed(ops_named(block, "rock.concat")):
        home, axis = found.setdefault(op.result, Home(op.result)), attributes.get(op, "axis")
        start = home.part.start if home.part else 0
        for operand in op.operands:
            assert operand not in found, "place_concats gives each part one place"
            length = shape_of(operand)[axis]
            found[operand] = Home(home.whole, Slice(axis, start, length))
            start += length
    return found
