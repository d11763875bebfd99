"""A problem that is one small graph for each direction, checked against the float64 reference."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from rockfuse.graph.graph import Graph
from rockfuse.graph.primitives import convert, widen
from rockfuse.graph.reference import reference
from rockfuse.graph.tensor import Tensor
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.tasks import Arrays, Task, Verdict, is_written
from rockfuse.verification.accuracy import relative_error, tolerance
from rockfuse_dialects.sizes import Shape
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import Array, DType
from rockfuse_runtime.layout import Layout

DIRECTIONS = ("forward", "backward")
# The reference gets through so many elements in a second or two.
_FULL_ELEMENTS = 1 << 23


def direction_flag(default: int = 0) -> Flag:
    return Flag("F", "forw", default, choices=range(4))


def layout_of(values: Values, rank: int, text: str | None = None) -> Layout:
    """That of --layout, unless a `text` is given."""
    text = values["layout"] if text is None else text
    try:
        return Layout.parse(None if text in ("", "NW") else text, rank)
    except Error:
        raise Error(f"{text!r} is no layout for {rank} axes; for 4, NHWC is one") from None


def tensor_of(values: Values, name: str) -> tuple[tuple[int, ...], Layout]:
    """A flag such as 8x3x32x32, which a comma and a layout or the strides may follow."""
    lengths, _, order = values[name].partition(",")
    part = Flag("", name, 1, minimum=1, maximum=2**63)
    shape = tuple(part.read_list(lengths, "x"))
    if not order[:1].isdigit():
        return shape, layout_of(values, len(shape), order)
    strides = part.read_list(order, "x")
    layout = Layout.of_strides(shape, strides) if len(strides) == len(shape) else None
    if layout is None:
        raise Error(f"{values.show(name)} is not densely packed: leave the strides out")
    plain = Layout.row_major(len(shape))
    return shape, plain if layout.matches(plain, shape) else layout


class Ports:
    """A graph's inputs and outputs.

    Unless told otherwise, a port has the layer's shape and type, and at that rank its layout.
    """

    def __init__(self, layer: Layer) -> None:
        self.graph, self._layer = Graph(), layer
        self._inputs: dict[str, Tensor] = {}

    def input(self, name: str, shape: Shape | None = None, dtype: DType | None = None) -> Tensor:
        """As f32."""
        return widen(self.stored(name, shape, dtype))

    def stored(
        self,
        name: str,
        shape: Shape | None = None,
        dtype: DType | None = None,
        layout: Layout | None = None,
    ) -> Tensor:
        """An input in its own type."""
        if name not in self._inputs:
            shape = self._layer.shape if shape is None else shape
            order = layout or self._layout(shape)
            self._inputs[name] = self.graph.input(name, shape, dtype or self._layer.dtype, order)
        return self._inputs[name]

    def output(
        self, name: str, tensor: Tensor, dtype: DType | None = None, layout: Layout | None = None
    ) -> None:
        stored = convert(tensor, dtype or self._layer.dtype)
        self.graph.output(name, stored, layout or self._layout(tensor.shape))

    def blended(
        self, name: str, tensor: Tensor, alpha: float, beta: float, layout: Layout | None = None
    ) -> None:
        """An output that is alpha times the result, plus beta times what it held before."""
        scaled = widen(tensor) if alpha == 1 else widen(tensor) * alpha
        if beta:
            scaled += widen(self.stored(f"old_{name}", tensor.shape, layout=layout)) * beta
        self.output(name, scaled, layout=layout)

    def _layout(self, shape: Shape) -> Layout | None:
        return self._layer.layout if len(shape) == len(self._layer.shape) else None


@dataclass(frozen=True)
class Layer(ABC):
    """`shape` and `layout` are those of the main input. The gradient that comes in is "dy"."""

    shape: tuple[int, ...]
    layout: Layout
    dtype: DType
    directions: tuple[str, ...]

    algorithm: ClassVar[str] = "reduction"
    # An absolute error that is no fault, for results in which terms of size 1 may cancel.
    noise: ClassVar[float] = 0.0

    @abstractmethod
    def build(self, direction: str, ports: Ports) -> None: ...

    def prepare(self, inputs: dict[str, Array]) -> None:  # noqa: B027
        """Moves random inputs into the range that they must have."""

    @property
    def independent_axis(self) -> int | None:
        """Slices along it affect each other only through sums over "dy"."""
        return 0

    @property
    def reference_cost(self) -> int:
        """In elements."""
        return math.prod(self.shape)

    @property
    def multiply_adds(self) -> int:
        return 0

    def options(self) -> dict[str, Any]:
        return {}

    def graph(self, only: str | None = None) -> Graph:
        ports = Ports(self)
        for direction in [only] if only else self.directions:
            self.build(direction, ports)
        return ports.graph

    def tasks(self) -> list[Task]:
        return [
            Task(
                direction,
                self.graph(direction),
                self.multiply_adds,
                partial(self._verify, direction),
                partial(self._prepare, direction),
                self.algorithm,
            )
            for direction in self.directions
        ]

    def _sample(self, direction: str) -> tuple[Graph, dict[str, Any]]:
        """The graph of the slices that are checked, and their index in each tensor that has them.

        A large problem is checked on its first and last slice and a few between.
        """
        axis, whole = self.independent_axis, self.graph(direction)
        if axis is None or self.reference_cost <= _FULL_ELEMENTS:
            return whole, {}
        size, rng = self.shape[axis], np.random.default_rng(0)
        between = rng.integers(size, size=size * _FULL_ELEMENTS // self.reference_cost // 2)
        slices = np.unique([0, size - 1, *between])
        shape = (*self.shape[:axis], len(slices), *self.shape[axis + 1 :])
        few = replace(self, shape=shape).graph(direction)
        before, after = _port_shapes(whole), _port_shapes(few)
        return few, {
            name: tuple(
                slice(None) if old == new else slices
                for old, new in zip(before[name], after[name], strict=True)
            )
            for name in before
            if before[name] != after[name]
        }

    def _prepare(self, direction: str, inputs: dict[str, Array]) -> None:
        self.prepare(inputs)
        few, index = self._sample(direction)
        if "dy" in index and any(port.name not in index for port in few.network().outputs):
            # A sum over all slices can be checked if only the sampled ones add to it.
            given, inputs["dy"] = inputs["dy"], np.zeros_like(inputs["dy"])
            inputs["dy"][index["dy"]] = given[index["dy"]]

    def _verify(self, direction: str, inputs: Arrays, outputs: Arrays) -> Verdict:
        few, index = self._sample(direction)
        expected = reference(few, {name: x[index.get(name, ...)] for name, x in inputs.items()})
        pairs = [(outputs[name][index.get(name, ...)], exact) for name, exact in expected.items()]
        return Verdict(
            all(self._agrees(*pair) for pair in pairs) and all(map(is_written, outputs.values())),
            max(relative_error(*pair) for pair in pairs),
            sum(exact.size for exact in expected.values()) if index else None,
        )

    def _agrees(self, actual: Array, exact: Array) -> bool:
        """Each element may be off by its own rounding, and by what f32 loses on the largest."""
        own, magnitude = ml_dtypes.finfo(actual.dtype), np.abs(exact)
        largest = magnitude.max(initial=0, where=np.isfinite(exact))
        slack = tolerance([dtypes.FLOAT32]) * largest + float(own.smallest_subnormal) + self.noise
        with np.errstate(over="ignore"):
            overflows = np.isinf(actual) & (actual == exact.astype(actual.dtype))
        close = np.isclose(actual.astype(np.float64), exact, float(own.eps), slack)
        return bool((close | overflows).all())


def _port_shapes(graph: Graph) -> dict[str, Shape]:
    network = graph.network()
    return {port.name: graph.nodes[port.node].shape for port in (*network.inputs, *network.outputs)}
