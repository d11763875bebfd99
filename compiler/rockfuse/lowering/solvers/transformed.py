"""Convolution in a transformed domain: transform tiles and filters, multiply, and transform back.

A filter that is longer than the transform takes is cut into pieces, which join the GEMM's K.
All of it is in f32, whatever the tensors' type: a narrower one would lose digits of the result.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.named import Named, Names, contract, spatial
from rockfuse.lowering.solvers import operands, phases
from rockfuse.lowering.solvers.problem import Convolution, Solver
from rockfuse.tiling import cost
from rockfuse.tiling.configs import GemmProblem
from rockfuse_dialects import rock
from rockfuse_dialects.elements import is_float
from rockfuse_dialects.sizes import Shape, Size, ceil_div, highest, typical, typical_shape
from rockfuse_dialects.transforms import Embed
from rockfuse_runtime.dtypes import Array

# Below this many terms, a transform's rounding is no longer small beside that of the sum.
_MIN_DEPTH = 64
# What a transform's kernel takes, as a multiple of the time that its bytes need.
_TRANSFORM_SLOWDOWN = 2.0


@dataclass(frozen=True)
class Table:
    """One pass of a transform: `values` has the axes `makes` and then `takes`."""

    values: Array
    makes: Names
    takes: Names


@dataclass(frozen=True)
class Basis:
    """Along each axis, `outputs` results of a filter of `taps` come from one tile.

    The passes lead from axes e0, e1, ... of a tile, and t0, t1, ... of a filter, to the axes
    `points`, and from those to u0, u1, ... Complex values have their parts along "z" as operands,
    and along "part" as products.
    """

    outputs: int
    taps: int
    points: Names
    of_tile: Sequence[Table]
    of_filter: Sequence[Table]
    back: Sequence[Table]

    @property
    def sizes(self) -> dict[str, int]:
        tables = (*self.of_tile, *self.of_filter)
        return {
            name: size
            for it in tables
            for name, size in zip(it.makes, it.values.shape, strict=False)
        }


class Transformed(Solver):
    @abstractmethod
    def basis(self, conv: Convolution) -> Basis: ...

    def obstacle(self, convolution: Convolution) -> str:
        g = convolution.geometry
        if not is_float(convolution.element):
            return "needs floats"
        if max(g.dilations) > 1:
            return "needs a dilation of 1"
        if max(g.strides) > 1 and convolution.direction != "rock.conv_bwd_data":
            return "needs a stride of 1"
        return ""

    def drawback(self, convolution: Convolution) -> str:
        conv, g = convolution, convolution.geometry
        if conv.element != "f32":
            return f"multiplies in f32, to be as exact as {conv.element} needs"
        sides = zip(conv.taps, g.pads_before, g.pads_after, strict=True)
        sparse = max(g.strides) > 1 or any(
            2 * max(map(highest, pads)) >= taps for taps, *pads in sides
        )
        if sparse or min(conv.widths) < _MIN_DEPTH:
            return (
                "spreads rounding errors over a tile, and some of these sums are too short for that"
            )
        return ""

    def seconds(self, convolution: Convolution) -> float:
        conv, chip, basis = convolution, convolution.options.chip, self.basis(convolution)
        batch, results, taps = typical(conv.x[0]), typical_shape(conv.y[2:]), conv.taps
        channels, filters = conv.widths
        rows, columns, gemm_k = {
            "rock.conv": (batch, filters, channels),
            "rock.conv_bwd_data": (batch, channels, filters),
            "rock.conv_bwd_weight": (channels, filters, batch),
        }[conv.direction]
        if conv.is_backward_weight:
            results, taps = taps, results
        parts = basis.sizes.get("z", 1)
        m = rows * math.prod(ceil_div(it, basis.outputs) for it in results)
        n, k = columns * parts, gemm_k * parts * math.prod(ceil_div(it, basis.taps) for it in taps)
        points = conv.groups * math.prod(basis.sizes[it] for it in basis.points)
        operand_bytes = 4 * points * (m + n) * k
        problem = GemmProblem(points, m, n, k, conv.options.precision("f32"), 4, operand_bytes)
        passes = len(basis.back)
        moved = conv.nbytes + (2 * passes - 1) * (operand_bytes + 4 * points * m * n)
        transforms = (
            _TRANSFORM_SLOWDOWN * cost.memory_seconds(moved, chip)
            + 3 * passes * chip.launch_seconds
        )
        return config_space(chip).best_seconds(problem, split=True) + transforms

    def forward(self, convolution: Convolution) -> ir.Value:
        conv, (x, w) = convolution, convolution.operands
        image, filters = operands.input_of(conv, x), operands.weights_of(conv, w)
        return operands.as_output(conv, self._correlate(conv, image, filters, "n", "c", conv.y[2:]))

    def backward_data(self, convolution: Convolution) -> ir.Value:
        return phases.as_one_convolution(convolution, self.forward)

    def backward_weight(self, convolution: Convolution) -> ir.Value:
        """dy is the filter, and the samples are summed over."""
        conv, (dy, x) = convolution, convolution.operands
        as_taps = dict(zip(spatial("o", conv.rank), spatial("t", conv.rank), strict=True))
        filters = operands.output_of(conv, dy).renamed(**as_taps)
        dw = self._correlate(conv, operands.input_of(conv, x), filters, "c", "n", conv.taps)
        return operands.as_weights(conv, dw.renamed(**as_taps))

    def _correlate(
        self,
        conv: Convolution,
        image: Named,
        filters: Named,
        row: str,
        summed: str,
        lengths: Shape,
    ) -> Named:
        """result[g, row, k, o] = sum(image[g, row, s, o + t] * filters[g, k, s, t] for s, t)"""
        basis = self.basis(conv)
        tiles = spatial("tile", conv.rank)
        pieces = spatial("piece", conv.rank)
        for axis, length in enumerate(lengths):
            count = ceil_div(filters.size(f"t{axis}"), basis.taps)
            parts = {pieces[axis]: count, f"t{axis}": basis.taps}
            filters = filters.fit(f"t{axis}", count * basis.taps).split(f"t{axis}", **parts)
            image = _tiled(
                image,
                axis,
                basis,
                ceil_div(length, basis.outputs),
                count,
                conv.geometry.pads_before[axis],
            )

        z, part = (["z"], ["part"]) if "z" in basis.sizes else ([], [])
        batch = ["g", *basis.points]
        # Channels stay innermost, so that the transforms read and write whole vectors.
        a = self._through(basis.of_tile, image, ["g", "n", *tiles, *pieces, "c"], "f32")
        b = self._through(
            basis.of_filter,
            filters,
            ["g", *pieces, *(["k", "c"] if row == "n" else ["n", "k"])],
            "f32",
        )
        gemm_k = [*pieces, *z, summed] if row == "n" else [summed, *pieces, *z]
        rows = [row, *tiles] if row == "n" else [*tiles, row]
        left = a.group(batch=batch, rows=rows, gemm_k=gemm_k)
        right = b.group(batch=batch, rows=[*part, "k"], gemm_k=gemm_k)
        settings = {"solver": self.name, "tiles": conv.inherited["tiles"], "gradient": True}
        c = Named.of(
            rock.gemm(left.value, right.value, "f32", **settings), ["batch", "rows", "columns"]
        )
        for name, members, source in (
            ("batch", batch, a),
            ("rows", rows, a),
            ("columns", [*part, "k"], b),
        ):
            c = c.split(name, **{it: source.size(it) for it in members})

        result = self._through(basis.back, c, ["g", *rows, "k"], conv.result_element)
        pixels = {f"o{axis}": [tiles[axis], f"u{axis}"] for axis in range(conv.rank)}
        result = result.group(g=["g"], **{row: [row]}, k=["k"], **pixels)
        for name, length in zip(pixels, lengths, strict=True):
            result = result.crop(name, length)
        return result

    def _through(self, tables: Sequence[Table], value: Named, others: Names, element: str) -> Named:
        """The transform's own axes go ahead of the `others`."""
        for table in tables:
            constant = Named.of(rock.table(table.values), [*table.makes, *table.takes])
            own = [it for it in value.names if it not in (*others, *table.takes)]
            wanted = element if table is tables[-1] else "f32"
            value = contract(
                value,
                constant,
                [*own, *table.makes, *others],
                table.takes,
                wanted,
                solver=self.name,
            )
        return value


def _tiled(image: Named, axis: int, basis: Basis, tiles: Size, pieces: Size, before: Size) -> Named:
    """For a filter's piece, a tile's element e is pixel `tile * outputs + piece * taps + e`."""
    sizes, steps = (tiles, pieces, basis.outputs + basis.taps - 1), (basis.outputs, basis.taps, 1)
    fitted = image.fit(f"i{axis}", tiles * basis.outputs + pieces * basis.taps - 1, before)
    return fitted.then(
        f"i{axis}", lambda at: [Embed(at, sizes, steps)], f"tile{axis}", f"piece{axis}", f"e{axis}"
    )
