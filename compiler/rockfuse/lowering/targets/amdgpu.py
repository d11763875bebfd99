"""AMD: ROCDL, then a linked code object."""

from __future__ import annotations

import itertools
import tempfile
from functools import partial
from pathlib import Path

from mlir import ir

from rockfuse.lowering.emit.values import type_of
from rockfuse.lowering.targets import codegen
from rockfuse.lowering.targets.target import TO_LLVM, MachineCode, Target
from rockfuse.toolchain import code_objects, zig
from rockfuse.toolchain.machine_code import has_waterfall

TRIPLE = "amdgcn-amd-amdhsa"
# Version 5 loads on older ROCm releases than LLVM's default does.
_MODULE_FLAGS = '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}'
# Each can put a uniform part of a buffer's descriptor in vector registers: the first by a phi, the
# second by joining a subtraction and a comparison into an instruction of the vector unit.
_WATERFALL_CAUSES: tuple[codegen.Pass, ...] = ("pre", "codegen_prepare")


class AmdGpu(Target):
    dynamic_lds = False

    def annotate(self, function: ir.OpView, occupancy: int) -> None:
        # Room for two waves on a SIMD also keeps MFMA's accumulators in ordinary registers.
        function.attributes["rocdl.waves_per_eu"] = ir.IntegerAttr.get(type_of("i32"), 2)

    def lowering(self) -> str:
        return f"{TO_LLVM},convert-gpu-to-rocdl{{chipset={self.chip.name} index-bitwidth=32}}"

    def machine_code(self, llvm_ir: str, lds_bytes: int) -> MachineCode:
        """Assembling the text, not emitting an object too, runs the code generator only once."""
        assembly = self._assembly(llvm_ir)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.s").write_text(assembly, "utf-8")
            target = ["-triple", TRIPLE, "-target-cpu", self.chip.name, "-filetype", "obj"]
            zig.run(["-cc1as", *target, "kernel.s", "-o", "kernel.o"], folder)
            zig.run(
                ["ld.lld", "-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco"], folder
            )
            code_object = Path(folder, "kernel.hsaco").read_bytes()
        return MachineCode(code_object, assembly, code_objects.resources(code_object))

    def _assembly(self, llvm_ir: str) -> str:
        # LLVM 22 would sink a WMMA, which needs every lane, into a branch that only some take:
        # github.com/llvm/llvm-project/pull/178314
        unsafe: list[codegen.Pass] = ["machine_sink"] if "llvm.amdgcn.wmma" in llvm_ir else []
        generate = partial(codegen.assembly, llvm_ir, TRIPLE, self.chip.name, flags=_MODULE_FLAGS)
        if not has_waterfall(first := generate(without=unsafe)):
            return first
        retries = (generate(without=[*unsafe, one]) for one in _WATERFALL_CAUSES)
        return next(itertools.filterfalse(has_waterfall, retries), first)
