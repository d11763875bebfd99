"""Gives each f16 GEMM and rnn its FP16 ALT twin, on chips whose f16 instructions flush subnormals.

The twin multiplies as bf16, which has f32's range. It is an alternative of each call, with twins
of the call's other alternatives.
"""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.rewriting import main_of, ops_named, options_of, top_level
from rockfuse_dialects import alternatives, attributes, rock
from rockfuse_runtime.program import Fp16Alt


def add_alt_kernels(module: ir.Operation) -> None:
    if not options_of(module).chip.flushes_f16_subnormals:
        return
    defaults, existing = {}, ir.SymbolTable(module)
    for function in ops_named(top_level(module), "func.func"):
        gemm, name = Body.of(function).multiplier, attributes.get(function, "sym_name")
        is_f16 = gemm is not None and attributes.get(gemm, "precision") == "f16"
        if is_f16 and f"{name}_alt" not in existing:
            twin = function.operation.clone(ir.InsertionPoint(top_level(module)))
            attributes.put(twin, sym_name=f"{name}_alt")
            attributes.put(Body.of(twin).multiplier, precision="bf16")
            defaults[name] = attributes.get(gemm, "fp16_alt", False)
    for step in alternatives.steps(main_of(module)):
        if (name := attributes.get(step.call, "callee")) in defaults:
            with step.add_alternative(Fp16Alt(defaults[name])) as alternative:
                for op in (step.call, *step.alternatives):
                    rock.clone(op, [])
            for call in alternatives.steps_of(alternative)[0].calls():
                if (callee := attributes.get(call, "callee")) in defaults:
                    call.attributes["callee"] = ir.FlatSymbolRefAttr.get(f"{callee}_alt")
