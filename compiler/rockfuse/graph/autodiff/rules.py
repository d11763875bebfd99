"""A rule takes the result's gradient, the result and the operands, and gives a gradient for each.

Those that nobody asked for are dropped with the other unused nodes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rockfuse.graph.autodiff.views import transpose_view
from rockfuse.graph.ops import reductions
from rockfuse.graph.ops.arithmetic import sign, where
from rockfuse.graph.ops.convolution import direction
from rockfuse.graph.ops.pooling import winning_taps
from rockfuse.graph.ops.products import gemm
from rockfuse.graph.ops.transcendental import cos, cosh, exp, log, rsqrt, sin, sinh
from rockfuse.graph.primitives import (
    bin_sums,
    convert,
    emit,
    expand,
    first_maximum,
    gather_rows,
    iota,
    move_rows,
    reduce,
    scatter_rows,
    view,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import product, volume
from rockfuse_dialects.transforms import Merge, Slice, Unmerge, View
from rockfuse_runtime import Error, dtypes

Gradients = Sequence[Tensor | None]
Rule = Callable[..., Gradients]


def _extreme(g: Tensor, wins: Tensor, loses: Tensor) -> Gradients:
    """A tie gives each side half."""
    share = where(wins | loses, g, g * 0.5)
    return where(loses, 0, share), where(wins, 0, share)


def _power(g: Tensor, y: Tensor, x: Tensor, e: Tensor) -> Gradients:
    return where(e == 0, 0, g * e * x ** (e - 1)), where((x == 0) & (e >= 0), 0, g * y * log(x))


def _atan2(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    squared = widen(a) * a + widen(b) * b
    scaled = where(squared == 0, 0, g / squared)
    return scaled * b, -scaled * a


def _flat(g: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return [None]


# Where the result serves as well as the operand, the rule reads the result: it is stored anyway.
_ELEMENTWISE: dict[str, Rule] = {
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -g * (y / b)],
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * sign(x)],
    "maximum": lambda g, y, a, b: _extreme(g, a > b, a < b),
    "minimum": lambda g, y, a, b: _extreme(g, a < b, a > b),
    "relu": lambda g, y, x: [where(y <= 0, 0, g)],
    "floor": _flat,
    "ceil": _flat,
    "round": _flat,
    "sqrt": lambda g, y, x: [g * 0.5 / y],
    "rsqrt": lambda g, y, x: [g * -0.5 * y * y * y],
    "exp": lambda g, y, x: [g * y],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "log2": lambda g, y, x: [g / (x * math.log(2))],
    "log10": lambda g, y, x: [g / (x * math.log(10))],
    "sin": lambda g, y, x: [g * cos(x)],
    "cos": lambda g, y, x: [-g * sin(x)],
    "tan": lambda g, y, x: [g * (1 + y * y)],
    "asin": lambda g, y, x: [g * rsqrt((1 - x) * (1 + x))],
    "acos": lambda g, y, x: [-g * rsqrt((1 - x) * (1 + x))],
    "atan2": _atan2,
    "sinh": lambda g, y, x: [g * cosh(x)],
    "cosh": lambda g, y, x: [g * sinh(x)],
    "pow": _power,
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "sigmoid": lambda g, y, x: [g * y * (1 - y)],
    "erf": lambda g, y, x: [g * exp(-x * x) * (2 / math.sqrt(math.pi))],
    "erfinv": lambda g, y, x: [g * exp(y * y) * (math.sqrt(math.pi) / 2)],
    "normal_cdf": lambda g, y, x: [g * exp(widen(x) * x * -0.5) * (1 / math.sqrt(2 * math.pi))],
    "where": lambda g, y, chosen, a, b: [None, where(chosen, g, 0), where(chosen, 0, g)],
}


def _reduce(g: Tensor, y: Tensor, x: Tensor) -> Gradients:
    settings, axes = y.node.settings, range(y.ndim, x.ndim)

    def spread(result: Tensor) -> Tensor:
        return expand(view(result, *(Merge(axis, 0) for axis in axes)), x.shape)

    def count(chosen: Tensor) -> Tensor:
        return reduce(convert(chosen, dtypes.FLOAT32), "sum", axes)

    if settings["combine"] == "sum":
        return [spread(g)]
    if settings["combine"] == "offset":  # the pivot is detached, so this stands for the mean
        return [spread(g / reductions.count(x, tuple(axes)))]
    if settings["combine"] == "squared_distance":
        seen = reductions.moments(x, axes)
        return [spread(g * 2) * (x - seen.pivot - seen.offset)]
    if settings["combine"] == "prod":  # the product of the others, also where one of them is zero
        others = where(x == 0, 1, widen(x))
        zeros_elsewhere = spread(count(x == 0)) > convert(x == 0, dtypes.FLOAT32)
        return [where(zeros_elsewhere, 0, spread(g * reduce(others, "prod", axes)) / others)]
    window = x.shape[y.ndim :]
    narrow = dtypes.INT8 if volume(window) <= 127 else dtypes.INT64
    taps = view(iota(x, product(window), narrow), Unmerge(0, window))
    if geometry := settings["pooling"]:
        return [where(spread(convert(winning_taps(x, geometry), narrow)) == taps, spread(g), 0)]
    winner = first_maximum(x if settings["combine"] == "max" else -x, len(axes))
    chosen = spread(convert(winner, narrow)) == taps
    chosen |= x == spread(y)
    return [where(chosen, spread(g / count(chosen)), 0)]


def _gemm(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    g, alt = convert(g, a.dtype), y.node.settings["fp16_alt"]
    return [
        gemm(g, b.transpose(1, 2), alt, backward=True),
        gemm(g.transpose(1, 2), a.transpose(1, 2), alt, backward=True),
    ]


def _convolution(g: Tensor, y: Tensor, first: Tensor, second: Tensor) -> Gradients:
    """Each of the three directions has the other two as its gradients."""
    g, settings = convert(g, first.dtype), y.node.settings
    rules: dict[str, list[Any]] = {
        "conv": [("conv_bwd_data", g, second), ("conv_bwd_weight", g, first)],
        "conv_bwd_data": [("conv", g, second), ("conv_bwd_weight", first, g)],
        "conv_bwd_weight": [("conv", second, g), ("conv_bwd_data", first, g)],
    }
    return [
        direction(kind, a, b, x.shape, settings["geometry"], settings["fp16_alt"], backward=True)
        for (kind, a, b), x in zip(rules[y.node.kind], (first, second), strict=True)
    ]


def _concat(g: Tensor, y: Tensor, *parts: Tensor) -> Gradients:
    axis = y.node.settings["axis"]
    lengths = [part.shape[axis] for part in parts]
    starts = itertools.accumulate([0, *lengths])
    return [view(g, Slice(axis, *span)) for span in zip(starts, lengths, strict=False)]


def _gather(g: Tensor, y: Tensor, source: Tensor, rows: Tensor, *inverse: Tensor) -> Gradients:
    if inverse:
        return [move_rows(g, inverse[0], rows), None, None]
    return [scatter_rows(g, rows, source.shape[1]), None]


def _scatter(g: Tensor, y: Tensor, values: Tensor, rows: Tensor) -> Gradients:
    if y.node.settings["kind"] != "sum":
        raise Error("a scatter that multiplies has no gradient, as in PyTorch")
    return [gather_rows(g, rows, fill=0), None]


def _trellis(g: Tensor, y: Tensor, *operands: Tensor) -> Gradients:
    raise Error("the CTC loss has no second derivative")


RULES: dict[str, Rule] = {
    "detach": _flat,
    "recall": lambda g, y, computed, known: [g, None],
    # A value that comes with its own derivative.
    "derived": lambda g, y, x, slopes, value: [g * slopes, None, None],
    "trellis": _trellis,
    "product": lambda g, y, x: [emit("product", [g], x.shape, x.dtype, **y.node.settings)],
    "convert": lambda g, y, x: [g],
    "view": lambda g, y, x: [transpose_view(g, View(x.shape, y.node.settings["chain"]))],
    "elementwise": lambda g, y, *xs: _ELEMENTWISE[y.node.settings["function"]](g, y, *xs),
    "concat": _concat,
    "reduce": _reduce,
    # A pixel overlaps the bins that overlap it.
    "bin_sums": lambda g, y, x: [bin_sums(g, x.shape[-y.node.settings["rank"] :])],
    "gather": _gather,
    "scatter": _scatter,
    "gemm": _gemm,
    "conv": _convolution,
    "conv_bwd_data": _convolution,
    "conv_bwd_weight": _convolution,
}
