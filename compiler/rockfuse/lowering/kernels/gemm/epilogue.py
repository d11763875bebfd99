"""What a GEMM's workgroup does with its accumulator: elementwise work, stores and statistics."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

from mlir import ir

from rockfuse.hardware.instructions import M, N
from rockfuse.hardware.layouts import Layout, along, count
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import has_heavy_epilogue
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Prefetcher, Tensors, Write
from rockfuse.lowering.emit.tiles import Place, Tile, places, to_layout
from rockfuse.lowering.emit.values import Value, constant
from rockfuse.lowering.kernels.gemm.statistics import Statistics
from rockfuse.lowering.kernels.launch import Buffers
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.elements import accumulator_of, element_bytes
from rockfuse_dialects.sizes import ceil_div
from rockfuse_dialects.transforms import Coordinates

# What one prefetch is sure to bring.
_PREFETCHED_BYTES = 64


class Epilogue:
    """That of the tile whose first result lies at `origin`, where m and n may be `swapped`."""

    def __init__(
        self,
        body: Body,
        kernel: KernelBuilder,
        buffers: Buffers,
        origin: Coordinates,
        *,
        swapped: bool,
    ) -> None:
        assert body.gemm is not None
        self._body, self._kernel, self._buffers = body, kernel, buffers
        self._origin, self._swapped = origin, swapped
        self._product: ir.Value = body.gemm.result
        self._statistics = Statistics(body, origin)

    @property
    def is_heavy(self) -> bool:
        return has_heavy_epilogue(self._product.owner)

    def prefetch(self, config: GemmConfig) -> None:
        """Lets what it will read come into the cache."""
        if not self._kernel.intrinsics.prefetches:
            return
        element = element_of(self._product)
        step = _PREFETCHED_BYTES // element_bytes(element)
        digits = (M(config.block_m), N(ceil_div(config.block_n, step), step))
        layout = Layout((config.block_m, config.block_n), digits, dealt_to=self._kernel.threads)
        for place in places(self._kernel, layout):
            self._evaluate(Prefetcher, place, constant(0, accumulator_of(element)))

    def run(self, accumulator: Tile) -> None:
        if not self._body.reductions:
            self._finish(accumulator.pieces())
            return
        # Strip by strip, so that the results and the terms of the whole tile need no registers.
        layout = accumulator.layout
        down, across = along(layout.fragments, 0), along(layout.fragments, 1)
        pieces = to_layout(accumulator, replace(layout, fragments=across + down)).pieces()
        for _ in range(count(across)):
            terms = self._finish(itertools.islice(pieces, count(down)))
            self._statistics.take(self._kernel, replace(layout, fragments=down), terms)
        self._statistics.write(accumulator, self._buffers)

    def _finish(self, pieces: Iterable[tuple[Place, Value]]) -> list[list[Value]]:
        """All results come before any store, so that nothing holds back the loads of a residual."""
        evaluated = [self._evaluate(Tensors, place, sums) for place, sums in pieces]
        for writes, _ in evaluated:
            for write in writes:
                write.commit()
        return [terms for _, terms in evaluated]

    def _evaluate(
        self, kind: type[Tensors], place: Place, sums: Value
    ) -> tuple[list[Write], list[Value]]:
        (batch, first_m, first_n), body = self._origin, self._body
        m, n = first_m + place.at[0], first_n + place.at[1]
        at = (batch, n, m) if self._swapped else (batch, m, n)
        computed, rounded = {self._product: sums}, self._statistics.rounded
        tensors = kind(self._kernel, self._buffers, place.thread_tile, computed, rounded)
        writes = tensors.results(body.result_stores, at, access.inside(at, body.space))
        return writes, self._statistics.terms(tensors, at)
