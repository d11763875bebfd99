"""Pointers, and plain loads and stores through them."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm

from rockfuse.lowering.emit.values import Value, type_of
from rockfuse_dialects.elements import element_bytes, is_float

# LLVM's address spaces, on which both vendors agree.
GLOBAL, LDS = 1, 3
_DYNAMIC_INDEX = -(1 << 31)


@dataclass(frozen=True)
class Buffer:
    """A kernel argument. `element` is its type in memory, where an i1 is an i8.

    No call makes it larger than `nbytes`. If it is `coherent`, each element is loaded and stored as
    by a relaxed atomic that all workgroups see. Such a buffer is under 2 GiB, and holds no bytes.
    """

    pointer: ir.Value
    element: str
    nbytes: int
    may_be_empty: bool = False
    coherent: bool = False


def pointer_type(space: int = 0) -> ir.Type:
    return llvm.PointerType.get(space)


def advance(pointer: ir.Value, byte_offset: Value) -> ir.Value:
    offsets, in_bounds = [byte_offset.raw], None
    return llvm.GEPOp(
        pointer.type, pointer, offsets, [_DYNAMIC_INDEX], type_of("i8"), in_bounds
    ).result


def load(pointer: ir.Value, element: str, width: int) -> Value:
    """From an address that is a multiple of the size loaded."""
    nbytes = width * element_bytes(element)
    return Value(llvm.load(type_of(element, width), pointer, alignment=nbytes), element, width)


def store(value: Value, pointer: ir.Value) -> None:
    llvm.store(value.raw, pointer, alignment=value.width * element_bytes(value.element))


def load_coherent(pointer: ir.Value, element: str, scope: str) -> Value:
    """Sees the atomics of the other threads in the scope, and orders nothing else."""
    settings = {"ordering": llvm.AtomicOrdering.monotonic, "syncscope": scope}
    raw = llvm.load(type_of(element), pointer, alignment=element_bytes(element), **settings)
    return Value(raw, element)


def atomic(operation: str, pointer: ir.Value, value: Value, scope: str | None = None) -> ir.OpView:
    """An "add", "or", "max" or "min", which orders no other access."""
    name = {"or": "_or"}.get(operation, "f" * is_float(value.element) + operation)
    relaxed = llvm.AtomicOrdering.monotonic
    return llvm.AtomicRMWOp(llvm.AtomicBinOp[name], pointer, value.raw, relaxed, syncscope=scope)
