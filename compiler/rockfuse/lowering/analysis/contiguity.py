"""Which way a GEMM's operand lies in memory."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockfuse.lowering.analysis import access
from rockfuse_dialects.attributes import shape_of


@dataclass(frozen=True)
class Contiguity:
    """An operand is contiguous along K or along its rows, for `vector_width` elements a load."""

    k_contiguous: bool
    vector_width: int


def contiguity(operand: ir.Value) -> Contiguity:
    at = access.axes(shape_of(operand))
    read = access.stored_access(operand, at)
    along_rows, along_k = ((read.width(axis), read.stride(axis) == 1) for axis in at[1:])
    return Contiguity(along_k >= along_rows, max(along_rows, along_k)[0])
