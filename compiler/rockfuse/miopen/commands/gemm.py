"""`gemm` lines: y = alpha * a @ b + beta * y, for a batch of matrices."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rockfuse.graph.tensor import Tensor
from rockfuse.miopen import flags
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.layer import Layer, Ports
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.layout import Layout

FLAGS = (
    Flag("b", "batch_count", 1, minimum=1),
    Flag("m", "a_h", 256, minimum=1),
    Flag("k", "a_w", 256, minimum=1),
    Flag("n", "b_w", 256, minimum=1),
    Flag("C", "isColMajor", 0),
    Flag("u", "transA", 0),
    Flag("v", "transB", 0),
    Flag("A", "alpha", 1.0),
    Flag("B", "beta", 0.0),
    Flag("F", "forw", 1, choices=range(8)),
    *flags.ignored(parallel="p"),
)
# MIOpen's driver has only the first. The others are the gradients of a and of b.
_DIRECTIONS = ("forward", "backward_data", "backward_weight")
# BLAS does so many multiply-adds in the time that the reference spends on one element elsewhere.
_MULTIPLY_ADDS_PER_ELEMENT = 256


@dataclass(frozen=True)
class Gemm(Layer):
    """`shape` is that of a: (batch, m, k)."""

    n: int
    b_layout: Layout
    y_layout: Layout
    alpha: float
    beta: float

    algorithm = "gemm"

    @property
    def independent_axis(self) -> int:
        return 1

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.shape) * self.n

    @property
    def reference_cost(self) -> int:
        batch, m, k = self.shape
        return batch * m * (k + self.n) + self.multiply_adds // _MULTIPLY_ADDS_PER_ELEMENT

    def build(self, direction: str, ports: Ports) -> None:
        batch, m, k = self.shape
        shapes = {"a": self.shape, "b": (batch, k, self.n), "dy": (batch, m, self.n)}
        layouts = {"a": self.layout, "b": self.b_layout, "dy": self.y_layout}

        def operand(name: str) -> Tensor:
            return ports.stored(name, shapes[name], layout=layouts[name])

        if direction == "forward":
            ports.blended("y", operand("a") @ operand("b"), self.alpha, self.beta, self.y_layout)
        elif direction == "backward_data":
            ports.blended("da", operand("dy") @ operand("b").transpose(1, 2), self.alpha, 0)
        else:
            product = operand("a").transpose(1, 2) @ operand("dy")
            ports.blended("db", product, self.alpha, 0, self.b_layout)


def read(line: Line, values: Values, dtype: DType) -> Gemm:
    def layout(transposed: int) -> Layout:
        return Layout((0, 2, 1) if bool(transposed) != bool(values["isColMajor"]) else (0, 1, 2))

    return Gemm(
        values.shape("batch_count", "a_h", "a_w"),
        layout(values["transA"]),
        dtype,
        values.directions(_DIRECTIONS, default=1),
        values["b_w"],
        layout(values["transB"]),
        layout(False),
        values["alpha"],
        values["beta"],
    )


COMMAND = Command(("gemm",), FLAGS, read)
