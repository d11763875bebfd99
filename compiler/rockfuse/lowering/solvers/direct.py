"""A convolution as a plain sum of products, for groups with too few channels to fill a tile."""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.solvers import operands, phases
from rockfuse.lowering.solvers.named import Named, contract, spatial
from rockfuse.lowering.solvers.problem import Convolution, Solver
from rockfuse.tiling import cost

# Multiply-adds per clock and compute unit, with the loads and conversions around them.
_RATE = 24
_MAX_NARROW = 8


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
        summed = ["n", *spatial("o", conv.rank)]
        return operands.as_weights(
            conv, self._contract(conv, windows, operands.output_of(conv, dy), kept, summed)
        )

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


def _has_channels_last(image: Named) -> bool:
    strides = dict(zip(image.names, image.view.strides, strict=True))
    return 1 in (strides["c"], strides["g"])
