"""Reduces the columns of a GEMM's tile in its epilogue, to partial sums or moments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mlir import ir

from rockfuse.hardware.layouts import Layout, along
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body, stored_values
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.tiles import Tile, places, reduce_together
from rockfuse.lowering.emit.tiles.columns import reduce_in_waves, reduce_transposed
from rockfuse.lowering.emit.tiles.reduction import State
from rockfuse.lowering.emit.values import Value, constant, where
from rockfuse.lowering.kernels.launch import Buffers
from rockfuse.lowering.kernels.reduce.combiners import Combiner, Terms, combiners_of
from rockfuse.tiling.configs import GemmConfig, GemmProblem
from rockfuse.tiling.space import ConfigSpace
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import bound
from rockfuse_dialects.transforms import Coordinates

# A slower tile than this, beside the best one, would lose what the statistics save.
_MAX_SLOWDOWN = 1.08


def holds_whole_parts(block_m: int, reductions: Sequence[ir.OpView]) -> bool:
    """Whether a tile of so many rows is made of parts that its terms may move among."""
    splits = (divmod(block_m, bound(shape_of(op.operands[0])[-1])) for op in reductions)
    return all(
        not rest and not attributes.get(op, "regroups") % parts
        for op, (parts, rest) in zip(reductions, splits, strict=True)
    )


def best_config(
    space: ConfigSpace[Any], problem: GemmProblem, suits: Callable[[int], bool]
) -> GemmConfig | None:
    """The fastest whose rows suit, if it is nearly the fastest of all."""
    config = next((one for one in space.ranked(problem) if suits(one.block_m)), None)
    limit = space.best_seconds(problem) * _MAX_SLOWDOWN
    return config if config and space.seconds(problem, config) <= limit else None


class Statistics:
    """Those of the tile whose first result lies at `origin`."""

    def __init__(self, body: Body, origin: Coordinates) -> None:
        self._body, self._origin = body, origin
        self._combiners = combiners_of(body.reductions, lambda op: True)
        self._strips: list[list[Tile]] = []
        # They are those of the results as these lie in memory, where the norm will find them.
        self.rounded = stored_values(body.result_stores) if body.reductions else set()

    def terms(self, tensors: Tensors, at: Coordinates) -> list[Value]:
        """Each reduction's, at a place in the GEMM's result."""
        (g, m, n), (_, rows, columns) = at, self._body.space
        guards = access.inside([m], [rows]), access.inside([n], [columns])
        return [
            combiner.read(Terms(tensors, (g, m // self._chunk, n, m % self._chunk), *guards))
            for combiner in self._combiners
        ]

    def take(self, kernel: KernelBuilder, strip: Layout, terms: Sequence[Sequence[Value]]) -> None:
        """The terms at each fragment of the next columns. Sums free their registers at once."""
        layout, tiles = replace(strip, shape=strip.shape[:2]), []
        for combiner, own in zip(self._combiners, zip(*terms, strict=True), strict=True):
            tile = Tile(kernel, layout, [one.astype(self._narrowest(combiner)) for one in own])
            tiles.append(tile if combiner.counts_terms else reduce_in_waves(tile, combiner.merge))
        self._strips.append(tiles)

    def write(self, accumulator: Tile, buffers: Buffers) -> None:
        """The tile's first part gets all its terms, and any others none."""
        kernel, (g, first_m, first_n) = accumulator.kernel, self._origin
        if self._combiners:
            kernel.barrier()  # the main loop's LDS is free from here on
        for combiner, strips in zip(self._combiners, zip(*self._strips, strict=True), strict=True):
            own = strips[0].layout
            layout = replace(own, fragments=along(accumulator.layout.fragments, 1) + own.fragments)
            whole = Tile(kernel, layout, [one for strip in strips for one in strip.fragments])
            totals = self._reduced(combiner, whole)
            state: State = [tile.vector for tile in totals]
            layout = totals[0].layout
            (place,) = places(kernel, layout.with_vector(*layout.fragments, *layout.vector))
            for part in range(accumulator.layout.shape[0] // self._chunk):
                results = combiner.results(state)
                stores = [it for it in self._body.statistics if it.operands[0] in results]
                at = (g, first_m // self._chunk + part, first_n + place.at[1])
                guards = place.owned + access.inside(at, shape_of(next(iter(results))))
                tensors = Tensors(kernel, buffers, place.thread_tile, results)
                for write in tensors.results(stores, at, index.undecided(guards)):
                    write.commit()
                state = combiner.start(place.thread_tile.size)

    @cached_property
    def _chunk(self) -> int:
        return bound(shape_of(self._body.reductions[0].operands[0])[-1])

    def _narrowest(self, combiner: Combiner) -> str:
        """The type in which its terms can go through LDS without loss."""
        base = rock.split_view(combiner.source)[0]
        if combiner.counts_terms and rock.producer(base) == "arith.extf":
            base = rock.split_view(base.owner.operands[0])[0]
            return element_of(base) if base in self.rounded else "f32"
        return "f32"

    def _reduced(self, combiner: Combiner, terms: Tile) -> list[Tile]:
        def fold(rows: Sequence[Value], first: Index) -> State:
            def count(row: int) -> Value:
                guards = access.inside([self._origin[1] + first + row], self._body.space[1:2])
                return where(terms.kernel.test(guards) or constant(1, "i1"), constant(1, "f32"), 0)

            return combiner.of_terms([row.astype("f32") for row in rows], count)

        if combiner.counts_terms:
            return reduce_transposed(terms, fold, combiner.merge)
        return reduce_together([terms], 0, combiner.merge)
