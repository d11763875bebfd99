"""A convolution after a nearest upsampling, with fewer multiplications.

Taps that meet the same repeated pixel can be added up first. So repeating each pixel s times and
convolving with k taps is a transposed convolution of the small image, with a stride of s and
k + s - 1 summed taps. For 3x3 after 2x, that is four phases of 2x2 taps: 4/9 of the work. Both
gradients are those of the transposed convolution, and save as much.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass, replace

from rockfuse.graph.ops.convolution import direction
from rockfuse.graph.ops.shapes import flip
from rockfuse.graph.primitives import convert, is_real, view, widen
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects import index
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.sizes import (
    Shape,
    bounds,
    ceil_div,
    exact_quotient,
    is_open,
    lowest,
    typical_volume,
)
from rockfuse_dialects.transforms import (
    Broadcast,
    Coordinates,
    Extend,
    Merge,
    Pad,
    Permute,
    Slice,
    Transform,
    Unmerge,
    View,
    reshape,
)
from rockfuse_runtime import dtypes

# The summed filters are larger, and may have to be made in each call. With fewer results for each
# filter than this, moving them takes longer than the multiplications that they save.
_MIN_PIXELS = 1024


def rewritten(y: Tensor) -> Tensor | None:
    """A cheaper form of a convolution, or of the sum that takes its gradient to the small image."""
    match y.node.kind:
        case "conv":
            return _forward(y)
        case "conv_bwd_weight":
            return _backward_weight(y)
        case "reduce" if y.node.settings["combine"] == "sum":
            return _backward_data(y)
        case "convert":
            return _converted_first(y)
    return None


@dataclass(frozen=True)
class _Transposed:
    """The strided convolution, from results to small image, whose transpose does the work."""

    geometry: Geometry
    original: Tensor

    @staticmethod
    def of(
        original: Tensor, g: Geometry, factors: list[int], w: Shape, y: Shape
    ) -> _Transposed | None:
        taps = bounds(w[2:])
        if not dtypes.is_float(original.dtype) or is_open(*g.pads_before, *g.pads_after):
            return None
        before, after = (
            tuple(count - 1 - pad for count, pad in zip(taps, pads, strict=True))
            for pads in (g.pads_before, g.pads_after)
        )
        summed = math.prod(count + factor - 1 for count, factor in zip(taps, factors, strict=True))
        pays = summed < math.prod(taps) * math.prod(factors)
        pays &= typical_volume((y[0], *y[2:])) >= _MIN_PIXELS
        if not pays or max(*g.strides, *g.dilations) > 1 or min(bounds(before + after)) < 0:
            return None
        return _Transposed(Geometry(tuple(factors), g.dilations, before, after, g.groups), original)

    def run(self, kind: str, first: Tensor, second: Tensor, shape: Shape, *, wide: bool) -> Tensor:
        alt, backward = (self.original.node.settings[key] for key in ("fp16_alt", "backward"))
        out_dtype = dtypes.FLOAT32 if wide else None
        return direction(
            kind, first, second, shape, self.geometry, alt, out_dtype, backward=backward
        )

    def summed_filters(self, w: Tensor) -> Tensor:
        total = flip(widen(w), tuple(range(2, w.ndim)))
        for axis, factor in enumerate(self.geometry.strides, 2):
            shifted = (view(total, Pad(axis, by, factor - 1 - by)) for by in range(factor))
            total = functools.reduce(operator.add, shifted)
        return self.swap_channels(convert(total, w.dtype))

    def spread_gradient(self, summed: Tensor) -> Tensor:
        """The gradient of the filters, from that of the summed ones."""
        for axis, factor in enumerate(self.geometry.strides, 2):
            taps = summed.shape[axis] - factor + 1
            shifted = (view(summed, Slice(axis, by, taps)) for by in range(factor))
            summed = functools.reduce(operator.add, shifted)
        return self.swap_channels(flip(summed, tuple(range(2, summed.ndim))))

    def swap_channels(self, w: Tensor) -> Tensor:
        groups, order = self.geometry.groups, (0, 2, 1, *range(3, w.ndim + 1))
        return view(w, Unmerge(0, (groups, w.shape[0] // groups)), Permute(order), Merge(0, 2))


def _forward(y: Tensor) -> Tensor | None:
    x, w = _operands(y)
    small, geometry, factors = _small_image(x, y.node.settings["geometry"])
    if not (transposed := _Transposed.of(y, geometry, factors, w.shape, y.shape)):
        return None
    filters = transposed.summed_filters(w)
    return transposed.run("conv_bwd_data", small, filters, y.shape, wide=y.dtype != w.dtype)


def _backward_weight(dw: Tensor) -> Tensor | None:
    dy, x = _operands(dw)
    small, geometry, factors = _small_image(x, dw.node.settings["geometry"])
    if not (transposed := _Transposed.of(dw, geometry, factors, dw.shape, dy.shape)):
        return None
    taps = (count + factor - 1 for count, factor in zip(dw.shape[2:], factors, strict=True))
    shape = (x.shape[1], dy.shape[1] // transposed.geometry.groups, *taps)
    summed = transposed.run("conv_bwd_weight", small, dy, shape, wide=True)
    return convert(transposed.spread_gradient(summed), dw.dtype)


def _backward_data(total: Tensor) -> Tensor | None:
    dx, seen = _under_views(_operands(total)[0])
    dx = _operands(dx)[0] if dx.node.kind == "convert" and dtypes.is_float(dx.dtype) else dx
    if dx.node.kind != "conv_bwd_data" or not (factors := _block_sizes(seen, total.ndim)):
        return None
    (dy, w), geometry = _operands(dx), dx.node.settings["geometry"]
    if not (transposed := _Transposed.of(dx, geometry, factors, w.shape, dy.shape)):
        return None
    filters = transposed.summed_filters(w)
    shape = (*dx.shape[:2], *map(operator.floordiv, dx.shape[2:], factors))
    small = transposed.run("conv", dy, filters, shape, wide=total.dtype != w.dtype)
    return view(convert(small, total.dtype), *reshape(shape, total.shape))


def _converted_first(y: Tensor) -> Tensor | None:
    """Autocast converts what was upsampled or padded. Under that view, there is less to store."""
    x, seen = _under_views(_operands(y)[0])
    enlarges = any(isinstance(link, Extend) for link in seen.chain) or any(
        isinstance(first, Broadcast) and isinstance(second, Merge) and second.count > 1
        for first, second in itertools.pairwise(seen.chain)
    )
    if not enlarges or any(isinstance(link, Pad) for link in seen.chain):
        return None
    if not is_real(x) or not is_real(y):
        return None
    return view(convert(x, y.dtype, rounds=y.node.settings["rounds"]), *seen.chain)


def _operands(y: Tensor) -> list[Tensor]:
    return [Tensor(y.graph, position) for position in y.node.operands]


def _under_views(x: Tensor) -> tuple[Tensor, View]:
    chain: tuple[Transform, ...] = ()
    while x.node.kind == "view":
        x, chain = _operands(x)[0], (*x.node.settings["chain"], *chain)
    return x, View(x.shape, chain)


def _small_image(x: Tensor, g: Geometry) -> tuple[Tensor, Geometry, list[int]]:
    """As `_before_repeats`, also under padding. The geometry is that over the repeated image."""
    crops = min(map(lowest, (*g.pads_before, *g.pads_after))) < 0
    inner, margins = (x, {}) if crops else _before_padding(x)
    small, factors = _before_repeats(inner)
    before, after = list(g.pads_before), list(g.pads_after)
    for axis, link in margins.items():
        at, factor = axis - 2, factors[axis - 2]
        if factor == 1:
            small = view(small, link)
        elif isinstance(link, Pad) and link.fill == 0:
            before[at], after[at] = before[at] + link.before, after[at] + link.after
        elif _replicates(link, factor) and not before[at] and not after[at]:
            ahead, behind = ceil_div(link.before, factor), ceil_div(link.after, factor)
            small = view(small, Extend(axis, ahead, behind, 0))
            before[at], after[at] = link.before - ahead * factor, link.after - behind * factor
        else:
            return x, g, [1] * g.rank
    return small, replace(g, pads_before=tuple(before), pads_after=tuple(after)), factors


def _replicates(link: Pad | Extend, factor: int) -> bool:
    """So does a reflection that stays within the repeats of the last pixel."""
    reach = max(bounds((link.before, link.after)))
    return isinstance(link, Extend) and (link.slope == 0 or reach < factor)


def _before_padding(x: Tensor) -> tuple[Tensor, dict[int, Pad | Extend]]:
    """The image without its margins, and those by their axis."""
    base, seen = _under_views(x)
    chain, margins = list(seen.chain), dict[int, Pad | Extend]()
    while chain and isinstance(link := chain[-1], Pad | Extend):
        if link.axis < 2 or link.axis in margins:
            break
        margins[link.axis] = link
        chain.pop()
    return view(base, *chain) if margins else x, margins


def _before_repeats(x: Tensor) -> tuple[Tensor, list[int]]:
    """The image without its repeated pixels, and for each spatial axis how often it has each.

    The index algebra tells, so it does not matter which views the repeats were written with.
    """
    seen = _under_views(x)[1]
    sizes = (link.size for link in seen.chain if isinstance(link, Broadcast))
    candidates = sorted({size for size in sizes if isinstance(size, int) and size > 1})[::-1]
    factors = []
    for axis in range(2, x.ndim):
        factor = next((times for times in candidates if _repeats(seen, axis, times)), 1)
        if factor > 1:
            x = view(x, Unmerge(axis, (x.shape[axis] // factor, factor)), *_first_of(axis + 1))
        factors.append(factor)
    return x, factors


def _first_of(axis: int) -> list[Transform]:
    return [Slice(axis, 0, 1), Unmerge(axis, ())]


def _repeats(seen: View, axis: int, times: int) -> bool:
    if (count := exact_quotient(seen.shape[axis], times)) is None:
        return False
    blocks = seen.then(Unmerge(axis, (count, times)))
    at = _axes(blocks.shape)
    source, paddings = blocks.locate(at)
    deciding = [*source, *(guard for padding in paddings for guard in padding.guards)]
    return all(at[axis + 1].variables.isdisjoint(one.variables) for one in deciding)


def _block_sizes(seen: View, kept: int) -> list[int] | None:
    """If a sum over all but the `kept` first axes adds up blocks of pixels: the size of a block."""
    at = _axes(seen.shape)
    source, paddings = seen.locate(at)
    blocks, terms = ([one for one in own if one.terms] for own in (at[:kept], at[kept:]))
    factors = []
    for position, size in zip(source, seen.source, strict=True):
        block = (
            blocks.pop(0) if blocks and blocks[0].variables <= position.variables else index.ZERO
        )
        term = next((one for one in terms if one.variables <= position.variables), index.ZERO)
        factor, count = term.high + 1, index.ends(block)[1] + 1
        if term.is_open or position != block * factor + term or count * factor != size:
            return None
        terms = [one for one in terms if one != term]
        factors.append(factor)
    return None if paddings or blocks or terms or factors[:2] != [1, 1] else factors[2:]


def _axes(shape: Shape) -> Coordinates:
    return tuple(index.variable(f"axis{i}", size) for i, size in enumerate(shape))
