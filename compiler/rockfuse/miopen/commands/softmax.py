"""`softmax` lines."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.graph.ops.reductions import log_softmax, softmax
from rockfuse.graph.ops.transcendental import exp
from rockfuse.miopen import flags, layer
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.layer import Layer, Ports
from rockfuse_runtime.dtypes import DType

FLAGS = (
    *flags.sizes(n=100, c=3, H=32, W=32),
    Flag("L", "layout", ""),
    layer.direction_flag(),
    # 0 is the fast form and 1 the accurate one, which serves for both.
    Flag("a", "algorithm", 1, choices=(0, 1, 2)),
    Flag("m", "mode", 1, choices=(0, 1)),
    Flag("A", "alpha", 1.0),
    Flag("B", "beta", 0.0),
)


@dataclass(frozen=True)
class Softmax(Layer):
    """Over the channels of each pixel, or else over each whole sample."""

    over_channels: bool
    logarithmic: bool
    alpha: float
    beta: float

    @property
    def independent_axis(self) -> int:
        axes = (0, *range(2, len(self.shape))) if self.over_channels else (0,)
        return max(axes, key=self.shape.__getitem__)

    def build(self, direction: str, ports: Ports) -> None:
        rows = self.shape if self.over_channels else (self.shape[0], -1)
        if direction == "forward":
            name, x = "y", ports.input("x").reshape(rows)
            result = (log_softmax if self.logarithmic else softmax)(x, 1)
        else:  # as in MIOpen, from the forward pass's result
            name, (y, dy) = "dx", (ports.input(given).reshape(rows) for given in ("y", "dy"))
            if self.logarithmic:
                result = dy - exp(y) * dy.sum(1, keepdim=True)
            else:
                result = y * (dy - (dy * y).sum(1, keepdim=True))
        ports.blended(name, result.reshape(self.shape), self.alpha, self.beta)


def read(line: Line, values: Values, dtype: DType) -> Softmax:
    shape = values.shape("batchsize", "in_channels", "in_h", "in_w")
    return Softmax(
        shape,
        layer.layout_of(values, len(shape)),
        dtype,
        values.directions(layer.DIRECTIONS),
        over_channels=values["mode"] == 1,
        logarithmic=values["algorithm"] == 2,
        alpha=values["alpha"],
        beta=values["beta"],
    )


COMMAND = Command(("softmax",), FLAGS, read)
