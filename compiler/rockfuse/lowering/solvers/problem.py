"""A convolution as solvers see it, and what a solver is."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.tiling.configs import GemmProblem
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import (
    Shape,
    Size,
    bounds,
    ceil_div,
    is_open,
    round_up,
    typical,
    typical_volume,
)
from rockfuse_dialects.transforms import Slice


@dataclass(frozen=True)
class Convolution:
    """`x`, `w` and `y` are shapes. The direction says which two are operands."""

    direction: str
    operands: tuple[ir.Value, ...]
    x: Shape
    w: Shape
    y: Shape
    geometry: Geometry
    result_element: str
    # What the op hands on to the GEMMs that are made of it.
    inherited: dict[str, Any]
    options: Options
    # How many convolutions the program has.
    in_program: int = 1

    @staticmethod
    def of(op: ir.OpView, options: Options) -> Convolution:
        name, shapes = rock.name_of(op), [shape_of(value) for value in (*op.operands, op.result)]
        x, w, y = (shapes[position] for position in rock.CONVOLUTIONS[name])
        geometry = rock.geometry_of(op)
        inherited = {key: attributes.get(op, key) for key in ("fp16_alt", "gradient", "tiles")}
        return Convolution(
            name, tuple(op.operands), x, w, y, geometry, element_of(op.result), inherited, options
        )

    @property
    def element(self) -> str:
        return element_of(self.operands[0])

    @property
    def vector(self) -> int:
        """The elements in one 16-byte access."""
        return ACCESS_BYTES // element_bytes(self.element)

    @property
    def groups(self) -> int:
        return self.geometry.groups

    @property
    def rank(self) -> int:
        return self.geometry.rank

    @property
    def channels(self) -> Size:
        """Per group."""
        return self.w[1]

    @property
    def filters(self) -> Size:
        """Per group."""
        return self.w[0] // self.groups

    @property
    def widths(self) -> tuple[int, int]:
        """The typical channels and filters of a group. All estimates are for typical sizes."""
        return typical(self.channels), typical(self.filters)

    @property
    def taps(self) -> tuple[int, ...]:
        return bounds(self.w[2:])

    @property
    def multiply_adds(self) -> int:
        return typical_volume(self.y) * self.widths[0] * math.prod(self.taps)

    @property
    def is_backward_weight(self) -> bool:
        return self.direction == "rock.conv_bwd_weight"

    @property
    def nbytes(self) -> int:
        return sum(map(typical_volume, (self.x, self.w, self.y))) * element_bytes(self.element)

    def as_gemm(self, precision: str) -> GemmProblem:
        """Roughly the implicit GEMM, with the channels of groups padded to whole vectors."""
        pixels, taps = typical_volume((self.y[0], *self.y[2:])), math.prod(self.taps)
        channels, filters = self.widths
        padded = round_up(channels, self.vector if self.groups > 1 else 1)
        phases = math.prod(self.geometry.strides)
        sizes = {
            "rock.conv": (pixels, filters, taps * padded),
            "rock.conv_bwd_data": (pixels, phases * channels, ceil_div(taps, phases) * filters),
            "rock.conv_bwd_weight": (filters, taps * padded, pixels),
        }[self.direction]
        return GemmProblem(
            self.groups,
            *sizes,
            precision,
            element_bytes(self.element),
            0,
            may_persist=self.groups == 1,
        )

    def __str__(self) -> str:
        g, kind = self.geometry, self.direction.removeprefix("rock.")
        pads = list(zip(g.pads_before, g.pads_after, strict=True))
        return (
            f"{kind} {self.element} x={list(self.x)} w={list(self.w)} stride={list(g.strides)} "
            f"dilation={list(g.dilations)} padding={pads} groups={g.groups}"
        )


class Solver(ABC):
    """Rewrites take the operands from `convolution`, and return the result in its logical shape."""

    name: str

    def obstacle(self, convolution: Convolution) -> str:
        """Why it does not apply, as the rest of a sentence that starts with its name."""
        return ""

    def drawback(self, convolution: Convolution) -> str:
        """Why it runs only when asked for."""
        return ""

    @abstractmethod
    def seconds(self, convolution: Convolution) -> float:
        """An estimate that is good enough to tell solvers apart."""

    @abstractmethod
    def forward(self, convolution: Convolution) -> ir.Value: ...

    @abstractmethod
    def backward_data(self, convolution: Convolution) -> ir.Value: ...

    @abstractmethod
    def backward_weight(self, convolution: Convolution) -> ir.Value: ...

    def rewrite(self, convolution: Convolution) -> ir.Value:
        conv, before = convolution, convolution.geometry.pads_before
        if conv.direction == "rock.conv_bwd_data" and is_open(*before):
            # The padding ahead decides each pixel's phase, so it is computed too, and cut off.
            padded = (*conv.x[:2], *map(operator.add, before, conv.x[2:]))
            geometry = replace(conv.geometry, pads_before=(0,) * conv.rank)
            dx = self.rewrite(replace(conv, x=padded, geometry=geometry))
            return rock.transform(dx, *map(Slice, range(2, len(padded)), before, conv.x[2:]))
        directions = (self.forward, self.backward_data, self.backward_weight)
        return dict(zip(rock.CONVOLUTIONS, directions, strict=True))[convolution.direction](
            convolution
        )
