"""Backward data without atomics or inserted zeros.

Along an axis with stride s, pixel `h * s + phase` of dx gathers `dy[h + shift] * w[tap]` over the
taps that reach its phase. So each phase is an ordinary convolution of dy, with a stride of one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from mlir import ir

from rockfuse.lowering.named import Named, spatial
from rockfuse.lowering.solvers import operands
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import Size, ceil_div


@dataclass(frozen=True)
class AxisPhases:
    """`taps[phase][slot]` meets `dy[h + first + slot * step]`, and is None where no tap does."""

    length: Size
    first: int
    step: int
    taps: list[list[int | None]]

    @property
    def slots(self) -> int:
        return len(self.taps[0])


def phases_of(conv: Convolution) -> list[AxisPhases]:
    found, g = [], conv.geometry
    for axis, (count, stride) in enumerate(zip(conv.taps, g.strides, strict=True)):
        places, before = {}, g.pads_before[axis]
        assert isinstance(before, int)
        for tap in range(count):
            origin = tap * g.dilations[axis] - before
            places[origin % stride, -(origin // stride)] = tap
        shifts = [shift for _, shift in places]
        first = min(shifts)
        step = math.gcd(*(shift - first for shift in shifts)) or 1
        window = range(first, max(shifts) + 1, step)
        taps = [[places.get((phase, shift)) for shift in window] for phase in range(stride)]
        found.append(AxisPhases(ceil_div(conv.x[2 + axis], stride), first, step, taps))
    return found


def geometry_over_dy(conv: Convolution, axes: list[AxisPhases]) -> Geometry:
    """The windows of dy that the phases read. A negative padding crops."""
    after = (
        it.length + it.first + (it.slots - 1) * it.step - size
        for it, size in zip(axes, conv.y[2:], strict=True)
    )
    steps, before = tuple(it.step for it in axes), tuple(-it.first for it in axes)
    return Geometry((1,) * conv.rank, steps, before, tuple(after), conv.groups)


def interleave(conv: Convolution, dx: Named) -> ir.Value:
    """dx, from axes n, g, c, the positions o0, o1, ... and the phases p0, p1, ..."""
    pixels = {f"i{axis}": [f"o{axis}", f"p{axis}"] for axis in range(conv.rank)}
    dx = dx.group(n=["n"], gc=["g", "c"], **pixels)
    for name, size in zip(pixels, conv.x[2:], strict=True):
        dx = dx.crop(name, size)
    return dx.value


def as_one_convolution(conv: Convolution, forward: Callable[[Convolution], ir.Value]) -> ir.Value:
    """All phases at once, as more filters. Slots that a phase has no tap for get zero weights."""
    dy, w = conv.operands[0], operands.weights_of(conv, conv.operands[1])
    axes, phases = phases_of(conv), spatial("p", conv.rank)
    for phase, tap, axis in zip(phases, spatial("t", conv.rank), axes, strict=True):
        w = w.take(tap, [it for taps in axis.taps for it in taps])
        w = w.split(tap, **{phase: len(axis.taps), tap: axis.slots})
    taps = {name: [name] for name in spatial("t", conv.rank)}
    filters = w.group(filters=["g", *phases, "c"], k=["k"], **taps).value
    geometry = geometry_over_dy(conv, axes)
    shape = shape_of(filters)
    y = geometry.output_shape(conv.y, shape)
    stacked = forward(
        replace(conv, operands=(dy, filters), geometry=geometry, x=conv.y, w=shape, y=y)
    )
    counts = dict(zip(phases, conv.geometry.strides, strict=True))
    dx = Named.of(stacked, ["n", "filters", *spatial("o", conv.rank)])
    return interleave(conv, dx.split("filters", g=conv.groups, **counts, c=conv.channels))
