"""A convolution as a plain sum of products, for groups with too few channels to fill a tile."""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.solvers import operands, phases
from rockfuse.lowering.solvers.named import Named, spatial
from rockfuse.lowering.solvers.problem import Convolution, Solver
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import accumulator_of, is_float, shape_of
from rockfuse_dialects.sizes import Size

# Multiply-adds per clock and compute unit, with the loads and conversions around them.
_RATE = 24


class Direct(Solver):
    name = "direct"

    def cost(self, convolution: Convolution) -> float:
        depthwise = convolution.groups > 1 and 1 in (convolution.channels, convolution.filters)
        return 0 if depthwise else convolution.multiply_adds / _RATE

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
        sizes: dict[str, Size] = {
            name: (a if name in a.names else b).size(name) for name in kept + summed
        }
        wide, floats = accumulator_of(conv.element), is_float(conv.element)
        factors = [operand.spread(sizes).value for operand in (a, b)]
        shape = shape_of(factors[0])
        if conv.element != wide:
            widen = "arith.extf" if floats else "arith.extsi"
            factors = [rock.create(widen, [factor], shape, wide) for factor in factors]
        products = rock.create("arith.mulf" if floats else "arith.muli", factors, shape, wide)
        return Named.of(
            rock.reduce(products, "sum", len(summed), conv.result_element, solver=self.name), kept
        )


def _has_channels_last(image: Named) -> bool:
    strides = dict(zip(image.names, image.view.strides, strict=True))
    return 1 in (strides["c"], strides["g"])
