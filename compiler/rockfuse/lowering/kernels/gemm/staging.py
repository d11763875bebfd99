"""Copies an operand's tile to LDS through registers."""

from __future__ import annotations

from dataclasses import replace

from rockfuse.hardware.instructions import ROW, Instruction, K
from rockfuse.hardware.layouts import Layout
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.emit.tiles import GlobalTile, SharedTile, Tile, as_operand, to_layout
from rockfuse_dialects.index import Index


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
        self.transposes = not access.k_contiguous
        # Neighbouring lanes follow the way in which the operand is contiguous.
        if access.k_contiguous:
            runs = (ROW(rows), K(block_k // chunk, chunk))
            self._layout = Layout((rows, block_k), runs, (K(chunk),), dealt_to=threads)
        else:
            width = access.vector_width
            share = max(rows * block_k // threads // width, 1)
            run = min(chunk, 1 << share.bit_length() - 1)
            blocks = (K(block_k // chunk, chunk), ROW(rows // width, width), K(chunk // run, run))
            self._layout = Layout((rows, block_k), blocks, (K(run), ROW(width)), dealt_to=threads)

    def fetch(self, step: Index) -> Tile:
        """In the order of its loads, so that nothing has to wait for them yet."""
        return self._operand.window(step * self._block_k).load(self._layout)

    def stage(self, fetched: Tile, destination: SharedTile) -> None:
        operands = fetched.map(lambda values: as_operand(values, self._instruction))
        by_rows = replace(self._layout, vector=self._layout.vector[::-1])
        # Spare threads write their copies too, which costs less than a branch.
        destination.store(to_layout(operands, by_rows), where=lambda place: ())
