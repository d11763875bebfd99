"""`activ` lines."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rockfuse.graph.autodiff.backward import grad
from rockfuse.miopen import flags, layer
from rockfuse.miopen.activation import MODES, POWER, Activation, coefficient
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.layer import Layer, Ports
from rockfuse_runtime.dtypes import Array, DType
from rockfuse_runtime.layout import Layout

FLAGS = (
    *flags.sizes(n=100, c=3, H=32, W=32),
    layer.direction_flag(),
    Flag("m", "mode", 3, choices=MODES),
    coefficient("A", "alpha", 1.0),
    coefficient("B", "beta", 1.0),
    coefficient("G", "gamma", 1.0),
)
_NEAR_THE_ROOT = 0.01


@dataclass(frozen=True)
class Activ(Layer):
    activation: Activation

    algorithm = "elementwise"

    @property
    def independent_axis(self) -> int:
        return self.shape.index(max(self.shape))

    def prepare(self, inputs: dict[str, Array]) -> None:
        """Where its base is nearly 0, a power has no correct digits in any arithmetic."""
        if self.activation.mode == POWER:
            x, root = inputs["x"].astype(np.float32), self.activation.root
            near = np.abs(x - root) < _NEAR_THE_ROOT
            inputs["x"] = np.where(near, root + _NEAR_THE_ROOT, x).astype(self.dtype)

    def build(self, direction: str, ports: Ports) -> None:
        x = ports.input("x")
        if direction == "forward":
            ports.output("y", self.activation(x))
        else:
            ports.output("dx", grad(self.activation(x), x, ports.input("dy"))[0])


def read(line: Line, values: Values, dtype: DType) -> Activ:
    shape = values.shape("batchsize", "in_channels", "in_h", "in_w")
    activation = Activation(values["mode"], values["alpha"], values["beta"], values["gamma"])
    directions = values.directions(layer.DIRECTIONS)
    return Activ(shape, Layout.row_major(len(shape)), dtype, directions, activation)


COMMAND = Command(("activ",), FLAGS, read)
