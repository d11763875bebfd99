"""An operand's tile in LDS, and how the threads of a workgroup copy it there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from rockfuse.hardware.chips import Lanes
from rockfuse.lowering.analysis.access import ThreadTile
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.gemm.product import Operand
from rockfuse.tiling.configs import ACCESS_BYTES, SWIZZLE_BYTES
from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div


@dataclass(frozen=True)
class Swizzled:
    """Rows of `row_bytes` whose 16-byte chunks are permuted, so that a column spans all banks.

    With `skewed`, rows that are eight apart differ too: a transposing copy writes those together.
    """

    row_bytes: int
    skewed: bool = False

    def address(self, row: Index, byte: Index) -> Index:
        chunks = self.row_bytes // ACCESS_BYTES
        line = row // max(SWIZZLE_BYTES // self.row_bytes, 1)
        period = min(chunks, SWIZZLE_BYTES // ACCESS_BYTES)
        # In this order, the bits also tell apart the rows to which `ColumnOrder` sends lanes.
        skew = row // 8 % 2 + row // 32 % 2 * 2 + row // 16 % 2 * 4 if period == 8 else row // 8
        key = line % period ^ skew % period if self.skewed else line % period
        chunk = byte // ACCESS_BYTES
        turned = chunk // period * period + (chunk % period ^ key)
        return row * self.row_bytes + turned * ACCESS_BYTES + byte % ACCESS_BYTES


@dataclass(frozen=True)
class ColumnOrder:
    """Reorders the rows of b in LDS so that each lane's results are neighbours along n.

    One instruction leaves a lane only a few columns, and not always adjacent ones. Over `joined`
    instructions, this order gives it one run that a single store can write.
    """

    lanes: Lanes
    joined: int

    @staticmethod
    def for_runs(lanes: Lanes, run_length: int, instructions: int) -> ColumnOrder:
        return ColumnOrder(lanes, math.gcd(max(run_length // lanes.elements, 1), instructions))

    @property
    def run_length(self) -> int:
        return self.joined * self.lanes.elements

    @property
    def span(self) -> int:
        """The columns that `joined` instructions cover."""
        return self.joined * self.lanes.columns

    def position(self, column: Index) -> Index:
        lanes = self.lanes
        digits = index.delinearize(column, (0, lanes.groups, self.joined, lanes.elements))
        steps = (self.span, lanes.group_step, lanes.columns, lanes.element_step)
        return index.weighted_sum(digits, steps)


class RegisterCopy:
    """Copies a tile through registers, to rows that are contiguous along k.

    It takes any operand: one that lies across is transposed in registers, and one with a prologue
    or with narrow runs is gathered first.
    """

    def __init__(
        self,
        operand: Operand,
        block_k: int,
        element_bytes: int,
        position: Callable[[Index], Index] = lambda row: row,
    ) -> None:
        self.operand, self.block_k, self.element_bytes = operand, block_k, element_bytes
        threads, longest = operand.kernel.threads, ACCESS_BYTES // element_bytes
        lie = contiguity(operand.value)
        self.across, self._position = (not lie.k_contiguous), position
        rows = lie.vector_width if (not lie.k_contiguous) else 1
        share = max(operand.rows * block_k // threads // rows, 1)
        self.thread_tile = ThreadTile(
            (rows, min(longest, 1 << share.bit_length() - 1) if (not lie.k_contiguous) else longest)
        )
        counts = (operand.rows // rows, block_k // self.thread_tile.extents[1])
        self._corners = []
        for turn in range(ceil_div(math.prod(counts), threads)):
            # Spare threads repeat a thread tile, which costs less than a branch.
            number = (operand.kernel.thread + turn * threads) % math.prod(counts)
            # Neighbouring lanes follow the operand's grain.
            if not lie.k_contiguous:
                together = longest // self.thread_tile.extents[1]  # these fill one chunk of LDS
                chunk, row, part = index.delinearize(number, (0, counts[0], together))
                k = chunk * together + part
            else:
                row, k = index.delinearize(number, counts)
            self._corners.append((row * rows, k * self.thread_tile.extents[1]))

    def fetch(self, step: Index) -> list[Value]:
        """Each thread tile in the order of its loads, so that nothing has to wait for them yet."""
        thread_tile = (
            ThreadTile(self.thread_tile.extents[::-1]) if self.across else self.thread_tile
        )
        down, along = thread_tile.offsets[::-1] if self.across else thread_tile.offsets
        return [
            self.operand.read(row + down, step * self.block_k + k + along, thread_tile)
            for row, k in self._corners
        ]

    def stage(self, fetched: list[Value], layout: Swizzled, start: Index | int) -> None:
        for (row, k), values in zip(self._corners, fetched, strict=True):
            if self.across:
                values = self.operand.kernel.intrinsics.transpose(
                    values, self.thread_tile.extents[0]
                )
            for down, run in enumerate(values.split(self.thread_tile.extents[1])):
                address = layout.address(self._position(row + down), k * self.element_bytes)
                self.operand.kernel.lds.store(run, address + start)
