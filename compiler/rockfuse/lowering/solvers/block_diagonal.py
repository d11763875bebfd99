"""Narrow groups on matrix instructions: neighbours are merged into one wider group.

Its weights are block-diagonal. The zeros waste multiplications, of which such a layer has plenty to
spare, and in return each load takes a long run of channels and each tile is full.
"""

from __future__ import annotations

import math
from dataclasses import replace

from mlir import ir

from rockfuse.lowering.named import Named, spatial
from rockfuse.lowering.solvers import operands
from rockfuse.lowering.solvers.implicit_gemm import ImplicitGemm
from rockfuse.lowering.solvers.pixel_blocks import Block, PixelBlocks, blocks_of
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse_dialects.elements import is_float
from rockfuse_dialects.sizes import Shape, ceil_div, is_open

# The most channels or filters of a merged group.
_MAX_WIDTH = 128


class BlockDiagonal(PixelBlocks):
    name = "block_diagonal"

    def obstacle(self, convolution: Convolution) -> str:
        if is_open(convolution.channels, convolution.filters):
            return "needs fixed numbers of channels and filters"
        if not _counts(convolution):
            return "needs several narrow groups"
        return ImplicitGemm.obstacle(self, convolution)

    def seconds(self, convolution: Convolution) -> float:
        count = self._best_count(convolution)
        return super().seconds(_merged(convolution, count))

    def rewrite(self, convolution: Convolution) -> ir.Value:
        """The inherited directions serve the merged convolution as they are."""
        conv, count = convolution, self._best_count(convolution)
        merged, (first, second) = _merged(conv, count), conv.operands
        channels, filters = conv.widths
        if conv.is_backward_weight:
            given = (_with_channels(first, merged.y), _with_channels(second, merged.x))
            return _diagonal_of(conv, super().rewrite(replace(merged, operands=given)), count)
        forward = conv.direction == "rock.conv"
        given = (
            _with_channels(first, merged.x if forward else merged.y),
            _on_diagonal(conv, second, count),
        )
        rows, terms = (filters, channels) if forward else (channels, filters)
        blocks = {"blocks": (count, rows, terms)} if is_float(conv.element) else {}
        merged = replace(merged, operands=given, inherited=conv.inherited | blocks)
        return _with_channels(super().rewrite(merged), conv.y if forward else conv.x)

    def _allowed(self, conv: Convolution) -> list[Block]:
        return blocks_of(conv)

    def _best_count(self, conv: Convolution) -> int:
        return min(_counts(conv), key=lambda it: PixelBlocks.seconds(self, _merged(conv, it)))


def _counts(conv: Convolution) -> list[int]:
    """How many groups may merge. They must make whole vectors, which no later copy pads."""
    step = conv.vector // math.gcd(conv.vector, *conv.widths)
    most = min(_MAX_WIDTH // max(*conv.widths, 1), conv.groups + step - 1)
    return [count for count in range(step, most + 1, step) if count > 1 and conv.groups > 1]


def _merged(conv: Convolution, count: int) -> Convolution:
    """The shapes alone. Groups of zeros fill the last merged one."""
    groups = ceil_div(conv.groups, count)
    channels, filters = (count * width for width in conv.widths)
    return replace(
        conv,
        x=(conv.x[0], groups * channels, *conv.x[2:]),
        w=(groups * filters, channels, *conv.w[2:]),
        y=(conv.y[0], groups * filters, *conv.y[2:]),
        geometry=replace(conv.geometry, groups=groups),
    )


def _with_channels(image: ir.Value, like: Shape) -> ir.Value:
    return Named.of(image, ["n", "c", *spatial("i", len(like) - 2)]).fit("c", like[1]).value


def _on_diagonal(conv: Convolution, w: ir.Value, count: int) -> ir.Value:
    """Rows of `count + 1` blocks, of which all but the first are zeros, are read `count` long."""
    groups, taps = ceil_div(conv.groups, count), spatial("t", conv.rank)
    others = {name: [name] for name in ["k", "c", *taps]}
    blocks = operands.weights_of(conv, w).extend("g", groups * count)
    blocks = blocks.split("g", g=groups, row=count, column=1).extend("column", count + 1)
    blocks = blocks.group(g=["g"], blocks=["row", "column"], **others).crop("blocks", count * count)
    blocks = blocks.split("blocks", row=count, column=count)
    if conv.direction == "rock.conv_bwd_data" and conv.options.helper_kernels:
        blocks = blocks.order("g", "column", "c", *taps, "row", "k").copied()  # K-contiguous
    by_tap = {name: [name] for name in taps}
    return blocks.group(filters=["g", "row", "k"], channels=["column", "c"], **by_tap).value


def _diagonal_of(conv: Convolution, dw: ir.Value, count: int) -> ir.Value:
    """The way back from `_on_diagonal`, as a view that the GEMM's epilogue can store through."""
    groups, taps = ceil_div(conv.groups, count), spatial("t", conv.rank)
    others = {name: [name] for name in ["k", "c", *taps]}
    blocks = Named.of(dw, ["filters", "channels", *taps])
    blocks = blocks.split("filters", g=groups, row=count, k=conv.filters)
    blocks = blocks.split("channels", column=count, c=conv.channels)
    blocks = blocks.group(g=["g"], blocks=["row", "column"], **others)
    blocks = blocks.extend("blocks", count * (count + 1))
    blocks = blocks.split("blocks", row=count, column=count + 1).crop("column", 1)
    diagonal = blocks.group(g=["g", "row", "column"], **others).crop("g", conv.groups)
    return operands.as_weights(conv, diagonal)
