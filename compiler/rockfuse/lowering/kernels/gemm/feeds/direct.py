"""The feed that loads straight to LDS, and so leaves an operand as it lies in memory."""

from __future__ import annotations

from functools import partial

from rockfuse.hardware.memory import ACCESS_BYTES, WaveAccess, swizzle_for
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.intrinsics.amd import AmdIntrinsics
from rockfuse.lowering.emit.tiles import Place, TransposedTile
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.gemm.feeds.feed import Feed, Operand, Task
from rockfuse.lowering.kernels.gemm.staging import LdsRows, first_wave
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import ceil_div


class DirectFeed(Feed):
    """A line of LDS holds a row, or if the operand is `transposed` one k of all rows.

    A wave's load lands in one piece, so it is the addresses in global memory that are swizzled.
    """

    def __init__(self, operand: Operand) -> None:
        super().__init__(operand)
        kernel, product = self.kernel, operand.product
        self._amd, self._size = AmdIntrinsics(kernel.chip), product.instruction.element_bytes
        self._transposed = not contiguity(operand.source.tensor).k_contiguous

        reads = WaveAccess(first_wave(product, operand.layout))
        if self._transposed:
            reads = TransposedTile.first_read(operand.layout, kernel.chip.wave_size)
        lines, length = (operand.rows, product.config.block_k)[:: -1 if self._transposed else 1]
        self._lds = LdsRows(
            product, lines, swizzle_for(kernel.chip.banks, length * self._size, reads)
        )

        number = self._amd.from_first_lane(kernel.emit(kernel.thread // kernel.chip.wave_size))
        self._wave = kernel.as_index(number, kernel.threads // kernel.chip.wave_size)

    @staticmethod
    def takes(operand: Operand) -> bool:
        can_turn = operand.product.instruction.element_bytes == 2 and operand.rows.bit_count() == 1
        return operand.is_plain and (contiguity(operand.source.tensor).k_contiguous or can_turn)

    def fill(self, step: Index) -> list[Task]:
        turn = self.kernel.threads * ACCESS_BYTES
        return [
            partial(self._load, step, n * turn)
            for n in range(ceil_div(self._lds.stage_bytes, turn))
        ]

    def read(self, step: Index, k: int, place: Place) -> Value:
        element, order = self.operand.product.instruction.element, self.operand.order

        def address(row: Index, own_k: Index) -> Index:
            if not self._transposed:
                return self._lds.offset(step, row, (own_k + k) * self._size)
            return self._lds.offset(
                step, own_k + k, (order.column(row) if order else row) * self._size
            )

        if self._transposed:
            return TransposedTile(self.kernel, element, address).fragment(place)
        return self._amd.read_landed(self.kernel.lds.pointer(address(*place.first)), element)

    def _load(self, step: Index, first: int) -> None:
        """Spare waves load the tile's start again, which costs less than a branch."""
        kernel, source, wave_size = self.kernel, self.operand.at(step), self.kernel.chip.wave_size
        row_bytes = self._lds.swizzle.row_bytes
        lands = (kernel.thread * ACCESS_BYTES + first) % self._lds.stage_bytes
        holds = self._lds.swizzle.address(lands // row_bytes, lands % row_bytes)
        line, within = holds // row_bytes, holds % row_bytes // self._size
        row, k = (within, line) if self._transposed else (line, within)
        if self.operand.order and not self._transposed:
            row = self.operand.order.column(row)

        at, zeros, unused = source.locate((row, k))
        read, buffer = access.stored_access(source.tensor, at), source.buffer
        assert buffer is not None
        guarded = Access(read.offset, read.guards + zeros + unused, read.element)
        piece = (self._wave * wave_size * ACCESS_BYTES + first) % self._lds.stage_bytes
        target = kernel.lds.pointer(piece + self._lds.start(step))
        self._amd.load_to_lds(kernel, buffer, guarded, target, kernel.thread % wave_size)
