"""The gradient of a view: another view, and one sum over the elements that it showed repeatedly."""

from __future__ import annotations

from rockfuse.graph.primitives import reduce, view
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Size, ceil_div, is_at_most, maximum
from rockfuse_dialects.transforms import (
    Broadcast,
    Embed,
    Extend,
    Merge,
    Pad,
    Permute,
    Slice,
    Transform,
    Unmerge,
    View,
    fit,
)


def transpose_view(g: Tensor, seen: View) -> Tensor:
    """Undoes the chain from its end. Axes to sum over gather behind the others."""
    broadcast = False
    for (link, lower), upper in reversed(list(zip(seen.links(), seen.shapes[1:], strict=True))):
        if broadcast and isinstance(link, Slice | Embed | Extend):  # sum before zeros are added
            g, broadcast = _sum_behind(g, len(upper)), False
        match link:
            case Permute():
                g = view(g, Permute((*link.undo().order, *range(len(lower), g.ndim))))
            case Pad():
                g = view(g, Slice(link.axis, link.before, lower[link.axis]))
            case Extend():
                g = _fold_edges(g, link, lower[link.axis])
            case Broadcast():
                g, broadcast = view(g, *_set_aside(link.axis, g.ndim)), True
            case Embed():
                g = _fold(g, link, lower[link.axis])
            case _:
                inverse = link.inverse(lower)
                assert inverse is not None
                g = view(g, inverse)
    return _sum_behind(g, len(seen.source))


def _sum_behind(g: Tensor, rank: int) -> Tensor:
    return reduce(g, "sum", range(rank, g.ndim)) if g.ndim > rank else g


def _set_aside(axis: int, rank: int) -> list[Transform]:
    """Moves an axis to the end, and leaves one of size 1 in its place."""
    return [Permute((*range(axis), *range(axis + 1, rank), axis)), Merge(axis, 0)]


def _spaced(axis: int, count: Size, step: Size) -> list[Transform]:
    """Puts `step - 1` zeros after each element but the last."""
    zeros = [Merge(axis + 1, 0), Pad(axis + 1, 0, step - 1), Merge(axis, 2)]
    return [*zeros, Slice(axis, 0, maximum((count - 1) * step + 1, 0))]


def _fold_edges(g: Tensor, link: Extend, length: Size) -> Tensor:
    """Adds each margin to the elements that it showed."""
    axis, total = link.axis, view(g, Slice(link.axis, link.before, length))
    for start, count, is_ahead in (
        (0, link.before, True),
        (link.before + length, link.after, False),
    ):
        if not count:
            continue
        if link.slope:
            margin = view(g, Embed(axis, (count,), (-1,), start + count - 1))
        else:
            margin = view(g, Slice(axis, start, count))
            margin = margin if count == 1 else view(reduce(margin, "sum", [axis]), Merge(axis, 0))
        size, inset = margin.shape[axis], -link.slope
        total += view(
            margin, *fit(axis, size, inset if is_ahead else length - inset - size, length)
        )
    return total


def _fold(g: Tensor, link: Embed, length: Size) -> Tensor:
    axis, start = link.axis, link.offset
    if len(link.sizes) == 2:
        g = _fold_windows(g, link)
    elif (step := link.strides[0]) == 0:
        g = view(g, *_set_aside(axis, g.ndim))
    else:
        (count,) = link.sizes
        if is_at_most(step, -1):
            g = view(g, Embed(axis, (count,), (-1,), count - 1))
            start, step = start + (count - 1) * step, -step
        g = view(g, *_spaced(axis, count, step))
    return view(g, *fit(axis, g.shape[axis], start, length))


def _fold_windows(g: Tensor, link: Embed) -> Tensor:
    """Pixel `h * stride + p` gets tap `j * stride + p` of window `h - j`, for every j."""
    axis, (windows, taps), (stride, dilation) = link.axis, link.sizes, link.strides
    span = (taps - 1) * dilation + 1
    overlap = ceil_div(span, stride)
    g = view(
        g,
        *_spaced(axis + 1, taps, dilation),
        Pad(axis + 1, 0, overlap * stride - span),
        Unmerge(axis + 1, (overlap, stride)),
    )
    if overlap != 1:
        skew = Embed(
            axis, (windows + overlap - 1, overlap), (overlap, 1 - overlap), overlap * (overlap - 1)
        )
        g = view(g, Pad(axis, overlap - 1, overlap - 1), Merge(axis, 2), skew)
        g = view(g, *_set_aside(axis + 1, g.ndim))
    return view(g, Merge(axis, 3))
