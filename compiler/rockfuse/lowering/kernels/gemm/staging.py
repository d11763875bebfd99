"""An operand's tile in LDS, and its copy there through registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rockfuse.hardware.instructions import ROW, Instruction, K
from rockfuse.hardware.layouts import Layout, along, count, points
from rockfuse.hardware.memory import ACCESS_BYTES, Number, Swizzle, WaveAccess, swizzle_for
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.tiles import GlobalTile, SharedTile, Tile, as_operand, to_layout
from rockfuse.lowering.kernels.gemm.product import BlockProduct
from rockfuse_dialects import index
from rockfuse_dialects.index import Index

# From one numbering of a tile's rows to another, for numbers and for indices.
RowOrder = Callable[[Any], Any]


def in_order(row: Number) -> Number:
    return row


class RegisterCopy:
    """It takes any operand: one with a prologue or with narrow runs is gathered first.

    Rows in LDS are K-contiguous. An operand that is not is transposed in registers.
    """

    def __init__(
        self, operand: GlobalTile, rows: int, block_k: int, instruction: Instruction
    ) -> None:
        self._operand, self._block_k, self._instruction = operand, block_k, instruction
        threads, chunk = operand.kernel.threads, ACCESS_BYTES // instruction.element_bytes
        access = contiguity(operand.tensor)
        # Neighbouring lanes follow the way in which the operand is contiguous.
        if access.k_contiguous:
            runs = (ROW(rows), K(block_k // chunk, chunk))
            self.loaded = Layout((rows, block_k), runs, (K(chunk),), dealt_to=threads)
        else:
            width = access.vector_width
            share = max(rows * block_k // threads // width, 1)
            run = min(chunk, 1 << share.bit_length() - 1)
            blocks = (K(block_k // chunk, chunk), ROW(rows // width, width), K(chunk // run, run))
            self.loaded = Layout((rows, block_k), blocks, (K(run), ROW(width)), dealt_to=threads)
        self.written = replace(self.loaded, vector=self.loaded.vector[::-1])

    def fetch(self, step: Index) -> Tile:
        """In the order of its loads, so that nothing has to wait for them yet."""
        return self._operand.window(step * self._block_k).load(self.loaded)

    def stage(self, fetched: Tile, destination: SharedTile) -> None:
        operands = fetched.map(lambda values: as_operand(values, self._instruction))
        # Spare threads write their copies too, which costs less than a branch.
        destination.store(to_layout(operands, self.written), where=lambda place: ())


class LdsRows:
    """An operand's tile in LDS: `rows` swizzled rows in each of the config's stages."""

    def __init__(self, product: BlockProduct, rows: int, swizzle: Swizzle) -> None:
        self._product, self.swizzle, self._stages = product, swizzle, product.config.stages
        self.stage_bytes = rows * swizzle.row_bytes
        self._start = product.kernel.lds.allocate(self._stages * self.stage_bytes)

    @staticmethod
    def k_contiguous(
        product: BlockProduct, read: Layout, written: Layout, position: RowOrder = in_order
    ) -> LdsRows:
        """Swizzled for both layouts. `position` gives the place of each row that is written."""
        size = product.instruction.element_bytes
        run = count(along(written.vector, 1))
        places = tuple((position(row), byte) for row, byte in first_wave(product, written))
        accesses = WaveAccess(first_wave(product, read)), WaveAccess(places, run * size, True)
        swizzle = swizzle_for(product.kernel.chip.banks, product.config.block_k * size, *accesses)
        return LdsRows(product, read.shape[0], swizzle)

    def tile(self, position: RowOrder = in_order) -> SharedTile:
        """For a loop with one stage."""
        size = self._product.instruction.element_bytes

        def address(row: Index, k: Index) -> Index:
            return self.offset(index.ZERO, position(row), k * size)

        return SharedTile(self._product.kernel, self._product.instruction.element, address)

    def start(self, step: Index) -> Index:
        return step % self._stages * self.stage_bytes + self._start

    def offset(self, step: Index, row: Index, byte: Index) -> Index:
        """Where the stage changes from step to step, each address takes an operation anyway.

        If that is an XOR which also brings the swizzle's fixed part, all come from one register.
        """
        stage, fixed = step % self._stages * self.stage_bytes, (row.constant, byte.constant)
        by_xor = bool(stage.terms) and self.stage_bytes.bit_count() == 1
        if not (by_xor and _sets_bits(row) and _sets_bits(byte)):
            return self.swizzle.address(row, byte) + self.start(step)
        own = self.swizzle.address(row - fixed[0], byte - fixed[1])
        moved = self.swizzle.address(*map(index.constant, fixed))
        turned = moved % (ACCESS_BYTES << len(self.swizzle.key))
        return (own ^ stage + turned) + (moved - turned) + self._start


def _sets_bits(number: Index) -> bool:
    """Whether its constant has only bits that the rest leaves clear."""
    fixed = number.evaluate({})
    bits = (1 << place for place in range(fixed.bit_length()) if fixed >> place & 1)
    return fixed == number.constant and all(
        (number - fixed) // bit % 2 == index.ZERO for bit in bits
    )


def first_wave(product: BlockProduct, layout: Layout) -> tuple[tuple[int, int], ...]:
    """The row, and the byte in it, at which each lane's first fragment starts."""
    lanes = points(layout.threads, 2)[: product.kernel.chip.wave_size]
    return tuple((row, k * product.instruction.element_bytes) for row, k in lanes)
