"""The shapes of a model's inputs: which sizes are open, and which of those are the same."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from rockfuse.graph.graph import Dim
from rockfuse_dialects.sizes import Expression, Shape, Size
from rockfuse_runtime import Error
from rockfuse_runtime.errors import unknown

# The bound of an open size that the caller says nothing about, by what its name suggests.
_BATCH_BOUND, _STEPS_BOUND, _STEPS = 64, 1024, re.compile("seq|step|time|len|frame", re.IGNORECASE)
_BATCH = Dim("batch", _BATCH_BOUND)
# What tools write for a size that has no name.
_NO_NAME = ("?", "-1", "None")
# Each pair of sizes that is tried costs an import.
_MAX_PAIRED = 4


@dataclass(frozen=True)
class InputShapes:
    """`unnamed` are the open sizes that the file gives no name. Each starts as one of its own."""

    shapes: Mapping[str, Shape]
    unnamed: Collection[Expression]

    @staticmethod
    def of(
        inputs: Sequence[onnx.ValueInfoProto], given: Mapping[str, Sequence[Size]]
    ) -> InputShapes:
        for name in given.keys() - {info.name for info in inputs}:
            raise unknown("input", name, [info.name for info in inputs])
        declared = {info.name: _declared(info, given.get(info.name)) for info in inputs}
        taken = {str(size) for shape in declared.values() for size in shape}
        numbered = (f"{_BATCH.name}_{number}" for number in itertools.count(2))
        free = (name for name in itertools.chain([_BATCH.name], numbered) if name not in taken)
        unnamed: list[Expression] = []

        def opened(name: str) -> Expression:
            if name not in _NO_NAME:
                return Dim(name, _STEPS_BOUND if _STEPS.search(name) else _BATCH_BOUND)
            unnamed.append(Dim(next(free), _BATCH_BOUND))
            return unnamed[-1]

        shapes = {
            name: tuple(opened(size) if isinstance(size, str) else size for size in shape)
            for name, shape in declared.items()
        }
        return InputShapes(shapes, unnamed)

    def equated(self, involved: Collection[Expression]) -> Iterator[InputShapes]:
        """Ways to take unnamed sizes for others, the mildest first, for a node that needs it.

        Such sizes become one `Dim`, so a call in which they differ is refused.
        """
        sizes = dict.fromkeys(size for shape in self.shapes.values() for size in shape)
        symbols = [size for size in sizes if isinstance(size, Expression)]
        symbols.sort(key=lambda symbol: symbol in self.unnamed)
        own = [symbol for symbol in symbols if symbol in involved]
        pairs = itertools.combinations(own, 2) if len(own) <= _MAX_PAIRED else ()
        batches = [symbol for symbol in symbols if symbol in self.unnamed or symbol == _BATCH]
        groups: Iterable[tuple[Expression, ...]] = dict.fromkeys(
            [*pairs, tuple(own), tuple(batches)]
        )
        for group in groups:
            if dropped := {symbol for symbol in group[1:] if symbol in self.unnamed}:
                shapes = {
                    name: tuple(group[0] if size in dropped else size for size in shape)
                    for name, shape in self.shapes.items()
                }
                yield replace(self, shapes=shapes)


def _declared(info: onnx.ValueInfoProto, given: Sequence[Size] | None) -> Sequence[Size | str]:
    """The caller's shape, or else the file's, with a name for its open size."""
    if not info.type.HasField("tensor_type"):
        raise Error(f"input {info.name!r} is no tensor")
    dims = info.type.tensor_type.shape.dim
    declared = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in dims
    ]
    if given is not None:
        pairs = zip(declared, given, strict=False)
        if dims and (
            len(given) != len(dims) or any(isinstance(a, int) and a != b for a, b in pairs)
        ):
            raise Error(
                f"input {info.name!r} has the shape {declared}, which {list(given)} does not fit"
            )
        if any(isinstance(size, str) for size in given):
            raise Error(f"the shape of {info.name!r} takes integers and rf.Dim, not {list(given)}")
        return given
    several = sum(isinstance(size, str) for size in declared) > 1
    if several or not info.type.tensor_type.HasField("shape"):
        raise Error(
            f"input {info.name!r} has the shape {declared}, and only one size can stay open: "
            "give the others with input_shapes, "
            f"or as in --input-shape {info.name}=1x3x224x224"
        )
    return declared
