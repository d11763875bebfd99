"""NVIDIA: PTX, which the driver compiles when it loads a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import llvm

from rockfuse.lowering.kernels.access import Access
from rockfuse.lowering.kernels.builder import Buffer, KernelBuilder
from rockfuse.lowering.kernels.gemm import BlockProduct, Sums
from rockfuse.lowering.kernels.values import Value, concat, type_of
from rockfuse.lowering.targets import codegen, hopper
from rockfuse.lowering.targets.backend import TO_LLVM, Backend, MachineCode, address
from rockfuse_dialects.attributes import element_bytes
from rockfuse_runtime.program import Resources


class NvPtx(Backend):
    dynamic_lds = True
    device_scope = "device"

    def store(self, kernel: KernelBuilder, buffer: Buffer, access: Access, value: Value) -> None:
        """Predicates the store. LLVM would sink the epilogue's loads into a branch."""
        valid, nbytes = kernel.test(access.guards), value.width * element_bytes(value.element)
        if valid is None or nbytes == 1:
            return super().store(kernel, buffer, access, value)
        bits, constraint = (32, "r") if nbytes >= 4 else (16, "h")
        words = value.bitcast(f"i{bits}").split(1)
        vector = f".v{len(words)}" if len(words) > 1 else ""
        slots = ", ".join(f"${2 + number}" for number in range(len(words)))
        _inline_ptx(
            f"@$0 st.global{vector}.b{bits} [$1], {{{slots}}};",
            ",".join(["b", "l", *constraint * len(words)]),
            [valid.raw, address(kernel, buffer, access), *(word.raw for word in words)],
        )
        return None

    def quick_exp2(self, x: Value) -> Value:
        return _unary_ptx("ex2.approx.ftz.f32", x)

    def quick_reciprocal(self, x: Value) -> Value:
        return _unary_ptx("rcp.approx.ftz.f32", x)

    def multiply(self, precision: str, a: Value, b: Value, sums: Value) -> Value:
        """For mma, `a` holds the lane's two rows one after the other."""
        if self.chip.resident_instruction(precision).family != "mma":
            return super().multiply(precision, a, b, sums)
        operands = [
            *a.bitcast("i32")[[0, 2, 1, 3]].split(1),
            *b.bitcast("i32").split(1),
            *sums.split(1),
        ]
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{precision}.{precision}.f32 "
        text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        result = llvm.StructType.get_literal([type_of("f32")] * 4)
        constraints, raws = ",".join(["=f"] * 4 + [*"rrrrrrffff"]), [it.raw for it in operands]
        struct = llvm.InlineAsmOp(result, raws, text, constraints, has_side_effects=True).result
        return concat([Value.of(llvm.extractvalue(type_of("f32"), struct, [i])) for i in range(4)])

    def multiply_block(self, product: BlockProduct) -> Iterator[Sums]:
        if product.instruction.family == "wgmma":
            return hopper.multiply_block(product)
        return super().multiply_block(product)

    def lowering(self) -> str:
        return f"{TO_LLVM},convert-gpu-to-nvvm{{index-bitwidth=32}},convert-nvvm-to-llvm"

    def machine_code(self, llvm_ir: str, lds_bytes: int) -> MachineCode:
        ptx = codegen.assembly(llvm_ir, "nvptx64-nvidia-cuda", f"{self.chip.name}a", "+ptx83")
        return MachineCode(ptx.encode(), ptx, Resources(lds_bytes))


def _inline_ptx(text: str, constraints: str, operands: Sequence[ir.Value]) -> None:
    llvm.InlineAsmOp(None, operands, text, constraints, has_side_effects=True)


def _unary_ptx(instruction: str, x: Value) -> Value:
    return Value.of(llvm.InlineAsmOp(x.raw.type, [x.raw], f"{instruction} $0, $1;", "=f,f").result)
