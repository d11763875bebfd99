"""`CBAInfer` lines: a convolution, a bias, a batch norm and an activation, as one kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rockfuse.graph import reference
from rockfuse.graph.graph import Graph
from rockfuse.graph.operation import labelled
from rockfuse.graph.ops import activations, arithmetic, transcendental
from rockfuse.graph.primitives import convert, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.miopen import conv_flags
from rockfuse.miopen.conv_problem import ConvProblem, spread, verdict
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.lines import Line
from rockfuse.miopen.tasks import Arrays, Task, Verdict
from rockfuse.verification.accuracy import relative_error, tolerance
from rockfuse_runtime.dtypes import Array, DType

# The steps of each -F: c convolution, b bias, n batch norm, a activation.
FUSIONS = ("cbna", "cna", "na", "cn", "cba", "ca", "cb")
# By -m, as functions of x, alpha, beta and gamma.
ACTIVATIONS: tuple[Callable[[Tensor, float, float, float], Tensor], ...] = (
    lambda x, *_: x,
    lambda x, *_: activations.sigmoid(x),
    lambda x, alpha, beta, _: activations.tanh(x * alpha) * beta,
    lambda x, *_: activations.relu(x),
    lambda x, *_: activations.softplus(x),
    lambda x, *_: abs(x),
    lambda x, alpha, beta, gamma: arithmetic.where(
        x * beta + alpha > 0, (x * beta + alpha) ** gamma, 0
    ),
    lambda x, alpha, *_: arithmetic.clamp(x, 0, alpha),
    lambda x, alpha, *_: activations.leaky_relu(x, alpha),
    lambda x, alpha, *_: activations.elu(x, alpha),
)
FLAGS = (
    *(replace(it, default=32) if it.name == "batchsize" else it for it in conv_flags.SHAPE_FLAGS),
    Flag("F", "fusion_mode", 0, choices=range(len(FUSIONS))),
    Flag("m", "activMode", 3, choices=range(len(ACTIVATIONS))),
    Flag("M", "bnMode", 0, choices=(0, 1)),
    Flag("A", "alpha", 1.0),
    Flag("B", "beta", 0.0),
    Flag("G", "gamma", 1.0),
)
_EPSILON = 1e-5


@dataclass(frozen=True)
class FusedProblem:
    """A batch norm has statistics for each channel if it is `spatial`, else for each activation."""

    conv: ConvProblem
    steps: str
    activation: int
    coefficients: tuple[float, float, float]
    spatial: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.conv.shape("y" if "c" in self.steps else "x")

    def options(self) -> dict[str, Any]:
        return {**self.conv.options(), "helper_kernels": False}

    def tasks(self) -> list[Task]:
        work = self.conv.multiply_adds if "c" in self.steps else 0
        return [Task(self.steps, self.graph(), work, self._verify)]

    def graph(self) -> Graph:
        g, conv = Graph(), self.conv
        names = "xw" if "c" in self.steps else "x"
        tensors = {
            it: conv.arrangement(it).input(g, it, conv.shape(it), conv.dtype) for it in names
        }
        x = conv.compute("forward", tensors, None) if "c" in self.steps else tensors["x"]
        trailing = (1,) * (len(self.shape) - 2)
        parameters = {
            name: g.constant(it.reshape(it.shape + trailing) if it.ndim == 1 else it)
            for name, it in self._parameters().items()
        }
        conv.arrangement("y").output("y", convert(self._epilogue(x, parameters), conv.dtype))
        return g

    def _parameters(self) -> dict[str, Array]:
        rng, statistics = (
            np.random.default_rng(0),
            self.shape[1:2] if self.spatial else self.shape[1:],
        )
        shapes = {"bias": self.shape[1:2]} if "b" in self.steps else {}
        if "n" in self.steps:
            shapes |= dict.fromkeys(("mean", "variance", "scale", "shift"), statistics)
        return {
            name: rng.uniform(0.25, 1, shape).astype(np.float32) for name, shape in shapes.items()
        }

    def _epilogue(self, x: Tensor, p: dict[str, Tensor]) -> Tensor:
        x = widen(x)
        if "b" in self.steps:
            with labelled("bias"):
                x = x + p["bias"]
        if "n" in self.steps:
            with labelled("batch_norm"):
                scale = p["scale"] * transcendental.rsqrt(p["variance"] + _EPSILON)
                x = x * scale + (p["shift"] - p["mean"] * scale)
        return ACTIVATIONS[self.activation](x, *self.coefficients) if "a" in self.steps else x

    def _verify(self, inputs: Arrays, outputs: Arrays) -> Verdict:
        """The epilogue's reference runs on just the elements that the convolution's gives."""
        conv = self.conv
        if "c" in self.steps:
            where, before, _ = conv.sums("forward", inputs)
        else:
            where, before = ..., conv.arrangement("x").logical(inputs["x"], self.shape)
        given = {name: spread(it, self.shape)[where] for name, it in self._parameters().items()}
        g = Graph()
        tensors = {name: g.input(name, before.shape) for name in ("x", *given)}
        g.output("y", self._epilogue(tensors["x"], tensors))
        expected = reference.reference(g, {"x": before.astype(np.float64), **given})["y"]
        whole = conv.arrangement("y").logical(outputs["y"], self.shape)
        passed = relative_error(whole[where], expected) <= tolerance([conv.dtype]) / 5
        return verdict(whole, where, expected, passed)


def read(line: Line, values: Values, dtype: DType) -> FusedProblem:
    return FusedProblem(
        conv_flags.problem(line, values, dtype, directions=("forward",)),
        FUSIONS[values["fusion_mode"]],
        values["activMode"],
        (values["alpha"], values["beta"], values["gamma"]),
        spatial=values["bnMode"] == 1,
    )
