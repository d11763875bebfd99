"""`floor(size * scale)` as floating point gives it, written in integer arithmetic on sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from rockfuse.graph.graph import Graph
from rockfuse_dialects.sizes import Condition, Size, highest, maximum, minimum


def scaled_size(
    graph: Graph, size: Size, scale: float, real: type[np.floating] = np.float64
) -> Size:
    """PyTorch multiplies in float64, and ONNX Runtime in float32. `scale` must be positive.

    An open size is multiplied by the simplest fraction that provably gives the same. If none does
    so up to the bound, a call past the size where the proof ends is refused.
    """
    if isinstance(size, int):
        return int(real(size) * real(scale))
    exact, digits, top = Fraction(float(real(scale))), np.finfo(real).nmant + 1, highest(size)
    ratio = max(_convergents(exact), key=lambda near: min(_proven_to(near, exact, digits), top))
    top = min(top, _proven_to(ratio, exact, digits))
    reason = (
        f"{np.dtype(real)} rounds a larger size times {scale:g} in ways that no formula follows"
    )
    graph.require(Condition(size, "<=", top, reason))
    depths = (
        minimum(size - low, high + 1 - size) for low, high in _short(ratio, exact, digits, top)
    )
    deepest: Size = 0
    for depth in depths:
        deepest = maximum(deepest, depth)
    return (size * ratio.numerator - minimum(deepest, 1)) // ratio.denominator


def _convergents(number: Fraction) -> Iterator[Fraction]:
    """Those of its continued fraction, the simplest first."""
    before, latest, rest = (0, 1), (1, 0), number
    while True:
        whole = math.floor(rest)
        before, latest = latest, (whole * latest[0] + before[0], whole * latest[1] + before[1])
        yield Fraction(*latest)
        if rest == whole:
            return
        rest = 1 / (rest - whole)


def _proven_to(ratio: Fraction, scale: Fraction, digits: int) -> int:
    """Up to this size, no integer lies strictly between the product and `size * ratio`."""
    if ratio == scale:  # the product is exact while its odd part fits in the mantissa
        return (1 << digits) // (scale.numerator // (scale.numerator & -scale.numerator))
    drift = abs(ratio - scale) + scale / (1 << digits)
    return min(math.ceil(1 / (drift * ratio.denominator)) - 1, 1 << digits)


def _short(ratio: Fraction, scale: Fraction, digits: int, top: int) -> list[tuple[int, int]]:
    """The ranges `low < size <= high` in which the product falls short of a whole `size * ratio`.

    So 90 * 0.7 is 62.99999999999999, while 10 * 0.7 rounds up to 7. The shortfall grows with the
    size, but half a rounding step, which hides it, doubles only at each power of two.
    """
    ranges: list[tuple[int, int]] = []
    for exponent in range(-1, math.ceil(top * ratio).bit_length()) if scale < ratio else ():
        power = Fraction(2) ** exponent
        hidden_to = power / (1 << digits) / (ratio - scale)
        low, high = math.floor(max(power / ratio, hidden_to)), min(2 * power // ratio, top)
        if low // ratio.denominator >= high // ratio.denominator:
            continue
        if ranges and ranges[-1][1] // ratio.denominator == low // ratio.denominator:
            low = ranges.pop()[0]
        ranges.append((low, high))
    return ranges
