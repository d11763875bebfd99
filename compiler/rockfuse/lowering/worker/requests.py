"""Carries out the requests that a worker is sent."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir
from mlir.dialects import llvm

from rockfuse.build.options import Options
from rockfuse.build.workers.protocol import (
    BuildKernel,
    ListCandidates,
    ListSites,
    ListSolvers,
    ProgramRequest,
    Request,
    RunPasses,
    ShowKernel,
    ShowProgram,
)
from rockfuse.graph.ports import extent_of
from rockfuse.lowering import pipeline
from rockfuse.lowering.importing.network import import_network
from rockfuse.lowering.passes.emit_kernels import LAUNCH
from rockfuse.lowering.passes.schedule import SPILL_RETRIES
from rockfuse.lowering.rewriting import MAIN, OPTIONS, main_of, ops_named, options_of, top_level
from rockfuse.lowering.targets import Target, codegen, target_for
from rockfuse.lowering.targets.simulator import simulate
from rockfuse.lowering.worker import candidates, manifest, opt, parsing, sites
from rockfuse_dialects import attributes, rock
from rockfuse_runtime import Error
from rockfuse_runtime.program import Kernel, Scalar
from rockfuse_runtime.sizes import Requirement

_MAX_SPILL_RETRIES = 7
_TOO_WIDE = "a product with open sizes counts its rows and terms in 32 bits"
_LISTINGS: dict[type, Callable[[ir.Operation], object]] = {
    ListSolvers: candidates.offers,
    ListSites: sites.sites_of,
    ListCandidates: candidates.candidates,
}


def serve(request: Request) -> object:
    if isinstance(request, BuildKernel):
        return _build(request.source)[0]
    if isinstance(request, ShowKernel):
        return _show(request)
    if isinstance(request, RunPasses):
        return opt.run_passes(request)
    module = _program(request)
    for stage in pipeline.run_stages(module.operation, pipeline.program_stages(request.choices)):
        if isinstance(request, ShowProgram) and stage == request.stage:
            return parsing.with_labels(module)
        if stage == "arranged" and type(request) in _LISTINGS:
            return _LISTINGS[type(request)](module.operation)
    return manifest.plan_of(module.operation)


def _program(request: ProgramRequest) -> ir.Module:
    if isinstance(request.source, str):
        return _parse_program(request.source, request.options)
    module = import_network(request.source)
    attributes.put(module.operation, **{OPTIONS: request.options})
    return module


def _parse_program(text: str, options: Options) -> ir.Module:
    module = parsing.parse(text)
    attributes.put(module.operation, **{OPTIONS: options})
    parsing.check(module)
    names = [attributes.get(op, "sym_name") for op in module.body]
    if names != [MAIN] or not ops_named(main_of(module.operation), *rock.SINKS):
        raise Error("the IR must be of the `rock` stage: one function, @main, with a rock.output")
    return module


def _kernel_module(source: str, spill_retries: int) -> tuple[ir.Module, Target]:
    module = ir.Module.parse(source)
    attributes.put(module.operation, **{SPILL_RETRIES: spill_retries})
    return module, target_for(options_of(module.operation).chip)


def _build(source: str) -> tuple[Kernel, int]:
    """The kernel, and the spill_retries at which it first did not spill."""
    for spill_retries in range(_MAX_SPILL_RETRIES + 1):
        module, target = _kernel_module(source, spill_retries)
        list(pipeline.run_stages(module.operation, pipeline.KERNEL_STAGES))
        launch = attributes.get(_container(module), LAUNCH)
        code = target.machine_code(_llvm_ir(module), launch["lds_bytes"])
        is_forced = options_of(module.operation).gemm_config and "block_m" in launch["config"]
        if not code.resources.spilled_registers or is_forced:
            break
    bitcode = b""
    if target.chip.simulated:
        simulate(module.operation)
        module.operation.verify()
        bitcode = codegen.bitcode(_llvm_ir(module))
    kernel = Kernel(
        name=launch["name"],
        threads=launch["threads"],
        workgroups=tuple(map(extent_of, launch["grid"])),
        cooperative=launch["cooperative"],
        rounds=extent_of(launch["rounds"]),
        scalars=tuple(
            Scalar(**{**one, "size": extent_of(one["size"])}) for one in launch["scalars"]
        ),
        requirements=tuple(
            Requirement(extent_of(size), "<=", 2**31 - 1, _TOO_WIDE) for size in launch["narrowed"]
        ),
        dynamic_lds_bytes=launch["lds_bytes"] if target.dynamic_lds else 0,
        resources=code.resources,
        fused=launch["fused"],
        solver=launch["solver"],
        config=launch["config"],
        source=source,
        code_object=code.code_object,
        assembly=code.assembly,
        simulator_bitcode=bitcode,
    )
    return kernel, spill_retries


def _show(request: ShowKernel) -> dict[str, str]:
    kernel, spill_retries = _build(request.source)
    module = _kernel_module(request.source, spill_retries)[0]
    stages = pipeline.run_stages(module.operation, pipeline.KERNEL_STAGES)
    texts = {stage: str(module) for stage in stages}
    return texts | {"llvm-ir": _llvm_ir(module), "asm": kernel.assembly}


def _container(module: ir.Module) -> ir.OpView:
    return ops_named(top_level(module.operation), "gpu.module")[0]


def _llvm_ir(module: ir.Module) -> str:
    return llvm.translate_module_to_llvmir(_container(module).operation)
