"""`CBAInfer` and `CAInfer` lines: convolution, bias, batch norm and activation in one kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rockfuse.graph import reference
from rockfuse.graph.graph import Graph
from rockfuse.graph.operation import labelled
from rockfuse.graph.ops import transcendental
from rockfuse.graph.primitives import convert, widen
from rockfuse.graph.tensor import Tensor
from rockfuse.miopen import flags
from rockfuse.miopen.activation import MODES, Activation, coefficient
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.commands import conv as conv_command
from rockfuse.miopen.conv_problem import ConvProblem, spread, verdict
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.tasks import Arrays, Task, Verdict
from rockfuse.verification.accuracy import relative_error, tolerance
from rockfuse_runtime.dtypes import Array, DType

# The steps of each -J: c convolution, b bias, n batch norm, a activation.
FUSIONS = ("cbna", "cna", "na", "cn", "cba", "ca", "cb")
FLAGS = (
    *conv_command.SHAPE_FLAGS,
    Flag("n", "batchsize", 32, minimum=0),
    Flag("J", "fusion_mode", 0, choices=range(len(FUSIONS)), also=("-F",)),
    Flag("m", "activMode", 3, choices=MODES),
    Flag("M", "bnMode", 0, choices=(0, 1)),
    coefficient("A", "alpha", 1.0),
    coefficient("B", "beta", 0.0),
    coefficient("G", "gamma", 1.0),
    *flags.ignored(dot_graph="D"),
)
# Without a convolution, the log has a batch norm's letters.
_LOGGED_NORM_FLAGS = (
    *FLAGS,
    Flag("m", "bnMode", 0, choices=(0, 1)),
    Flag("D", "in_d", 32),
    *flags.ignored(inverse_variance="I"),
)
_EPSILON = 1e-5


@dataclass(frozen=True)
class FusedProblem:
    """A batch norm has statistics for each channel if it is `spatial`, else for each activation."""

    conv: ConvProblem
    steps: str
    activation: Activation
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
        return self.activation(x) if "a" in self.steps else x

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


def _is_logged_norm(line: Line) -> bool:
    """Everywhere else, -I is a layout."""
    return line.value_after("-I") in ("0", "1")


def _flags(line: Line) -> tuple[Flag, ...]:
    return _LOGGED_NORM_FLAGS if _is_logged_norm(line) else FLAGS


def read(line: Line, values: Values, dtype: DType) -> FusedProblem:
    named = line.command.startswith("CAInfer") and not values.given("fusion_mode")
    steps = "ca" if named else FUSIONS[values["fusion_mode"]]
    if "c" not in steps:  # the default filter must not be what refuses a small image
        rank = ("-_", "3") if _is_logged_norm(line) and values.given("in_d") else ()
        pointwise = (*line.arguments, *rank, "-@", "1", "-y", "1", "-x", "1")
        values = COMMAND.values(replace(line, arguments=pointwise))
    return FusedProblem(
        conv_command.problem(line, values, dtype, directions=("forward",)),
        steps,
        Activation(values["activMode"], values["alpha"], values["beta"], values["gamma"]),
        spatial=values["bnMode"] == 1,
    )


COMMAND: Command = Command(("CBAInfer", "CAInfer"), _flags, read)
