"""Which way a GEMM's operand lies in memory."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse_dialects.attributes import shape_of


@dataclass(frozen=True)
class Contiguity:
    """An operand is contiguous along K or along its rows, for `vector_width` elements a load.

    A step along its other axis moves `pitch` elements.
    """

    k_contiguous: bool
    vector_width: int
    pitch: int


def contiguity(operand: ir.Value) -> Contiguity:
    at = access.axes(shape_of(operand))
    read = access.stored_access(operand, at)
    along_rows, along_k = ((read.width(axis), read.stride(axis) == 1) for axis in at[1:])
    k_contiguous = along_k >= along_rows
    pitch = read.stride(at[1 if k_contiguous else 2])
    return Contiguity(k_contiguous, max(along_rows, along_k)[0], pitch)
