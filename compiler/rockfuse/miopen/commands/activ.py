"""`activ` lines."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.graph.autodiff.backward import grad
from rockfuse.miopen import flags, layer
from rockfuse.miopen.activation import MODES, Activation, coefficient
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.layer import Layer, Ports
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.layout import Layout

FLAGS = (
    *flags.sizes(n=100, c=3, H=32, W=32),
    layer.direction_flag(),
    Flag("m", "mode", 3, choices=MODES),
    coefficient("A", "alpha", 1.0),
    coefficient("B", "beta", 1.0),
    coefficient("G", "gamma", 1.0),
)


@dataclass(frozen=True)
class Activ(Layer):
    activation: Activation

    algorithm = "elementwise"

    @property
    def independent_axis(self) -> int:
        return self.shape.index(max(self.shape))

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
