"""A chain of reshapes and transpositions, as one transposition of the source's finest factors."""

from __future__ import annotations

from typing import NamedTuple

from rockfuse_dialects.sizes import Size, exact_quotient
from rockfuse_dialects.transforms import Merge, Permute, Unmerge, View


class Factor(NamedTuple):
    """`path` starts with the source's axis. In its order, factors go from slowest to fastest."""

    path: tuple[int, ...]
    extent: Size


def factors_of(view: View) -> list[list[Factor]] | None:
    """For each axis of the view. None if it is no such chain, or cuts across a factor."""
    axes = [[Factor((axis,), size)] * (size != 1) for axis, size in enumerate(view.source)]
    for link in view.chain:
        match link:
            case Permute(order):
                axes = [axes[axis] for axis in order]
            case Merge(axis, count):
                axes[axis : axis + count] = [[f for own in axes[axis : axis + count] for f in own]]
            case Unmerge(axis, sizes) if (dealt := _deal(axes[axis], sizes)) is not None:
                axes[axis : axis + 1] = dealt
            case _:
                return None
    return axes


def _deal(factors: list[Factor], sizes: tuple[Size, ...]) -> list[list[Factor]] | None:
    left, dealt = factors[::-1], []
    for size in sizes:
        own = []
        while size != 1:
            if not left:
                return None
            factor = left.pop()
            if (missing := exact_quotient(size, factor.extent)) is None:
                if (rest := exact_quotient(factor.extent, size)) is None:
                    return None
                left.append(Factor((*factor.path, 1), rest))
                factor, missing = Factor((*factor.path, 0), size), 1
            own.append(factor)
            size = missing
        dealt.append(own)
    return None if left else dealt
