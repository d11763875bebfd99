"""`layernorm` lines."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.miopen import flags, layer, normalization
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.normalization import Normalization
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import DType

# The shape has three spellings: the log's -n and -c, the driver's -N and -C, and its former -X.
FLAGS = (
    *flags.sizes(n=100, c=3, D=0, H=32, W=32),
    Flag("N", "in_n", 100, minimum=1),
    Flag("C", "in_c", 3, minimum=0),
    Flag("X", "input", ""),
    Flag("L", "layout", ""),
    Flag("o", "normalized_dim", 3, minimum=0),
    layer.direction_flag(),
    *normalization.FLAGS,
    *flags.ignored(mt="u"),
)


@dataclass(frozen=True)
class LayerNorm(Normalization):
    first_axis: int

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.first_axis, len(self.shape)))

    @property
    def shared_axes(self) -> tuple[int, ...]:
        return tuple(range(self.first_axis))

    @property
    def independent_axis(self) -> int | None:
        return max(self.shared_axes, key=self.shape.__getitem__, default=None)


def read(line: Line, values: Values, dtype: DType) -> LayerNorm:
    if values["input"]:
        shape, layout = layer.tensor_of(values, "input")
    else:
        batch = "batchsize" if values.given("batchsize") else "in_n"
        channels = "in_channels" if values.given("in_channels") else "in_c"
        # The log leaves out the axes that a tensor lacks.
        as_logged = (batch, channels) == ("batchsize", "in_channels")
        image = [name for name in ("in_d", "in_h", "in_w") if values.given(name) or not as_logged]
        shape = values.shape(batch, channels, *image)
        layout = layer.layout_of(values, len(shape))
    first_axis = values["normalized_dim"]
    if first_axis >= len(shape) and values.given("normalized_dim"):
        raise Error(f"{values.show('normalized_dim')} is no axis of the shape {shape}")
    return LayerNorm(
        shape,
        layout,
        dtype,
        values.directions(layer.DIRECTIONS),
        values["eps"],
        affine=values["mode"] == 1,
        saves=True,
        first_axis=min(first_axis, len(shape) - 1),
    )


COMMAND = Command(("layernorm",), FLAGS, read)
