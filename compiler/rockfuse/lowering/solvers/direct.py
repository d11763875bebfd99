"""A convolution as a plain sum of products, for groups with too few channels to fill a tile."""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.named import Named, contract, spatial
from rockfuse.lowering.solvers import operands, phases
from rockfuse.lowering.solvers.problem import Convolution, Solver
from rockfuse.lowering.splitting import Split, merge
from rockfuse.tiling import cost
from rockfuse_dialects.elements import accumulator_of
from rockfuse_dialects.sizes import (
    Size,
    bounds,
    ceil_div,
    is_open,
    maximum,
    minimum,
    product,
    typical_volume,
    volume,
)

# Multiply-adds per clock and vector lane, with the loads and conversions around them.
_RATE = 3 / 16
_MAX_NARROW = 8
# Partial sums that fill a compute unit: where lanes share each, and where each is one thread's.
_SHARED_SUMS, _OWN_SUMS = 1024, 8192
_MIN_TERMS = 128


class Direct(Solver):
    name = "direct"
    untiled: bool | None = None

    def seconds(self, convolution: Convolution) -> float:
        conv, chip = convolution, convolution.options.chip
        if conv.groups > 1 and 1 in conv.widths:
            return cost.memory_seconds(conv.nbytes, chip)  # nothing else comes close
        lanes = chip.vector_lanes * chip.compute_units
        arithmetic = conv.multiply_adds / (_RATE * lanes * chip.gigahertz * 1e9)
        return arithmetic + cost.memory_seconds(conv.nbytes, chip)

    def drawback(self, convolution: Convolution) -> str:
        channels, filters = convolution.widths
        narrow = min(channels, filters) if convolution.groups > 1 else filters * 4
        return "" if narrow <= _MAX_NARROW else "reuses too little of what it loads"

    def forward(self, convolution: Convolution) -> ir.Value:
        conv, (x, w) = convolution, convolution.operands
        image, weights = operands.input_of(conv, x), operands.weights_of(conv, w)
        positions, taps = spatial("o", conv.rank), spatial("t", conv.rank)
        if _has_channels_last(image):
            kept = ["n", *positions, "g", "k"]
            if weights.is_constant or conv.options.helper_kernels:
                weights = weights.order(*taps, "g", "k", "c").copied()
        else:
            kept = ["n", "g", "k", *positions]
        windows = image.windows(spatial("i", conv.rank), conv.taps, conv.geometry)
        return operands.as_output(conv, self._contract(conv, windows, weights, kept, [*taps, "c"]))

    def backward_data(self, convolution: Convolution) -> ir.Value:
        return phases.as_one_convolution(convolution, self.forward)

    def backward_weight(self, convolution: Convolution) -> ir.Value:
        conv, (dy, x) = convolution, convolution.operands
        image, taps = operands.input_of(conv, x), spatial("t", conv.rank)
        kept = [*taps, "g", "k", "c"] if _has_channels_last(image) else ["g", "k", "c", *taps]
        windows = image.windows(spatial("i", conv.rank), conv.taps, conv.geometry)
        gradient, summed = operands.output_of(conv, dy), ["n", *spatial("o", conv.rank)]
        parts, lengths = [], [gradient.size(name) for name in summed]
        splits = [] if self.untiled else _splits(conv, image, lengths)
        for name, split in zip(summed, splits, strict=False):
            parts.append(part := f"{name}_part")
            windows, gradient = split.cut(windows, name, part), split.cut(gradient, name, part)
        if not parts:
            return operands.as_weights(conv, self._contract(conv, windows, gradient, kept, summed))
        element, wide = conv.result_element, accumulator_of(conv.result_element)
        final = {"is_split": is_open(*lengths) or None}
        sums = contract(windows, gradient, parts + kept, summed, wide, solver=self.name, **final)
        return operands.as_weights(conv, merge(sums, kept, "sum", element, **final))

    def _contract(
        self, conv: Convolution, a: Named, b: Named, kept: list[str], summed: list[str]
    ) -> Named:
        return contract(
            a, b, kept, summed, conv.result_element, solver=self.name, untiled=self.untiled
        )


class Naive(Direct):
    """One thread for each result, and one product at a time: something plain to compare with."""

    name, untiled = "naive", True

    def drawback(self, convolution: Convolution) -> str:
        return "is there to compare with"


def _splits(conv: Convolution, image: Named, lengths: list[Size]) -> list[Split]:
    """For the first summed axes of a weight's gradient, whose weights are too few to fill a chip.

    Runs of whole samples or rows keep the reuse between taps, unlike a flat cut.
    """
    per_unit = _OWN_SUMS if _has_channels_last(image) else _SHARED_SUMS
    filling = conv.options.chip.compute_units * per_unit // typical_volume(conv.w)
    ways = min(filling, volume(lengths) // _MIN_TERMS) if conv.options.helper_kernels else 1
    if ways > 1 and is_open(*lengths):
        terms = maximum(product(lengths) // filling, _MIN_TERMS)
        steps = (terms // product(lengths[axis + 1 :]) for axis in range(len(lengths)))
        chunks = (maximum(minimum(*pair), 1) for pair in zip(steps, lengths, strict=True))
        return [Split(ceil_div(n, chunk), chunk) for n, chunk in zip(lengths, chunks, strict=True)]
    splits = []
    for length in bounds(lengths):
        if ways > 1:
            whole = (count for count in range(ways, 4 * ways) if length % count == 0)
            parts = length if length <= ways else next(whole, ways)
            splits.append(Split(parts, ceil_div(length, parts)))
            ways //= parts
    return splits


def _has_channels_last(image: Named) -> bool:
    strides = dict(zip(image.names, image.view.strides, strict=True))
    return 1 in (strides["c"], strides["g"])
