"""The sizes of an import that depend on data, and that each call reads back from the device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from rockfuse.graph import control
from rockfuse.graph.graph import Dim
from rockfuse.graph.nodes import Node, ancestors
from rockfuse.graph.tensor import Tensor
from rockfuse.onnx import axes, fitting
from rockfuse_dialects.sizes import Condition, Size, Symbol, is_open, symbols_in, volume

# Where nothing tells how long a computed length may be.
MOST = axes.SAMPLES.bound
# Each of several sizes that make one shape.
_USUAL_IN_SHAPE = 16
# An input that is no longer than this may be meant as a shape, or as a part of one.
_MAX_SHAPE_INPUT = 64

_DATA = ("input", "parameter", "carried", "branch", "loop")

# An output's name, and which of its sizes.
Key = tuple[str, int]


class ReadBacks:
    """`ranges` are what an earlier walk has found. A backend `fixes_inputs` that hold shapes."""

    def __init__(self, ranges: Mapping[Key, Symbol], *, fixes_inputs: bool) -> None:
        self._ranges, self._fixes_inputs = ranges, fixes_inputs
        self._made: list[tuple[Key, Symbol]] = []

    def read(
        self, values: Tensor, owner: str, stem: str, most: int = MOST, first: int = 0
    ) -> list[Size]:
        """The elements of a vector as open sizes, numbered from `first` for their `owner`."""
        (count,) = values.shape
        assert isinstance(count, int)
        usual = axes.STEPS.typical if count == 1 else _USUAL_IN_SHAPE
        sizes = []
        for key in ((owner, first + number) for number in range(count)):
            size = control.new_size(values.graph, stem, most, usual=usual)
            if found := self._ranges.get(key):
                limits = {"min": found.min, "multiple_of": found.multiple_of}
                size = Dim(size.name, found.max, typical=found.typical, **limits)
            sizes.append(size)
            self._made.append((key, symbols_in([size])[0]))
        control.read_back(values, sizes)
        return list(sizes)

    def may_read(self, values: Tensor) -> bool:
        """Whether these can serve as any op's sizes. Those that follow no data have a formula."""
        sources = sources_of(values)
        are_shapes = all(
            not is_open(*source.shape) and volume(source.shape) <= _MAX_SHAPE_INPUT
            for source in sources
        )
        is_list = values.dtype.kind == "i" and not is_open(*values.shape)
        return bool(sources) and is_list and not (self._fixes_inputs and are_shapes)

    def fitted(self, conditions: Sequence[Condition]) -> dict[Key, Symbol]:
        """The sizes of which the model refuses some values. An unrolled loop repeats its keys."""
        counts = Counter(key for key, _ in self._made)
        once = ((key, symbol) for key, symbol in self._made if counts[key] == 1)
        narrowed = ((key, symbol, fitting.narrowed(symbol, conditions)) for key, symbol in once)
        return {key: new for key, old, new in narrowed if new != old}


def sources_of(values: Tensor) -> list[Node]:
    """The data that a tensor follows."""
    nodes = values.graph.nodes
    reached = (nodes[position] for position in ancestors(nodes, [values.position]))
    return [node for node in reached if node.kind in _DATA]
