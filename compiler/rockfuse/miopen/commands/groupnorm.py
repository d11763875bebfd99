"""`groupnorm` lines."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.miopen import flags, layer, normalization
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.normalization import Normalization
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.layout import Layout

FLAGS = (
    *flags.sizes(n=32, c=32, D=14, H=14, W=14),
    Flag("g", "num_groups", 4, minimum=1),
    layer.direction_flag(default=1),
    *normalization.FLAGS,
    *flags.ignored(mt="u"),
)


@dataclass(frozen=True)
class GroupNorm(Normalization):
    groups: int

    @property
    def grouped(self) -> tuple[int, ...]:
        return self.shape[0], self.groups, self.shape[1] // self.groups, *self.shape[2:]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(2, len(self.grouped)))

    @property
    def shared_axes(self) -> tuple[int, ...]:
        return 0, *self.axes[1:]


def read(line: Line, values: Values, dtype: DType) -> GroupNorm:
    if values["in_channels"] % values["num_groups"]:
        raise Error(f"{values.show('num_groups')} does not divide {values.show('in_channels')}")
    # The log always has -W, and leaves out the axes that a tensor lacks.
    as_logged = values.given("in_w")
    image = [name for name in ("in_d", "in_h", "in_w") if values.given(name) or not as_logged]
    shape = values.shape("batchsize", "in_channels", *image)
    return GroupNorm(
        shape,
        Layout.row_major(len(shape)),
        dtype,
        values.directions(layer.DIRECTIONS),
        values["eps"],
        affine=values["mode"] == 1,
        saves=True,
        groups=values["num_groups"],
    )


COMMAND = Command(("groupnorm",), FLAGS, read)
