"""A convolution as a plain sum of products, for groups with too few channels to fill a tile."""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.solvers import operands, phases
from rockfuse.lowering.solvers.named import Named, contract, spatial
from rockfuse.lowering.solvers.problem import Convolution, Solver
from rockfuse.tiling import cost
from rockfuse_dialects import rock
from rockfuse_dialects.elements import accumulator_of
from rockfuse_dialects.sizes import Symbol, bound, ceil_div, volume

# Multiply-adds per clock and compute unit, with the loads and conversions around them.
_RATE = 24
_MAX_NARROW = 8
# Partial sums that fill a compute unit: where lanes share each, and where each is one thread's.
_SHARED_SUMS, _OWN_SUMS = 1024, 8192
_MIN_TERMS = 128


class Direct(Solver):
    name = "direct"
    untiled: bool | None = None

    def seconds(self, convolution: Convolution) -> float:
        conv, chip = convolution, convolution.options.chip
        if conv.groups > 1 and 1 in (conv.channels, conv.filters):
            return cost.memory_seconds(conv.nbytes, chip)  # nothing else comes close
        arithmetic = conv.multiply_adds / (_RATE * chip.compute_units * chip.gigahertz * 1e9)
        return arithmetic + cost.memory_seconds(conv.nbytes, chip)

    def drawback(self, convolution: Convolution) -> str:
        narrow = (
            min(convolution.channels, convolution.filters)
            if convolution.groups > 1
            else convolution.filters * 4
        )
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
        ways = 1 if self.untiled else _ways(conv, image)
        parts = []
        for name in summed:
            if ways > 1:
                parts.append(part := f"{name}_part")
                windows, gradient = (_cut(it, name, part, ways) for it in (windows, gradient))
                ways //= bound(gradient.size(part))
        if not parts:
            return operands.as_weights(conv, self._contract(conv, windows, gradient, kept, summed))
        element, wide = conv.result_element, accumulator_of(conv.result_element)
        sums = contract(windows, gradient, parts + kept, summed, wide, solver=self.name)
        total = rock.reduce(sums.order(*kept, *parts).value, "sum", len(parts), element)
        return operands.as_weights(conv, Named.of(total, kept))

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


def _ways(conv: Convolution, image: Named) -> int:
    """In how many parts to sum a weight's gradient: the weights are too few to fill a chip."""
    per_unit = _OWN_SUMS if _has_channels_last(image) else _SHARED_SUMS
    filling = conv.options.chip.compute_units * per_unit // volume(conv.w)
    terms = volume(conv.y) // bound(conv.y[1])
    return min(filling, terms // _MIN_TERMS) if conv.options.helper_kernels else 1


def _cut(value: Named, name: str, part: str, ways: int) -> Named:
    """Runs of whole samples or rows keep the reuse between taps, as a flat cut would not."""
    size = value.size(name)
    if isinstance(size, Symbol) or size <= ways:
        return value.split(name, **{part: size, name: 1})
    count = next((it for it in range(ways, 4 * ways) if size % it == 0), ways)
    length = ceil_div(size, count)
    return value.fit(name, count * length).split(name, **{part: count, name: length})


def _has_channels_last(image: Named) -> bool:
    strides = dict(zip(image.names, image.view.strides, strict=True))
    return 1 in (strides["c"], strides["g"])
