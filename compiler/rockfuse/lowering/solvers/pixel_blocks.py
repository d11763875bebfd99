"""An implicit GEMM each of whose rows is a block of neighbouring pixels, for few filters.

Such a layer is bound by loading each pixel once for each tap. A block's windows overlap, so one
wider window serves them all, with a column for each pixel and filter: 2x2 pixels of a 3x3 filter
load 16 taps in the place of 36. The weights are a Toeplitz matrix, whose zeros are wasted work.
"""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import replace

from mlir import ir

from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.named import Named, spatial
from rockfuse.lowering.solvers import operands, phases, repacking
from rockfuse.lowering.solvers.implicit_gemm import ImplicitGemm
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse.tiling import cost
from rockfuse_dialects.sizes import Size, ceil_div, is_open, round_up, typical
from rockfuse_dialects.transforms import Embed

# The pixels along each spatial axis.
Block = tuple[int, ...]

_SIDES, _MAX_PIXELS, _MAX_FILTERS, _MAX_COLUMNS = (1, 2, 4), 4, 64, 128
# By the cost model. On an H100, dense layers gained more than it says, wherever it said this much.
_MIN_GAIN = 1.04
# Groups gained less than it says.
_MIN_GAIN_OF_GROUPS = 1.15


class PixelBlocks(ImplicitGemm):
    name = "pixel_blocks"

    def obstacle(self, convolution: Convolution) -> str:
        if convolution.is_backward_weight:
            return "does not compute the weights' gradient"
        if len(blocks_of(_as_forward(convolution))) == 1:
            return f"needs windows that overlap, and at most {_MAX_FILTERS} filters"
        return super().obstacle(convolution)

    def drawback(self, convolution: Convolution) -> str:
        is_depthwise = convolution.groups > 1 and 1 in convolution.widths
        return "would multiply little but zeros" if is_depthwise else ""

    def seconds(self, convolution: Convolution) -> float:
        memory = cost.memory_seconds(convolution.nbytes, convolution.options.chip)
        conv, single = _as_forward(convolution), (1,) * convolution.rank
        best = min(self._seconds_with(conv, block) for block in self._allowed(conv))
        gain = self._seconds_with(conv, single) / best
        return max(super().seconds(convolution) / gain, memory)

    def forward(self, convolution: Convolution) -> ir.Value:
        """y[g, (n, o), (p, k)] = sum over (t, c) of x[g, (n, o), (t, c)] * w[g, k, t - s p, c]"""
        conv = repacking.space_to_depth(convolution)
        x, w = conv.operands
        block = min(self._allowed(conv), key=lambda it: self._seconds_with(conv, it))
        if max(block) == 1:
            return super().forward(conv)
        positions, pixels, taps = (spatial(letter, conv.rank) for letter in "opt")
        windows = repacking.unfolded_input(_widened(conv, block), operands.input_of(conv, x))
        weights = operands.weights_of(conv, w)
        if not repacking.is_wide(conv, weights, "c") and repacking.worth_copying(conv, weights):
            weights = weights.order("g", "k", *taps, "c").copied()
        # Under a dilation, the pixels that share taps lie that far apart.
        rows: dict[str, Size] = {}
        for axis, side in enumerate(block):
            gap = conv.geometry.dilations[axis] if side > 1 else 1
            count, position = ceil_div(conv.y[2 + axis], side * gap), positions[axis]
            own = {position: count, pixels[axis]: side, f"r{axis}": gap}
            windows = windows.extend(position, count * side * gap).split(position, **own)
            windows = windows.crop(pixels[axis], 1)
            weights = _toeplitz(
                weights, taps[axis], pixels[axis], side, conv.geometry.strides[axis]
            )
            rows |= {position: count, f"r{axis}": gap}
        for name in [*taps, "c"]:
            weights = weights.fit(name, windows.size(name))

        a = windows.group(batch=["g"], rows=["n", *rows, *pixels], gemm_k=[*taps, "c"])
        b = weights.group(batch=["g"], rows=[*pixels, "k"], gemm_k=[*taps, "c"])
        y = self._gemm(conv, a, repacking.wide_matrix(conv, b), ["g", "blocks", "columns"])
        y = y.split("blocks", n=conv.y[0], **rows)
        y = y.split("columns", **dict(zip(pixels, block, strict=True)), k=conv.filters)
        joined = {it: [it, pixels[axis], f"r{axis}"] for axis, it in enumerate(positions)}
        y = y.group(n=["n"], g=["g"], k=["k"], **joined)
        for position, size in zip(positions, conv.y[2:], strict=True):
            y = y.crop(position, size)
        return operands.as_output(conv, y)

    def _allowed(self, conv: Convolution) -> list[Block]:
        """Single pixels are `implicit_gemm`, so they serve only where nothing else does."""
        single, *others = blocks_of(conv)
        if conv.geometry.strides[-1] > 1:
            # A stem's windows along a row share their cache lines. On an H200, such blocks lost.
            others = [block for block in others if block[-1] == 1] or others
        return others or [single]

    def _seconds_with(self, conv: Convolution, block: Block) -> float:
        """Of a forward convolution."""
        chip, wide = conv.options.chip, _widened(conv, block)
        axes = zip(conv.y[2:], block, conv.geometry.dilations, strict=True)
        rows = (
            round_up(typical(n), side * gap if side > 1 else 1) // side for n, side, gap in axes
        )
        w, y = (conv.w[0] * math.prod(block), *wide.w[1:]), (*conv.y[:2], *rows)
        problem = replace(wide, direction="rock.conv", w=w, y=y).as_gemm(self.precision(conv))
        seconds = config_space(chip).best_seconds(problem, split=True)
        seconds = max(seconds, cost.memory_seconds(conv.nbytes, chip)) + chip.launch_seconds
        margin = _MIN_GAIN if conv.groups == 1 else _MIN_GAIN_OF_GROUPS
        return seconds * (margin if max(block) > 1 else 1)


