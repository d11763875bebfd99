"""A `conv` line's problem: its graphs, and the check of their results."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rockfuse.build import solver_names
from rockfuse.graph.graph import Graph
from rockfuse.graph.numpy_convolutions import convolve
from rockfuse.graph.operation import labelled
from rockfuse.graph.ops import convolution
from rockfuse.graph.tensor import Tensor
from rockfuse.miopen import sampling
from rockfuse.miopen.arrangement import Arrangement
from rockfuse.miopen.tasks import Arrays, Task, Verdict, is_written
from rockfuse.verification.accuracy import product_error, relative_error, spread_over_tiles
from rockfuse_dialects.convolution import Geometry
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import Array, DType

# Each direction's result, and its operands in the order of its primitive.
DIRECTIONS = {
    "forward": ("y", ("x", "w")),
    "backward_data": ("dx", ("dy", "w")),
    "backward_weight": ("dw", ("dy", "x")),
}
_PRIMITIVES = {"y": "conv", "x": "conv_bwd_data", "w": "conv_bwd_weight"}
# NumPy forms a whole result within these in a second or two.
_FULL_MULTIPLY_ADDS, _FULL_ELEMENTS_TIMES_TAPS = 1 << 31, 1 << 26


@dataclass(frozen=True)
class ConvProblem:
    """`shapes` and `arrangements` are those of x, w and y, and of their gradients."""

    shapes: tuple[tuple[int, ...], ...]
    arrangements: tuple[Arrangement, ...]
    geometry: Geometry
    dtype: DType
    out_dtype: DType
    directions: tuple[str, ...]
    transposed: bool
    bias: bool
    fp16_alt: int
    solver: str
    allow_tf32: bool = False

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shapes["xwy".index(name[-1])]

    def arrangement(self, name: str) -> Arrangement:
        return self.arrangements["xwy".index(name[-1])]

    def role(self, name: str) -> str:
        """A transposed convolution is an ordinary one with x and y exchanged."""
        return ({"x": "y", "y": "x"} if self.transposed else {}).get(name[-1], name[-1])

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.shape(self.role("y"))) * math.prod(self.shape("w")[1:])

    @property
    def fits_reference(self) -> bool:
        elements = sum(map(math.prod, self.shapes)) * math.prod(self.shape("w")[2:])
        return self.multiply_adds <= _FULL_MULTIPLY_ADDS and elements <= _FULL_ELEMENTS_TIMES_TAPS

    def options(self) -> dict[str, Any]:
        return {"solver": self.solver} | ({"allow_tf32": True} if self.allow_tf32 else {})

    def tasks(self) -> list[Task]:
        return [
            Task(it, self.graph(it), self.multiply_adds, partial(self._verify, it))
            for it in self.directions
        ]

    def graph(self, only: str | None = None) -> Graph:
        g, directions = Graph(), [only] if only else self.directions
        names = dict.fromkeys(name for direction in directions for name in DIRECTIONS[direction][1])
        tensors = {
            it: self.arrangement(it).input(g, it, self.shape(it), self.dtype) for it in names
        }
        for direction in directions:
            bias = None
            if self.bias and direction == "forward":
                kind = dtypes.INT32 if self.out_dtype == dtypes.INT8 else self.out_dtype
                bias = g.input("b", self.shape("y")[1:2], kind)
            name = DIRECTIONS[direction][0]
            self.arrangement(name).output(name, self.compute(direction, tensors, bias))
            if self.bias and direction == "backward_weight":
                g.output("db", tensors["dy"].sum((0, *range(2, tensors["dy"].ndim))))
        return g

    def compute(self, direction: str, tensors: dict[str, Tensor], bias: Tensor | None) -> Tensor:
        name = DIRECTIONS[direction][0]
        kind, (first, second) = _PRIMITIVES[self.role(name)], self._operands(direction)
        with labelled(kind):
            settings = (self.shape(name), self.geometry, self.fp16_alt)
            result = convolution.direction(
                kind, tensors[first], tensors[second], *settings, backward=name != "y"
            )
            return convolution.finish(
                result, bias, self.out_dtype if self.dtype == dtypes.INT8 else None
            )

    def sums(self, direction: str, inputs: Arrays) -> tuple[Any, Array, Array]:
        """What to index the result with, and there the exact sums and their sums of squares."""
        name = DIRECTIONS[direction][0]
        role, shape = self.role(name), self.shape(name)
        known = {
            self.role(it): self.arrangement(it).logical(inputs[it], self.shape(it))
            for it in self._operands(direction)
        }
        if self.fits_reference:
            wide = [array.astype(np.float64) for array in known.values()]
            exact = partial(convolve, _PRIMITIVES[role], self.geometry, shape)
            return ..., exact(*wide), exact(*(array * array for array in wide))
        points = sampling.choose_points(shape, self.length(direction))
        terms = (
            sampling.products(role, point, known, self.shape("w"), self.geometry)
            for point in points
        )
        totals, squares = np.array([(it.sum(), (it * it).sum()) for it in terms]).reshape(-1, 2).T
        return tuple(np.array(points, np.int64).reshape(-1, len(shape)).T), totals, squares

    def length(self, direction: str) -> int:
        """The most products in one sum."""
        w, role = self.shape("w"), self.role(DIRECTIONS[direction][0])
        if role == "w":
            return self.multiply_adds // math.prod(w)
        return math.prod(w[2:]) * (w[1] if role == "y" else w[0] // self.geometry.groups)

    def _operands(self, direction: str) -> list[str]:
        """In the primitive's order: y before x before w."""
        return sorted(DIRECTIONS[direction][1], key=lambda name: "yxw".index(self.role(name)))

    def _verify(self, direction: str, inputs: Arrays, outputs: Arrays) -> Verdict:
        name = DIRECTIONS[direction][0]
        whole = self.arrangement(name).logical(outputs[name], self.shape(name))
        where, expected, squares = self.sums(direction, inputs)
        if "b" in inputs:
            bias = spread(inputs["b"], whole.shape)[where]
            expected, squares = expected + bias, squares + bias * bias
        if self.out_dtype == dtypes.INT8:
            expected = expected.clip(-128, 127)
        if any(name.startswith(("winograd", "fft")) for name in solver_names.parse(self.solver)):
            squares = spread_over_tiles(squares)
        passed = product_error(whole[where], expected, squares, self.length(direction)) <= 1
        if "db" in outputs:
            dy = self.arrangement("dy").logical(inputs["dy"], self.shape("dy"))
            terms = (dy[:, k].astype(np.float64) for k in range(dy.shape[1]))
            totals, squares = np.array([(it.sum(), (it * it).sum()) for it in terms]).T
            passed &= product_error(outputs["db"], totals, squares, dy[:, 0].size) <= 1
        return verdict(whole, where, expected, passed)


def spread(values: Array, shape: tuple[int, ...]) -> Array:
    """Values that start at the channel axis, repeated over a result, in float64."""
    trailing = (1,) * (len(shape) - 1 - values.ndim)
    return np.broadcast_to(values.astype(np.float64).reshape(values.shape + trailing), shape)


def verdict(whole: Array, where: Any, expected: Array, passed: bool) -> Verdict:
    points = None if where is ... else expected.size
    return Verdict(passed and is_written(whole), relative_error(whole[where], expected), points)
