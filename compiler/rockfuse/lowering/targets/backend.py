"""What a back end supplies. The defaults use nothing that a vendor lacks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import gpu

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.access import Access
from rockfuse.lowering.emit import builder
from rockfuse.lowering.emit.builder import Buffer, KernelBuilder
from rockfuse.lowering.emit.values import Value, fma, where
from rockfuse.lowering.kernels import staged_loop
from rockfuse.lowering.kernels.gemm import BlockProduct, Sums
from rockfuse_dialects.attributes import element_bytes
from rockfuse_runtime.program import Resources

TO_LLVM = "convert-scf-to-cf,convert-math-to-llvm,convert-arith-to-llvm{index-bitwidth=32}"


@dataclass(frozen=True)
class MachineCode:
    code_object: bytes
    assembly: str
    resources: Resources


class Backend(ABC):
    # Whether LDS is sized at each launch, not in the code object.
    dynamic_lds: bool
    # LLVM's name for the scope of an atomic that all workgroups see.
    device_scope: str

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def load(self, kernel: KernelBuilder, buffer: Buffer, access: Access, width: int) -> Value:
        """Zeros where a guard fails. Such a lane reads the buffer's start, to save a branch."""
        valid = kernel.test(access.guards)
        loaded = builder.load(address(kernel, buffer, access, valid), buffer.element, width)
        return loaded if valid is None else where(valid, loaded, 0)

    def store(self, kernel: KernelBuilder, buffer: Buffer, access: Access, value: Value) -> None:
        with kernel.when(kernel.test(access.guards)):
            builder.store(value, address(kernel, buffer, access))

    def begin(self) -> None:  # noqa: B027
        """What comes first in every kernel."""

    def prefetch(self, kernel: KernelBuilder, buffer: Buffer, access: Access) -> None:  # noqa: B027
        """Asks for memory to be brought into the cache, if the chip can do that without a load."""

    def barrier(self, lds_only: bool) -> None:
        gpu.barrier()

    def sleep(self) -> None:  # noqa: B027
        """Lets others run, in a loop that waits for them."""

    @abstractmethod
    def quick_exp2(self, x: Value) -> Value:
        """One approximate instruction on a scalar. It may flush subnormals."""

    @abstractmethod
    def quick_reciprocal(self, x: Value) -> Value: ...

    def keep_order(self) -> None:  # noqa: B027  (a hint, which a back end may ignore)
        """Asks the instruction scheduler to move nothing across this point."""

    def coarse_tanh(self, x: Value) -> Value | None:
        """To about 11 bits, if the chip has an instruction for that."""
        return None

    def transpose(self, matrix: Value, columns: int) -> Value:
        return matrix[
            [it for first in range(columns) for it in range(first, matrix.width, columns)]
        ]

    def multiply(self, precision: str, a: Value, b: Value, sums: Value) -> Value:
        """One instruction of the chip's table, on one lane's fragments."""
        return fma(a, b, sums)

    def multiply_block(self, product: BlockProduct) -> Iterator[Sums]:
        """The main loop of a GEMM."""
        return staged_loop.multiply_block(product)

    @abstractmethod
    def lowering(self) -> str:
        """The upstream passes that take a `gpu.module` to the vendor's LLVM dialect."""

    @abstractmethod
    def machine_code(self, llvm_ir: str, lds_bytes: int) -> MachineCode: ...

    def annotate(self, function: ir.OpView) -> None:  # noqa: B027
        """Adds the vendor's attributes to a `gpu.func`."""


def address(
    kernel: KernelBuilder, buffer: Buffer, access: Access, valid: Value | None = None
) -> ir.Value:
    """An offset needs to be right only where it is in the buffer, so the buffer sets its width."""
    element = "i32" if buffer.nbytes < 1 << 31 else "i64"
    offset = kernel.emit(access.offset * element_bytes(buffer.element), element)
    offset = offset if valid is None else where(valid, offset, 0)
    return builder.advance(buffer.pointer, offset.astype("i64", unsigned=True))