def blocks_of(conv: Convolution) -> list[Block]:
    """Of a forward convolution. A single pixel comes first."""
    if conv.is_backward_weight or is_open(*conv.w) or conv.widths[1] > _MAX_FILTERS:
        return [(1,) * conv.rank]
    axes = zip(conv.taps, conv.geometry.strides, conv.geometry.dilations, strict=True)
    sides = (_SIDES if taps > stride and 1 in (stride, gap) else (1,) for taps, stride, gap in axes)
    most = min(_MAX_PIXELS, _MAX_COLUMNS // max(conv.widths[1], 1))
    return [block for block in itertools.product(*sides) if math.prod(block) <= most]


def _as_forward(conv: Convolution) -> Convolution:
    """The shapes of the forward convolution that gives all phases of the data's gradient."""
    if conv.direction != "rock.conv_bwd_data":
        return conv
    g = conv.geometry
    if is_open(*g.pads_before):
        conv = replace(conv, geometry=replace(g, pads_before=(0,) * conv.rank))
    axes = phases.phases_of(conv)
    filters = conv.groups * math.prod(g.strides) * conv.channels
    w, y = (
        (filters, conv.filters, *(a.slots for a in axes)),
        (conv.x[0], filters, *(a.length for a in axes)),
    )
    geometry = phases.geometry_over_dy(conv, axes)
    return replace(conv, direction="rock.conv", x=conv.y, w=w, y=y, geometry=geometry)


def _widened(conv: Convolution, block: Block) -> Convolution:
    """With a window for a whole block at each pixel."""
    g = conv.geometry
    more = [(side - 1) * stride for side, stride in zip(block, g.strides, strict=True)]
    after = tuple(
        pad + n * gap for pad, n, gap in zip(g.pads_after, more, g.dilations, strict=True)
    )
    taps = map(operator.add, conv.taps, more)
    return replace(conv, w=(*conv.w[:2], *taps), geometry=replace(g, pads_after=after))


def _toeplitz(weights: Named, tap: str, pixel: str, side: int, stride: int) -> Named:
    """Each pixel of a block has the taps one stride further on."""
    more = (side - 1) * stride
    wide = weights.size(tap) + more
    padded = weights.fit(tap, wide + more, more)
    return padded.then(
        tap, lambda axis: [Embed(axis, (side, wide), (-stride, 1), more)], pixel, tap
    )
