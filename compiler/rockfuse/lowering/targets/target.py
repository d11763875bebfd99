"""What takes a vendor's kernels from the `gpu` dialect to machine code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse_runtime.program import Resources

TO_LLVM = "convert-scf-to-cf,convert-math-to-llvm,convert-arith-to-llvm{index-bitwidth=32}"


@dataclass(frozen=True)
class MachineCode:
    code_object: bytes
    assembly: str
    resources: Resources


class Target(ABC):
    # Whether LDS is sized at each launch, not in the code object.
    dynamic_lds: bool

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    @abstractmethod
    def lowering(self) -> str:
        """The upstream passes that take a `gpu.module` to the vendor's LLVM dialect."""

    @abstractmethod
    def machine_code(self, llvm_ir: str, lds_bytes: int) -> MachineCode: ...

    def annotate(self, function: ir.OpView, occupancy: int) -> None:  # noqa: B027
        """Adds the vendor's attributes to a `gpu.func`."""
