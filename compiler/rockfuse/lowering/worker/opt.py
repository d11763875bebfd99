"""Runs single passes on IR of any stage."""

from __future__ import annotations

from mlir import ir

from rockfuse.build.workers.protocol import SEPARATOR, RunPasses
from rockfuse.lowering import pipeline
from rockfuse.lowering.rewriting import MAIN, OPTIONS, options_of
from rockfuse.lowering.worker import manifest, parsing
from rockfuse_runtime import Error
from rockfuse_runtime.errors import unknown

# From these stages on, the IR has a new form once the stage's first pass has run.
_NEW_FORMS = ("fused", *pipeline.KERNEL_STAGES)


def run_passes(request: RunPasses) -> str:
    stages_taken = _stages_taken()
    for name in request.passes:
        if name not in stages_taken:
            raise unknown("pass", name, stages_taken)
    modules = parsing.parse_all(request.source)
    if not modules:
        raise Error("there is no IR in it")
    for module in modules:
        parsing.check(module)
    for name in request.passes:
        for module in modules:
            _check_stage(module.operation, name, stages_taken[name])
        modules = [result for module in modules for result in _run(module, name, request)]
    # The parser makes up a location for each op that has none, and those would only clutter.
    labelled = "loc(" in request.source
    texts = (
        parsing.with_labels(module).rstrip() + "\n"
        if labelled and parsing.is_program(module.operation)
        else str(module)
        for module in modules
    )
    return f"{SEPARATOR}\n".join(texts)


def _run(module: ir.Module, name: str, request: RunPasses) -> list[ir.Module]:
    """A kernel's pass takes a program apart, as a compile does."""
    choices = request.choices.get(options_of(module.operation).target, {})
    step = pipeline.by_name(pipeline.program_stages(choices) | pipeline.KERNEL_STAGES)[name]
    kernels, modules = parsing.kernels_of(module.operation), [module]
    if _is_for_kernels(name) and (parsing.is_program(module.operation) or len(kernels) > 1):
        modules = [parsing.parse(manifest.alone(kernel, module.operation)) for kernel in kernels]
    for each in modules:
        step(each.operation)
        parsing.check(each, f"what {name} made of the IR")
    return modules


def _is_for_kernels(name: str) -> bool:
    return name in pipeline.by_name(pipeline.KERNEL_STAGES)


def _stages_taken() -> dict[str, tuple[str, ...]]:
    """For each pass, in order, the stages whose IR it can run on."""
    taken: dict[str, tuple[str, ...]] = {}
    previous = ""
    for stage, passes in (pipeline.program_stages({}) | pipeline.KERNEL_STAGES).items():
        later = (stage,) if stage in _NEW_FORMS else (previous, stage)
        taken |= {step.__name__: later if step is not passes[0] else (previous,) for step in passes}
        previous = stage
    return taken


def _check_stage(module: ir.Operation, name: str, taken: tuple[str, ...]) -> None:
    actual = parsing.stages_of(module)
    if not set(taken) & set(actual):
        wanted, given = (" or ".join(f"`{s}`" for s in stages) for stages in (taken, actual))
        raise Error(f"{name} takes IR of the {wanted} stage, but this is {given or 'of none'}")
    if not _is_for_kernels(name) and not parsing.is_program(module):
        raise Error(f"{name} takes a whole program, but this has no @{MAIN}")
    if OPTIONS not in module.attributes:
        raise Error(
            f"{name} needs a target, so the module must say: "
            f'module attributes {{{OPTIONS} = {{target = "gfx942"}}}}'
        )
