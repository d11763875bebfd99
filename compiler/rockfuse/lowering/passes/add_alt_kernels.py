"""Gives each f16 GEMM and rnn its FP16 ALT twin, on chips whose f16 instructions flush subnormals.

The twin multiplies as bf16, which has f32's range. The runtime picks one of the two at load.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.rewriting import main_of, ops_named, options_of, top_level
from rockfuse_dialects import attributes


def add_alt_kernels(module: ir.Operation) -> None:
    if not options_of(module).chip.flushes_f16_subnormals:
        return
    twins = {}
    for function in ops_named(top_level(module), "func.func"):
        gemm, name = Body.of(function).multiplier, attributes.get(function, "sym_name")
        if gemm is not None and attributes.get(gemm, "precision") == "f16":
            twin = function.operation.clone(ir.InsertionPoint(top_level(module)))
            attributes.put(twin, sym_name=f"{name}_alt")
            attributes.put(Body.of(twin).multiplier, precision="bf16")
            twins[name] = {
                "alt_kernel": f"{name}_alt",
                "alt": attributes.get(gemm, "fp16_alt", False),
            }
    for call in ops_named(main_of(module), "func.call"):
        attributes.put(call, **twins.get(attributes.get(call, "callee"), {}))
