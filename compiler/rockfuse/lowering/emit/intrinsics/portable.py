"""The instructions that differ between vendors. The defaults use nothing that one lacks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import gpu, llvm

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.lowering.analysis import rebasing
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.emit import memory
from rockfuse.lowering.emit.builder import Builder
from rockfuse.lowering.emit.memory import Buffer
from rockfuse.lowering.emit.values import Value, concat, constant, fma, where
from rockfuse_dialects import index
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index


class Intrinsics(ABC):
    # LLVM's name for the scope of an atomic that all workgroups see.
    device_scope: str
    # Whether a load adds an offset from a scalar register to each lane's.
    has_scalar_offsets = False
    prefetches = False
    # Whether a kernel may start before the one ahead of it has ended.
    starts_early = False

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def load(self, builder: Builder, buffer: Buffer, access: Access, width: int) -> Value:
        """Zeros where a guard fails. Such a lane reads the buffer's start, to save a branch."""
        valid = builder.test(access.guards)
        if valid is not None and buffer.may_be_empty:  # then it has no start
            pointer, zeros = address(builder, buffer, access), constant(0, buffer.element, width)
            return builder.choose(valid, lambda: memory.load(pointer, buffer.element, width), zeros)
        loaded = memory.load(address(builder, buffer, access, valid), buffer.element, width)
        return loaded if valid is None else where(valid, loaded, 0)

    def store(self, builder: Builder, buffer: Buffer, access: Access, value: Value) -> None:
        with builder.when(builder.test(access.guards)):
            memory.store(value, address(builder, buffer, access))

    def atomic(self, operation: str, pointer: ir.Value, value: Value) -> ir.OpView:
        """On the workspace, among all workgroups."""
        return memory.atomic(operation, pointer, value, self.device_scope)

    def await_earlier_kernel(self, *, starts_next: bool) -> None:  # noqa: B027
        """Comes ahead of a kernel's first access, for a chip that starts kernels early."""

    def compute_now(self, words: Sequence[Value]) -> None:  # noqa: B027
        """Keeps the code generator from putting off what gives these values."""

    def prefetch(self, builder: Builder, buffer: Buffer, access: Access) -> None:  # noqa: B027
        """Asks for memory to be brought into the cache, if the chip can do that without a load."""

    def barrier(self, lds_only: bool) -> None:
        gpu.barrier()

    def await_loads(self) -> None:  # noqa: B027
        """Comes ahead of a loop, where a chip's waits count loads. It changes no result."""

    def fence_coherent(self) -> None:
        """Orders a thread's accesses to coherent buffers, for all workgroups."""
        llvm.FenceOp(llvm.AtomicOrdering.acq_rel, syncscope=self.device_scope)

    @abstractmethod
    def in_any_lane(self, condition: Value) -> Value:
        """All lanes must take part."""

    def team_barrier(self, team: Value, threads: int) -> None:
        """Among so many of the workgroup's threads."""
        raise NotImplementedError(f"{self.chip.name} has one barrier for a workgroup")

    def sleep(self) -> None:  # noqa: B027
        """Lets others run, in a loop that waits for them."""

    @abstractmethod
    def quick_exp2(self, x: Value) -> Value:
        """One approximate instruction on a scalar. It may flush subnormals."""

    @abstractmethod
    def quick_reciprocal(self, x: Value) -> Value: ...

    def keep_order(self) -> None:  # noqa: B027  (a hint, which a vendor may ignore)
        """Asks the instruction scheduler to move nothing across this point."""

    def float_of_bytes(self, x: Value) -> Value:
        return x.astype("f32")

    def coarse_tanh(self, x: Value) -> Value | None:
        """To about 11 bits, if the chip has an instruction for that."""
        return None

    def transpose(self, matrix: Value, columns: int) -> Value:
        return matrix[
            [it for first in range(columns) for it in range(first, matrix.width, columns)]
        ]

    def multiply(self, instruction: Instruction, a: Value, b: Value, accumulator: Value) -> Value:
        """One instruction of the chip's table, on one lane's fragments."""
        return fma(a, b, accumulator)

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        """That of the lane whose number differs in the one bit `mask`. All lanes must take part."""
        words = value.bitcast("i32").split(1)
        return concat([self._shuffle_word(word, mask) for word in words]).bitcast(value.element)

    @abstractmethod
    def _shuffle_word(self, word: Value, mask: int) -> Value: ...


def anchor_for(builder: Builder, buffer: Buffer, access: Access) -> Index | None:
    """The bytes to move the base by, so that 32 bits hold the rest of the offset. None if none do.

    An offset needs to be right only where it is in the buffer, so a small buffer needs no proof.
    """
    if buffer.nbytes < 1 << 31:
        return index.ZERO
    offset = access.offset * element_bytes(buffer.element)
    held = (builder.uniform(offset, in_loops=in_loops) for in_loops in (False, True))
    return rebasing.anchor_of(offset, *dict.fromkeys(held))


def address(
    builder: Builder, buffer: Buffer, access: Access, valid: Value | None = None
) -> ir.Value:
    """That of the buffer's start where it is not `valid`."""
    whole, anchor = (
        access.offset * element_bytes(buffer.element),
        anchor_for(builder, buffer, access),
    )
    base = buffer.pointer
    offset = builder.emit(whole, "i64") if anchor is None else builder.emit(whole - anchor, "i32")
    if anchor is not None and anchor != index.ZERO:
        if valid is None:
            base = memory.advance(base, builder.emit(anchor, "i64"))
        else:
            offset = builder.emit(anchor, "i64") + offset.astype("i64", unsigned=True)
    offset = offset if valid is None else where(valid, offset, 0)
    return memory.advance(base, offset.astype("i64", unsigned=True))
