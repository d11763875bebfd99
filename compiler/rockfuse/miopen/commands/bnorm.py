"""`bnorm` lines: batch normalization, with or without an activation after it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from rockfuse.graph.ops.transcendental import rsqrt
from rockfuse.graph.tensor import Tensor
from rockfuse.miopen import flags
from rockfuse.miopen.activation import MODES, Activation, coefficient
from rockfuse.miopen.command import FLOAT_SUFFIXES, Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.layer import Ports, layout_of
from rockfuse.miopen.normalization import Normalization
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import Array, DType

FLAGS = (
    *flags.sizes(n=32, c=3, D=0, H=32, W=32),
    Flag("L", "layout", ""),
    Flag("F", "forw", 0, choices=(0, 1, 2)),
    Flag("b", "back", 0, choices=(0, 1)),
    Flag("m", "mode", 0, choices=(0, 1)),
    Flag("s", "save", 0, choices=(0, 1)),
    Flag("r", "run", 0, choices=(0, 1)),
    Flag("I", "inverse_variance", 0, choices=(0, 1)),
    Flag("f", "activ_mode", 0, choices=MODES),
    coefficient("x", "activ_alpha", 1.0),
    coefficient("y", "activ_beta", 1.0),
    coefficient("z", "activ_gamma", 1.0),
    *flags.ignored(alpha="A", beta="B", ping_pong_buffers="Q"),
)
_MIXED_SUFFIXES = {"fp16fp32": dtypes.FLOAT16, "bfp16fp32": dtypes.BFLOAT16}
_EPSILON, _MOMENTUM = 1e-5, 0.1
_NEAR_A_KINK = 1e-3


@dataclass(frozen=True)
class BatchNorm(Normalization):
    """Statistics are for each channel if it is `spatial`, else for each activation.

    A `mixed` one has its scale and bias in the type of x, and its gradients in f32.
    """

    spatial: bool
    mixed: bool
    tracks: bool
    inverse_variance: bool
    fused: Activation

    @property
    def axes(self) -> tuple[int, ...]:
        return (0, *range(2, len(self.shape))) if self.spatial else (0,)

    @property
    def shared_axes(self) -> tuple[int, ...]:
        return self.axes

    @property
    def independent_axis(self) -> int:
        return 1

    @property
    def statistics_dtype(self) -> DType:
        return dtypes.FLOAT32

    @property
    def scale_dtype(self) -> DType:
        return self.dtype if self.mixed else dtypes.FLOAT32

    @property
    def gradient_dtype(self) -> DType:
        return dtypes.FLOAT32 if self.mixed else self.dtype

    @property
    def has_activation(self) -> bool:
        return self.fused.mode != 0

    def activation(self, y: Tensor) -> Tensor:
        return self.fused(y)

    def build(self, direction: str, ports: Ports) -> None:
        x = ports.input("x")
        if direction == "inference":
            spread = self.statistic(ports, "rstd" if self.inverse_variance else "variance")
            rstd = spread if self.inverse_variance else rsqrt(spread + self.epsilon)
            self.finish(ports, (x - self.statistic(ports, "mean")) * rstd)
            return
        super().build(direction, ports)
        if self.tracks:
            count = math.prod(self.shape[axis] for axis in self.axes)
            centre, variance = self.moments(x)
            unbiased = variance * (count / max(count - 1, 1))
            for name, observed in (("running_mean", centre), ("running_variance", unbiased)):
                old = self.statistic(ports, name)
                self.output_statistic(ports, f"next_{name}", old + (observed - old) * _MOMENTUM)

    def prepare(self, inputs: dict[str, Array]) -> None:
        """No gradient comes in where rounding could put y on the other side of a kink."""
        super().prepare(inputs)
        if "dy" not in inputs or not self.has_activation:
            return
        for channel in range(self.shape[1]):
            x = inputs["x"][:, channel].astype(np.float64)
            axes = None if self.spatial else 0
            centre = inputs["mean"][channel] if self.saves else x.mean(axes)
            rstd = inputs["rstd"][channel] if self.saves else (x.var(axes) + self.epsilon) ** -0.5
            y = (x - centre) * rstd * inputs["scale"][channel] + inputs["bias"][channel]
            for kink in self.fused.kinks:
                inputs["dy"][:, channel][np.abs(y - kink) < _NEAR_A_KINK] = 0


def read(line: Line, values: Values, dtype: DType) -> BatchNorm:
    shape = values.shape("batchsize", "in_channels", "in_d", "in_h", "in_w")
    # The driver runs one direction, and -F goes before -b.
    direction = ("backward" if values["back"] else "forward", "forward", "inference")[
        values["forw"]
    ]
    return BatchNorm(
        shape,
        layout_of(values, len(shape)),
        dtype,
        (direction,),
        _EPSILON,
        affine=True,
        saves=bool(values["save"]) and direction != "inference",
        spatial=values["mode"] == 1,
        mixed=line.command.endswith(tuple(_MIXED_SUFFIXES)),
        tracks=bool(values["run"]) and direction == "forward",
        inverse_variance=bool(values["inverse_variance"]) and direction == "inference",
        fused=Activation(*(values[f"activ_{name}"] for name in ("mode", "alpha", "beta", "gamma"))),
    )


COMMAND = Command(("bnorm",), FLAGS, read, FLOAT_SUFFIXES | _MIXED_SUFFIXES)
