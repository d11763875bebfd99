"""AMD: ROCDL, then a linked code object."""

from __future__ import annotations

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


class AmdGpu(Target):
    dynamic_lds = False

    def annotate(self, function: ir.OpView, occupancy: int) -> None:
        # Room for two waves on a SIMD also keeps MFMA's accumulators in ordinary registers.
        function.attributes["rocdl.waves_per_eu"] = ir.IntegerAttr.get(type_of("i32"), 2)

    def lowering(self) -> str:
        return f"{TO_LLVM},convert-gpu-to-rocdl{{chipset={self.chip.name} index-bitwidth=32}}"

    def machine_code(self, llvm_ir: str, lds_bytes: int) -> MachineCode:
        """Assembling the text, not emitting an object too, runs the code generator only once."""
        # LLVM 22 would sink a WMMA, which needs every lane, into a branch that only some take:
        # github.com/llvm/llvm-project/pull/178314
        sinks = "llvm.amdgcn.wmma" not in llvm_ir
        generate = partial(
            codegen.assembly, llvm_ir, TRIPLE, self.chip.name, flags=_MODULE_FLAGS, sinks=sinks
        )
        # PRE can leave a buffer's base in a phi, which LLVM may then keep in vector registers.
        if has_waterfall(assembly := generate()):
            assembly = generate(pre=False)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.s").write_text(assembly, "utf-8")
            target = ["-triple", TRIPLE, "-target-cpu", self.chip.name, "-filetype", "obj"]
            zig.run(["-cc1as", *target, "kernel.s", "-o", "kernel.o"], folder)
            zig.run(
                ["ld.lld", "-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco"], folder
            )
            code_object = Path(folder, "kernel.hsaco").read_bytes()
        return MachineCode(code_object, assembly, code_objects.resources(code_object))
