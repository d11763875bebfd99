"""NVIDIA: PTX, which the driver compiles when it loads a kernel."""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.emit.values import type_of
from rockfuse.lowering.targets import codegen
from rockfuse.lowering.targets.target import TO_LLVM, MachineCode, Target
from rockfuse_runtime.program import Resources


class NvPtx(Target):
    dynamic_lds = True

    def annotate(self, function: ir.OpView, occupancy: int) -> None:
        if occupancy:
            function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(type_of("i32"), occupancy)

    def lowering(self) -> str:
        return f"{TO_LLVM},convert-gpu-to-nvvm{{index-bitwidth=32}},convert-nvvm-to-llvm"

    def machine_code(self, llvm_ir: str, lds_bytes: int) -> MachineCode:
        ptx = codegen.assembly(llvm_ir, "nvptx64-nvidia-cuda", f"{self.chip.name}a", "+ptx83")
        return MachineCode(ptx.encode(), ptx, Resources(lds_bytes))
