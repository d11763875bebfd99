"""The sums of adaptive pooling, as one reduction over a view.

Cut an axis into `size * count` cells. A pixel is `count` of them, a bin is `size`, and each bin
sums the pixels that it overlaps.
"""

from __future__ import annotations

import math

from mlir import ir

from rockfuse.lowering.importing.elementwise import elementwise
from rockfuse.lowering.named import Named, spatial
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.sizes import Shape, Size, ceil_div, exact_quotient
from rockfuse_dialects.transforms import Broadcast, Embed, Merge, Transform


def bin_sums(x: ir.Value, shape: Shape, rank: int) -> ir.Value:
    """Over the last `rank` axes."""
    front, bins, taps = spatial("n", len(shape) - rank), spatial("i", rank), spatial("t", rank)
    windows, masks = Named.of(x, front + bins), []
    for name, tap, count in zip(bins, taps, shape[-rank:], strict=True):
        size = windows.size(name)
        if (length := _even_length(size, count)) is None:
            length = _longest(size, count)
            windows = windows.extend(name, size + length)
            masks.append(_overlaps(size, count, length).renamed(bin=name, tap=tap))
        windows = _windows(windows, name, tap, size, count, length)
    sizes = {name: windows.size(name) for name in (*front, *bins, *taps)}
    terms, zeros = windows.spread(sizes).value, rock.splat(0, tuple(sizes.values()), element_of(x))
    for mask in masks:
        terms = elementwise("where", mask.spread(sizes).value, terms, zeros)
    return rock.reduce(terms, "sum", rank, element_of(x))


def _even_length(size: Size, count: Size) -> Size | None:
    """The pixels in each bin, if that is the same for all."""
    return exact_quotient(size, count) or (1 if exact_quotient(count, size) else None)


def _longest(size: Size, count: Size) -> Size:
    """A bin starts a multiple of the common divisor into its first pixel."""
    common = math.gcd(size, count) if isinstance(size, int) and isinstance(count, int) else 1
    return ceil_div(size + count - common, count)


def _windows(x: Named, name: str, tap: str, size: Size, count: Size, length: Size) -> Named:
    """So many pixels from each bin's first on."""

    def chain(axis: int) -> list[Transform]:
        cells = [Merge(axis + 1, 0), Broadcast(axis + 1, count), Merge(axis, 2)]
        return [*cells, Embed(axis, (count, length), (size, count))]

    return x.then(name, chain, name, tap)


def _overlaps(size: Size, count: Size, length: Size) -> Named:
    """Whether each of those pixels is in the bin. As a padded view, it is bounds checks alone.

    A bin that starts `r` cells into its first pixel has tap `t` if `t * count - r < size`.
    """
    reached = Named.of(rock.splat(1, (size + count - 1,), "i1"), ["cell"])
    reached = reached.fit("cell", length * count).split("cell", tap=length, r=count)
    reached = reached.then("r", lambda axis: [Embed(axis, (count,), (-1,), count - 1)])
    by_cell = reached.spread({"tap": length, "pixel": size, "r": count})
    by_cell = by_cell.group(tap=["tap"], cell=["pixel", "r"])
    return by_cell.then("cell", lambda axis: [Embed(axis, (count,), (size,))], "bin")
