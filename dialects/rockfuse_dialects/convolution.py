"""The geometry of a convolution, shared by its three directions and by pooling."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse_dialects.sizes import Condition, Shape, ShapeError, Size, bounds, highest, is_open
from rockfuse_dialects.transforms import Embed, Transform, fit


@dataclass(frozen=True)
class Geometry:
    """One entry per spatial axis. Shapes are (N, C, *spatial), and (K, C / groups, *filter)."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: Shape
    pads_after: Shape
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.strides)

    def positions(self, image: Shape, taps: Shape) -> Shape:
        """How many windows fit along each spatial axis."""
        counts: list[Size] = []
        for axis, room in enumerate(self.conditions(image, taps)):
            span, padded = room.left, room.right
            if highest(padded - span) < 0:
                raise ShapeError(
                    f"the window spans {span} along spatial axis {axis}, "
                    f"but the padded input has only {padded}"
                )
            counts.append((padded - span) // self.strides[axis] + 1)
        return tuple(counts)

    def conditions(self, image: Shape, taps: Shape) -> list[Condition]:
        """That one window fits, along each spatial axis."""
        return [
            Condition(
                self.dilations[axis] * (taps[axis] - 1) + 1,
                "<=",
                self.pads_before[axis] + size + self.pads_after[axis],
                f"the window must fit in the padded input, along spatial axis {axis}",
            )
            for axis, size in enumerate(image)
        ]

    def output_shape(self, x: Shape, w: Shape) -> Shape:
        if not len(x) == len(w) == self.rank + 2:
            raise ShapeError(f"input {x} and weight {w} must each have {self.rank + 2} axes")
        if is_open(*w[2:]):
            raise ShapeError(f"a filter's size cannot be open, and that of weight {w} is")
        (filters, channels), taps = w[:2], bounds(w[2:])
        if x[1] != channels * self.groups:
            raise ShapeError(
                f"weight {w} with groups={self.groups} needs {channels * self.groups} "
                f"input channels, but input {x} has {x[1]}"
            )
        if filters % self.groups:
            raise ShapeError(f"groups={self.groups} does not divide the {filters} filters")
        if 0 in taps:
            raise ShapeError(f"weight {w} has an empty filter")
        return (x[0], filters, *self.positions(x[2:], taps))

    def windows(
        self, first_axis: int, image: Shape, taps: Shape, fill: float = 0.0
    ) -> list[Transform]:
        """Turns each spatial axis, from `first_axis` on, into a (position, tap) pair of axes."""
        chain: list[Transform] = []
        for i, count in enumerate(self.positions(image, taps)):
            axis, steps = first_axis + 2 * i, (self.strides[i], self.dilations[i])
            reach = (count - 1) * steps[0] + (taps[i] - 1) * steps[1] + 1
            chain += fit(axis, image[i], self.pads_before[i], reach, fill)
            chain.append(Embed(axis, (count, taps[i]), steps))
        return chain
