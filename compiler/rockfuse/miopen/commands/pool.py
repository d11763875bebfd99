"""`pool` lines."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rockfuse.graph.autodiff.backward import grad
from rockfuse.graph.operation import labelled
from rockfuse.graph.ops import pooling
from rockfuse.graph.primitives import splat
from rockfuse.graph.tensor import Tensor
from rockfuse.miopen import flags, layer
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.layer import Layer, Ports
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import ceil_div
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.layout import Layout

_WINDOW_FLAGS = (
    *flags.per_axis("Zyx", "win", 3),
    *flags.per_axis("svu", "pool_stride", 1),  # -u and -v are the other way round in a conv line
    *flags.per_axis("opq", "pad", 0),
    Flag("m", "mode", "max", choices=("max", "avg", "avg_in")),
    Flag("z", "pad_mode", "default", choices=("default", "valid", "same")),
    layer.direction_flag(),
    *flags.ignored(index_position="M", index_type="I", pad_val="r", print="P", mt="U"),
    *flags.ignored(in_data="j", out_data="k", dump_root="l"),
)
_OTHER_TENSORS = {"dinput": "D", "output": "O", "doutput": "H"}
_TENSOR_FLAGS = (
    Flag("W", "input", ""),
    *(Flag(short, name, "") for name, short in _OTHER_TENSORS.items()),
)
# Earlier releases have a flag for each size.
_SIZE_FLAGS = (
    *flags.sizes(n=100, c=3, D=32, H=32, W=32),
    Flag("d", "spatial_dim", 2, choices=(2, 3)),
)


@dataclass(frozen=True)
class Pool(Layer):
    """An "avg" leaves the padding out of its divisor, and an "avg_in" counts it."""

    mode: str
    taps: tuple[int, ...]
    geometry: Geometry

    @property
    def independent_axis(self) -> int:
        return int(self.shape[1] > self.shape[0])

    @property
    def reference_cost(self) -> int:
        return math.prod(self.shape) * math.prod(map(ceil_div, self.taps, self.geometry.strides))

    def build(self, direction: str, ports: Ports) -> None:
        if direction == "forward":
            ports.output("y", self._pool(ports.input("x")))
            return
        dy = ports.input("dy", self.shape[:2] + self.geometry.positions(self.shape[2:], self.taps))
        # MIOpen keeps the place of each maximum; here it is found again. A mean needs no x.
        x = ports.input("x") if self.mode == "max" else splat(dy, 0, self.shape, dy.dtype)
        ports.output("dx", grad(self._pool(x), x, dy)[0])

    def _pool(self, x: Tensor) -> Tensor:
        with labelled(f"{self.mode}_pool"):
            if self.mode == "max":
                return pooling.pool(x, "max", self.taps, self.geometry)
            sums = pooling.pool(x, "sum", self.taps, self.geometry)
            if self.mode == "avg_in" or not any(
                self.geometry.pads_before + self.geometry.pads_after
            ):
                return sums * (1 / math.prod(self.taps))
            margins = [(0, 0)] * len(self.taps)
            counts = pooling.window_sizes(self.shape[2:], self.taps, self.geometry, margins)
            return sums * x.graph.constant(1 / counts)


def _names_a_tensor(line: Line) -> bool:
    return "x" in line.value_after("-W") or any(
        map(line.value_after, ("--input", "-O", "--output"))
    )


def _flags(line: Line) -> tuple[Flag, ...]:
    return _WINDOW_FLAGS + (_TENSOR_FLAGS if _names_a_tensor(line) else _SIZE_FLAGS)


def _input(line: Line, values: Values) -> tuple[tuple[int, ...], Layout]:
    if not _names_a_tensor(line):
        image = [values.at_least(f"in_{axis}", 1) for axis in "dhw"[-values["spatial_dim"] :]]
        shape = (values["batchsize"], values["in_channels"], *image)
        return shape, Layout.row_major(len(shape))
    if others := list(filter(values.given, _OTHER_TENSORS)):
        raise Error(f"leave {values.show(*others)} out: all tensors follow from --input")
    shape, layout = layer.tensor_of(values, "input")
    if len(shape) not in (4, 5):
        raise Error(f"{values.show('input')} must have 4 or 5 axes")
    return shape, layout


def _padding(values: Values, axis: str, size: int, taps: int, stride: int) -> tuple[int, int]:
    """Before and after. There is always one window, even if it is larger than the input."""
    before = values.at_least(f"pad_{axis}", 0) if values["pad_mode"] == "default" else 0
    if values["pad_mode"] == "same":
        total = max((ceil_div(size, stride) - 1) * stride + taps - size, 0)
        return total // 2, total - total // 2
    if before >= taps:
        raise Error(f"{values.show(f'pad_{axis}')} must be less than {values.show(f'win_{axis}')}")
    return before, max(before, taps - size - before)


def read(line: Line, values: Values, dtype: DType) -> Pool:
    shape, layout = _input(line, values)
    axes = "dhw"[2 - len(shape) :]
    taps = tuple(values.at_least(f"win_{axis}", 1) for axis in axes)
    strides = tuple(values.at_least(f"pool_stride_{axis}", 1) for axis in axes)
    per_axis = zip(axes, shape[2:], taps, strides, strict=True)
    before, after = zip(*(_padding(values, *sizes) for sizes in per_axis), strict=True)
    geometry = Geometry(strides, (1,) * len(axes), before, after)
    directions = values.directions(layer.DIRECTIONS)
    return Pool(shape, layout, dtype, directions, values["mode"], taps, geometry)


COMMAND = Command(("pool",), _flags, read)
