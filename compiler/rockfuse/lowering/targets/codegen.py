"""LLVM's optimiser and code generators, through llvmlite."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Literal

import llvmlite.binding as llvm

# Those that a target may have to do without. Each has an option, and its value where the pass runs.
Pass = Literal["machine_sink", "pre", "codegen_prepare"]
_SWITCHES: dict[Pass, tuple[str, bool]] = {
    "machine_sink": ("disable-machine-sink", False),
    "pre": ("enable-pre", True),
    "codegen_prepare": ("disable-cgp", False),
}


@cache
def _machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=3, reloc="pic", codemodel="default")


def assembly(
    llvm_ir: str,
    triple: str,
    cpu: str,
    features: str = "",
    flags: str = "",
    without: Collection[Pass] = (),
) -> str:
    """`flags` is LLVM IR with module flags to link in."""
    for one, (option, is_on) in _SWITCHES.items():
        llvm.set_option("", f"--{option}={int(is_on != (one in without))}")
    machine = _machine(triple, cpu, features)
    with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
        if flags:
            extra = llvm.parse_assembly(flags, context)
            extra.data_layout = module.data_layout
            module.link_in(extra)
        module.triple, module.data_layout = triple, str(machine.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        # The emitters have already unrolled and vectorised what should be.
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_assembly(module)


def bitcode(llvm_ir: str) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
        return module.as_bitcode()
