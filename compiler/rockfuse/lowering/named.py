"""Views that are built by naming axes, so that a rewrite reads like its index notation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse_dialects import rock, transforms
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.elements import accumulator_of, is_float
from rockfuse_dialects.sizes import Size, bound
from rockfuse_dialects.transforms import Broadcast, Merge, Pad, Slice, Transform, Unmerge

Names = Sequence[str]


def spatial(letter: str, rank: int) -> list[str]:
    """One name for each spatial axis."""
    return [f"{letter}{axis}" for axis in range(rank)]


@dataclass(frozen=True)
class Named:
    """A value with a name for each axis. `view` is over `base`; only `value` builds an op."""

    base: ir.Value
    view: transforms.View
    names: tuple[str, ...]

    @staticmethod
    def of(value: ir.Value, names: Names) -> Named:
        return Named(*rock.split_view(value), tuple(names))

    @property
    def value(self) -> ir.Value:
        return rock.transform(self.base, *self.view.chain)

    @property
    def is_constant(self) -> bool:
        return rock.producer(self.base) == "rock.constant"

    def size(self, name: str) -> Size:
        return self.view.shape[self.names.index(name)]

    def then(self, name: str, chain: Callable[[int], Sequence[Transform]], *into: str) -> Named:
        """Applies the chain for the axis `name`, which becomes the axes `into`, if given."""
        axis = self.names.index(name)
        names = (*self.names[:axis], *(into or [name]), *self.names[axis + 1 :])
        return Named(self.base, self.view.then(*chain(axis)), names)

    def renamed(self, **names: str) -> Named:
        return Named(self.base, self.view, tuple(names.get(it, it) for it in self.names))

    def split(self, name: str, **sizes: Size) -> Named:
        return self.then(name, lambda axis: [Unmerge(axis, tuple(sizes.values()))], *sizes)

    def fit(self, name: str, length: Size, before: Size = 0, fill: float = 0.0) -> Named:
        """Pads or crops."""
        size = self.size(name)
        return self.then(name, lambda axis: transforms.fit(axis, size, before, length, fill))

    def extend(self, name: str, length: Size, fill: float = 0.0) -> Named:
        """Pads to a length that the caller knows to be no shorter."""
        return self.then(name, lambda axis: [Pad(axis, 0, length - self.size(name), fill)])

    def crop(self, name: str, size: Size, start: Size = 0) -> Named:
        return self.then(name, lambda axis: [Slice(axis, start, size)])

    def take(self, name: str, positions: Sequence[int | None]) -> Named:
        """Picks positions along an axis; None picks a zero."""
        size = bound(self.size(name))
        table = tuple(size if position is None else position for position in positions)
        return self.then(
            name, lambda axis: [Pad(axis, 0, int(size in table)), transforms.Take(axis, table)]
        )

    def windows(self, pixels: Names, taps: Sequence[int], geometry: Geometry) -> Named:
        """Turns the neighbouring axes `pixels` into positions o0, o1, ... and taps t0, t1, ..."""
        first, rank = self.names.index(pixels[0]), len(pixels)
        chain = geometry.windows(first, self.view.shape[first : first + rank], tuple(taps))
        pairs = [
            name
            for pair in zip(spatial("o", rank), spatial("t", rank), strict=True)
            for name in pair
        ]
        names = (*self.names[:first], *pairs, *self.names[first + rank :])
        return Named(self.base, self.view.then(*chain), names)

    def group(self, **groups: Names) -> Named:
        """One merged axis for each keyword, in their order."""
        chain = transforms.regroup(map(self.names.index, names) for names in groups.values())
        return Named(self.base, self.view.then(*chain), tuple(groups))

    def order(self, *names: str) -> Named:
        return self.group(**{name: [name] for name in names})

    def spread(self, sizes: dict[str, Size]) -> Named:
        """The axes of `sizes`, in that order. Those that the value lacks repeat it."""
        ordered = self.order(*(name for name in sizes if name in self.names))
        chain: list[Transform] = []
        for axis, (name, size) in enumerate(sizes.items()):
            chain += [] if name in self.names else [Merge(axis, 0), Broadcast(axis, size)]
        return Named(self.base, ordered.view.then(*chain), tuple(sizes))

    def repeat(self, name: str, size: Size) -> Named:
        """Of an axis of size 1."""
        return self.then(name, lambda axis: [Broadcast(axis, size)])

    def copied(self) -> Named:
        """The same, as a tensor of its own that is row-major in the present order of the axes."""
        return Named.of(rock.copy(self.value), self.names)

    def width(self, name: str) -> int:
        """How many neighbours along an axis one load can take."""
        at = access.axes(self.view.shape)
        lower, guards = access.locate(self.view, at, ())
        offset = transforms.linearize(lower, shape_of(self.base))
        return access.Access(offset, guards, element_of(self.base)).width(
            at[self.names.index(name)]
        )


def contract(
    a: Named, b: Named, kept: Names, summed: Names, element: str, **settings: Any
) -> Named:
    """The sum of a * b over `summed`, by plain multiply-adds in 32 bits."""
    sizes = {name: (a if name in a.names else b).size(name) for name in (*kept, *summed)}
    wide = accumulator_of(element_of(a.base))
    extend, multiply = (
        ("arith.extf", "arith.mulf") if is_float(wide) else ("arith.extsi", "arith.muli")
    )
    shape, spread = tuple(sizes.values()), (it.spread(sizes).value for it in (a, b))
    factors = [
        it if element_of(it) == wide else rock.create(extend, [it], shape, wide) for it in spread
    ]
    products = rock.create(multiply, factors, shape, wide)
    return Named.of(rock.reduce(products, "sum", len(summed), element, **settings), kept)
