"""A 16-bit operand in LDS that is contiguous along its rows, read as K-contiguous fragments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from rockfuse.hardware.layouts import Layout, points
from rockfuse.hardware.memory import Number, WaveAccess
from rockfuse.lowering.emit.intrinsics.amd import TRANSPOSED_READ, AmdIntrinsics
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tiles.tile import Place, Tile, places
from rockfuse.lowering.emit.values import Value, concat
from rockfuse_dialects.index import Index

_ELEMENT_BYTES = 2
# The lanes that trade elements in a transposing read. An MFMA gives them neighbouring rows.
_TRADING_LANES = 16


@dataclass(frozen=True)
class TransposedTile:
    """For a chip with transposing reads. `address` takes a row and a k to their byte in LDS."""

    kernel: KernelBuilder
    element: str
    address: Callable[[Index, Index], Index]

    def window(self, first_row: Index | int, first_k: Index | int) -> TransposedTile:
        return replace(self, address=lambda row, k: self.address(row + first_row, k + first_k))

    def load(self, layout: Layout) -> Tile:
        return Tile(self.kernel, layout, list(map(self.fragment, places(self.kernel, layout))))

    def fragment(self, place: Place) -> Value:
        kernel, (row, k), parts = self.kernel, place.first, []
        for start in range(0, place.thread_tile.size, TRANSPOSED_READ):
            pointer = kernel.lds.pointer(self.address(*_supplied(kernel.thread, row, k + start)))
            parts.append(AmdIntrinsics(kernel.chip).read_transposed(pointer, self.element))
        return concat(parts)

    @staticmethod
    def first_read(layout: Layout, wave_size: int) -> WaveAccess:
        """In a tile that has a line for each k."""
        lanes = enumerate(points(layout.threads, 2)[:wave_size])
        supplied = (_supplied(lane, row, k) for lane, (row, k) in lanes)
        spots = tuple((k, row * _ELEMENT_BYTES) for row, k in supplied)
        return WaveAccess(spots, TRANSPOSED_READ * _ELEMENT_BYTES)


def _supplied(lane: Number, row: Number, k: Number) -> tuple[Number, Number]:
    """The first row and the k that a lane reads, so that it receives `row` from `k` on."""
    line, run = lane % _TRADING_LANES // TRANSPOSED_READ, lane % TRANSPOSED_READ
    return row // _TRADING_LANES * _TRADING_LANES + run * TRANSPOSED_READ, k + line
