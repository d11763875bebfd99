"""Runs the upstream passes that take thread-level code to the vendor's LLVM dialect."""

from __future__ import annotations

from mlir import ir
from mlir.passmanager import PassManager

from rockfuse.lowering.rewriting import options_of
from rockfuse.lowering.targets import target_for


def lower_to_llvm(module: ir.Operation) -> None:
    own = target_for(options_of(module).chip).lowering()
    passes = f"builtin.module(gpu.module({own},cse,reconcile-unrealized-casts))"
    PassManager.parse(passes).run(module)
