"""A wave's share of a block product: operand fragments from LDS, and sums in registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from rockfuse.hardware.chips import ON_VECTOR_UNIT
from rockfuse.lowering.analysis.access import ThreadTile
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.values import Value, concat, constant
from rockfuse.lowering.kernels.gemm.product import Sums
from rockfuse.lowering.kernels.gemm.tiles import ColumnOrder
from rockfuse.tiling.configs import ACCESS_BYTES, PRECISION_BYTES, GemmConfig
from rockfuse_dialects import index
from rockfuse_dialects.elements import accumulator_of
from rockfuse_dialects.index import Index

# The LDS address of a byte of a row.
Address = Callable[[Index, Index], Index]

_ROWS_PER_PATCH = 4


class WaveTile:
    """Works for every instruction that `chips.Lanes` describes, from one FMA to an MFMA."""

    def __init__(
        self, kernel: KernelBuilder, config: GemmConfig, precision: str, run_length: int
    ) -> None:
        self.kernel, self.config, self.precision = kernel, config, precision
        self.element = "f32" if precision == "tf32" else precision.removesuffix(ON_VECTOR_UNIT)
        self.instruction = kernel.chip.instructions[precision]
        lanes, wave_size = self.instruction.lanes, kernel.chip.wave_size
        self.tiles_m = config.block_m // config.waves_m // lanes.rows
        self.tiles_n = config.block_n // config.waves_n // lanes.columns
        self.columns = ColumnOrder.for_runs(lanes, run_length, self.tiles_n)

        lane, wave = kernel.thread % wave_size, kernel.thread // wave_size
        if not lanes.exchanges and lanes.rows == 4:
            # LDS serves two lanes as one only if they differ in one of the two lowest bits alone.
            lane = lane // 8 * 8 + lane // 2 % 2 * 4 + lane // 4 % 2 * 2 + lane % 2
        self.group = lane // lanes.rows
        self.row_of_a = wave // config.waves_n * (self.tiles_m * lanes.rows) + lane % lanes.rows
        self.first_column = wave % config.waves_n * (self.tiles_n * lanes.columns)
        self.row_of_b = self.first_column + (
            lane % lanes.columns if lanes.exchanges else self.group
        )

    def zeros(self) -> list[Value]:
        zero = constant(0, accumulator_of(self.element), self.instruction.lanes.elements)
        return [zero] * (self.tiles_m * self.tiles_n)

    def multiply(self, a: Address, b: Address, sums: list[Value]) -> list[Value]:
        """Adds the product of the tiles in LDS to `sums`.

        A lane reads at least 16 bytes, which may feed several instructions. That reorders k, but
        alike for a and b.
        """
        lanes, size = self.instruction.lanes, PRECISION_BYTES[self.precision]
        lane_bytes = max(ACCESS_BYTES, self.instruction.lane_depth * size)
        slab_bytes = lane_bytes * (lanes.groups if lanes.splits_k else 1)
        own = self.group * lane_bytes if lanes.splits_k else index.ZERO
        slabs = self.config.block_k * size // slab_bytes
        if lanes.exchanges:
            for slab in range(slabs):
                sums = self._slab(a, b, own + slab * slab_bytes, lane_bytes, sums)
            return sums
        # One slab is already hundreds of scalar instructions.
        with self.kernel.loop(slabs, sums) as loop:
            loop.carried = self._slab(a, b, loop.step * slab_bytes, lane_bytes, loop.carried)
        return loop.carried

    def _slab(
        self, a: Address, b: Address, byte: Index, nbytes: int, sums: list[Value]
    ) -> list[Value]:
        lanes, sums = self.instruction.lanes, list(sums)
        width = ACCESS_BYTES // PRECISION_BYTES[self.precision]

        def fragments(tile: Address, row: Index) -> list[Value]:
            addresses = [tile(row, byte + start) for start in range(0, nbytes, ACCESS_BYTES)]
            loaded = concat([self.kernel.lds.load(at, self.element, width) for at in addresses])
            if self.instruction.family == "fma":
                loaded = loaded.astype(sums[0].element)
            return loaded.split(self.instruction.lane_depth)

        left = [fragments(a, self.row_of_a + i * lanes.rows) for i in range(self.tiles_m)]
        right = [fragments(b, self.row_of_b + j * lanes.columns) for j in range(self.tiles_n)]
        for k, i, j in itertools.product(
            range(len(left[0])), range(self.tiles_m), range(self.tiles_n)
        ):
            at = i * self.tiles_n + j
            sums[at] = self.kernel.intrinsics.multiply(
                self.precision, left[i][k], right[j][k], sums[at]
            )
        return sums

    def results(self, sums: list[Value]) -> Iterator[Sums]:
        lanes, order = self.instruction.lanes, self.columns
        thread_tile = ThreadTile((min(self.tiles_m, _ROWS_PER_PATCH), order.run_length))
        down, along = thread_tile.offsets
        for first_i in range(0, self.tiles_m, thread_tile.extents[0]):
            for first_j in range(0, self.tiles_n, order.joined):
                tiles = itertools.product(range(thread_tile.extents[0]), range(order.joined))
                values = concat(
                    [sums[(first_i + i) * self.tiles_n + first_j + j] for i, j in tiles]
                )
                m = self.row_of_a + (down + first_i) * lanes.rows
                n = self.first_column + first_j * lanes.columns + self.group * order.run_length
                yield Sums(thread_tile, m, n + along, values)
